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
    always = _always_there(parsed.DESCRIPTOR)
    values: dict[str, Any] = {prefix + name: [] if zero is None else zero for name, zero in always}
    for field, value in parsed.ListFields():
        name, nested = prefix + field.name, field.message_type
        if not field.is_repeated:
            values |= values_of(value, name + ".") if nested else {name: value}
        elif hasattr(value, "items"):
            values[name] = {key: _plain(item) for key, item in sorted(value.items())}
        else:
            values[name] = list(map(values_of, value) if nested else value)
    return values


def _plain(value: Any) -> Any:
    return values_of(value) if isinstance(value, message.Message) else value


@lru_cache(maxsize=1024)
def _always_there(descriptor: Any) -> list[tuple[str, Any]]:
    """The fields that cannot be unset, with their defaults; None for a list's."""
    fields = (field for field in descriptor.fields if not field.has_presence)
    return [(field.name, None if field.is_repeated else field.default_value) for field in fields]
