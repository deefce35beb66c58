"""Protobuf messages from bytes, and as plain values."""

import math
from collections.abc import Mapping, MutableSequence
from typing import Any

from google.protobuf.message import DecodeError, Message

from sensorloop.errors import InvalidError

# Of a fault's many fields, most are for other types of fault.
_ONLY_WHAT_IS_SET = {"sensorloop.v1.Fault"}


def parse(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidError(f"the bytes are no {kind.DESCRIPTOR.full_name}") from None


def as_dict(message: Message) -> dict[str, Any]:
    """For JSON: every field, None for an absent one, and 64-bit integers as numbers."""
    fields: Any = message.DESCRIPTOR.fields
    if message.DESCRIPTOR.full_name in _ONLY_WHAT_IS_SET:
        fields = [field for field, _ in message.ListFields()]
    return {
        field.name: _plain(getattr(message, field.name))
        if not field.has_presence or message.HasField(field.name)
        else None
        for field in fields
    }


def _plain(value: object) -> object:
    if isinstance(value, Message):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value)}
    if isinstance(value, MutableSequence):
        return list(map(_plain, value))
    return "unlimited" if value == math.inf else value
