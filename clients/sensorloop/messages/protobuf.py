"""Protobuf payloads to messages, by the descriptors that their channel carries."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from google.protobuf import descriptor_pool, message, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from sensorloop.channel import Schema
from sensorloop.errors import DecodeError

_KEPT_DEPTH = 6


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


def values_of(parsed: message.Message) -> dict[str, Any]:
    """The fields by their paths, less those that can be unset and are."""
    return _paths(parsed.DESCRIPTOR).fill({}, parsed)


def values_of_each(messages: Iterable[message.Message]) -> Iterator[dict[str, Any]]:
    """A list of messages that is as in the one before is the same object here.

    Simulators repeat the road in every frame, and comparing it is far quicker than reading it.
    """
    before: dict[str, tuple[Any, list[Any]]] = {}
    for parsed in messages:
        lists = {f.name: v for f, v in parsed.ListFields() if f.is_repeated and f.message_type}
        same = {n: before[n] for n, v in lists.items() if n in before and before[n][0] == v}
        for name in same:
            parsed.ClearField(name)
        values = values_of(parsed) | {name: known for name, (_, known) in same.items()}
        before = {name: (items, values[name]) for name, items in lists.items()} | same
        yield values


class _Paths:
    """A type's fields under a prefix. Asking descriptors for each value would take most time."""

    def __init__(self, descriptor: Any, prefix: str) -> None:
        self._prefix = prefix
        always = [field for field in descriptor.fields if not field.has_presence]
        self._defaults = {
            prefix + f.name: None if f.is_repeated else f.default_value for f in always
        }
        self._lists = [prefix + field.name for field in always if field.is_repeated]
        self._met: dict[Any, tuple[str, bool, _Paths | None]] = {}

    def fill(self, values: dict[str, Any], parsed: message.Message) -> dict[str, Any]:
        if self._defaults:
            values |= self._defaults
            for name in self._lists:
                values[name] = []
        met = self._met
        for field, value in parsed.ListFields():
            name, repeated, inner = met.get(field) or self._meet(field)
            if not repeated:
                if inner:
                    inner.fill(values, value)
                else:
                    values[name] = value
            elif hasattr(value, "items"):
                values[name] = {key: _plain(item) for key, item in sorted(value.items())}
            else:
                values[name] = [inner.fill({}, item) for item in value] if inner else list(value)
        return values

    def _meet(self, field: Any) -> "tuple[str, bool, _Paths | None]":
        name, inner = self._prefix + field.name, None
        if kind := field.message_type:
            inner = _paths(kind) if field.is_repeated else _Paths(kind, name + ".")
        # A type that holds itself has any number of paths.
        if name.count(".") < _KEPT_DEPTH:
            self._met[field] = name, field.is_repeated, inner
        return name, field.is_repeated, inner


def _plain(value: Any) -> Any:
    return values_of(value) if isinstance(value, message.Message) else value


@lru_cache(maxsize=1024)
def _paths(descriptor: Any) -> _Paths:
    return _Paths(descriptor, "")
