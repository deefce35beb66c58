"""Protobuf payloads to messages, by the descriptors that their channel carries."""

from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from google.protobuf import descriptor_pool, message, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from sensorloop.channel import Schema
from sensorloop.errors import DecodeError


@lru_cache(maxsize=256)
def class_of(schema: Schema) -> type[message.Message]:
    """For the installed version of OSI, its own class."""
    if schema.name.startswith("osi3."):
        from sensorloop.formats.osi_messages import schema_of, type_named

        if (kind := type_named(schema.name)) and schema.data in (b"", schema_of(kind).data):
            return kind  # type: ignore[no-any-return]
    # A pool for each, since two recordings may well mean different types by one name.
    pool = descriptor_pool.DescriptorPool()
    try:
        files = {file.name: file for file in FileDescriptorSet.FromString(schema.data).file}
        for name in TopologicalSorter({n: f.dependency for n, f in files.items()}).static_order():
            pool.Add(files[name])
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(schema.name))
    except (message.DecodeError, CycleError, KeyError, TypeError, ValueError) as error:
        raise DecodeError(
            f"the descriptors do not define {schema.name!s:.200} ({error!s:.200})"
        ) from None


def read(kind: type[message.Message], payload: memoryview) -> message.Message:
    try:
        return kind.FromString(payload)  # type: ignore[arg-type]
    except message.DecodeError:
        raise DecodeError(f"the payload is no {kind.DESCRIPTOR.full_name}") from None


def values_of(parsed: message.Message, prefix: str = "") -> dict[str, Any]:
    """The fields by their paths, less those that can be unset and are."""
    values: dict[str, Any] = {}
    for name, optional, nested, repeated in _fields(parsed.DESCRIPTOR):
        if optional and not parsed.HasField(name):
            continue
        value = getattr(parsed, name)
        if repeated and hasattr(value, "items"):
            value = {key: _plain(item) for key, item in sorted(value.items())}
        elif repeated:
            value = list(map(values_of, value) if nested else value)
        elif nested:
            values |= values_of(value, f"{prefix}{name}.")
            continue
        values[prefix + name] = value
    return values


def _plain(value: Any) -> Any:
    return values_of(value) if isinstance(value, message.Message) else value


@lru_cache(maxsize=1024)
def _fields(descriptor: Any) -> list[tuple[str, bool, bool, bool]]:
    return [
        (f.name, f.has_presence, bool(f.message_type), f.is_repeated) for f in descriptor.fields
    ]
