"""ROS 1 and ROS 2 (CDR) payloads to messages, and back."""

import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sensorloop.channel import Schema
from sensorloop.errors import DecodeError
from sensorloop.messages.ros_types import (
    ANY_COUNT,
    MAX_DEPTH,
    NUMBERS,
    Field,
    RosType,
    as_ros2,
    definition_of,
    ros_type,
)

CDR_HEADER_BYTES = 4
# CDR may be padded to a multiple of four bytes.
CDR_PADDING_BYTES = 3
# The size of a payload bounds the work that it takes, except for messages without fields.
MAX_EMPTY_MESSAGES = 256

_BYTE_ORDERS = {b"\0\0": ">", b"\0\1": "<"}
_new = tuple.__new__

Read = Callable[[memoryview, int, list[Any]], int]
"""Appends what stands at a position, and gives the position after it."""


class Message(tuple[Any, ...]):
    """Like a named tuple. Arrays of numbers are read-only NumPy views of the payload."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def _replace(self, /, **changes: Any) -> Self:
        return _new(type(self), map(changes.get, self._fields, self))

    def __repr__(self) -> str:
        fields = ", ".join(map("{}={!r}".format, self._fields, self))
        return f"{type(self).__name__}({fields})"


class _Part(NamedTuple):
    read: Read
    least_bytes: int
    values: int
    """How many objects the smallest one comes to."""


class Dialect:
    """One way of laying fields out. In CDR a number is aligned to its size, and text ends in 0."""

    def __init__(self, cdr: bool, order: str) -> None:
        self.cdr, self.order = cdr, order
        self._count = struct.Struct(order + "I")
        self._messages: dict[RosType, _Part] = {}

    def mask(self, size: int) -> int:
        """A number of that size starts at `position + mask & ~mask`."""
        return size - 1 if self.cdr else 0

    def message(self, kind: RosType) -> _Part:
        if kind not in self._messages:
            part = self._messages[kind] = self._message(kind)
            if part.values > MAX_DEPTH * (part.least_bytes + 1):
                raise DecodeError(f"{kind.name} holds too many messages without fields")
        return self._messages[kind]

    def field(self, field: Field) -> _Part:
        """Of anything but one number."""
        if isinstance(field.type, RosType):
            one = self.message(field.type)
        elif field.type == "string":
            one = self._text()
        else:
            return self._array(np.dtype(self.order + NUMBERS[field.type]), field.length or 0)
        return one if field.length is None else self._list(one, field.length)

    def write(self, kind: RosType, message: Any, out: bytearray) -> None:
        """From any object that has the type's fields."""
        out += b"\0" * (self.cdr and not kind.fields)
        for name, member, length in kind.fields:
            values = [getattr(message, name)] if length is None else getattr(message, name)
            if length == ANY_COUNT:
                self._put(out, "I", [len(values)])
            if isinstance(member, RosType):
                for value in values:
                    self.write(member, value, out)
            elif member == "string":
                for text in values:
                    self._put(out, "I", [len(encoded := text.encode() + b"\0" * self.cdr)])
                    out += encoded
            elif len(values):
                self._put(out, NUMBERS[member], values)

    def _put(self, out: bytearray, code: str, numbers: Any) -> None:
        array = np.asarray(numbers).astype(self.order + code, "C", copy=False)
        out += bytes(-len(out) & self.mask(array.itemsize))
        out += array.data

    def _message(self, kind: RosType) -> _Part:
        names = tuple(field.name for field in kind.fields)
        members = {name: property(itemgetter(index)) for index, name in enumerate(names)}
        constants = {name: value for name, value in kind.constants.items() if name[0] != "_"}
        namespace = {**constants, **members, "_fields": names, "__slots__": ()}
        cls = type(kind.name.rpartition("/")[2], (Message,), namespace)
        if all(map(is_number, kind.fields)):
            return self._numbers(kind.fields, cls)
        parts: list[_Part] = []
        for plain, group in groupby(kind.fields, is_number):
            fields = list(group)
            parts += [self._numbers(fields)] if plain else map(self.field, fields)
        steps = [part.read for part in parts]

        def read(data: memoryview, at: int, out: list[Any]) -> int:
            values: list[Any] = []
            for step in steps:
                at = step(data, at, values)
            out.append(_new(cls, values))
            return at

        return _Part(read, sum(p.least_bytes for p in parts), 1 + sum(p.values for p in parts))

    def _numbers(self, fields: list[Field], cls: type[Any] | None = None) -> _Part:
        """Numbers in a row, with one call. With `cls` they are a whole message."""
        codes = [NUMBERS[str(field.type)] for field in fields] or ["x"] * self.cdr
        layouts = []
        for start in range(8):
            layout, at = self.order, start
            for code in codes:
                size = struct.calcsize("<" + code)
                padding = -at & self.mask(size)
                layout, at = f"{layout}{padding}x{code}", at + padding + size
            layouts.append((struct.Struct(layout).unpack_from, at - start))

        def read(data: memoryview, at: int, out: list[Any]) -> int:
            unpack, size = layouts[at & 7]
            if cls:
                out.append(_new(cls, unpack(data, at)))
            else:
                out += unpack(data, at)
            return at + size

        return _Part(read, struct.calcsize("<" + "".join(codes)), 1)

    def _text(self) -> _Part:
        count, mask, terminator = self._count.unpack_from, self.mask(4), int(self.cdr)

        def read(data: memoryview, at: int, out: list[Any]) -> int:
            at = (at + mask & ~mask) + 4
            end: int = at + count(data, at - 4)[0]
            out.append(str(data[at : end - terminator], "utf-8", "replace"))
            return end

        return _Part(read, 4, 1)

    def _array(self, dtype: np.dtype[Any], length: int) -> _Part:
        count, count_mask, size = self._count.unpack_from, self.mask(4), dtype.itemsize
        mask, view = self.mask(size), np.frombuffer

        def read(data: memoryview, at: int, out: list[Any]) -> int:
            items = length
            if items < 0:
                at = (at + count_mask & ~count_mask) + 4
                (items,) = count(data, at - 4)
            if items:
                at = at + mask & ~mask
            out.append(view(data, dtype, items, at))
            return at + items * size

        return _Part(read, 4 if length < 0 else length * size, 1)

    def _list(self, one: _Part, length: int) -> _Part:
        count, mask, (step, least, _) = self._count.unpack_from, self.mask(4), one

        def read(data: memoryview, at: int, out: list[Any]) -> int:
            items = length
            if items < 0:
                at = (at + mask & ~mask) + 4
                (items,) = count(data, at - 4)
            if items > (len(data) // least if least else MAX_EMPTY_MESSAGES):
                raise ValueError(items)
            out.append(values := list[Any]())
            for _ in range(items):
                at = step(data, at, values)
            return at

        return _Part(read, 4, 1) if length < 0 else _Part(read, length * least, length * one.values)


def is_number(field: Field) -> bool:
    return field.length is None and field.type in NUMBERS


class Codec:
    """For one type. It keeps no state, so any thread may use it."""

    def __init__(self, kind: RosType, cdr: bool) -> None:
        self.type, self.cdr = kind, cdr
        self.dialects = {order: Dialect(cdr, order) for order in ("<>" if cdr else "<")}
        self._reads = {order: d.message(kind).read for order, d in self.dialects.items()}

    def read(self, payload: memoryview) -> Any:
        out: list[Any] = []
        try:
            if self.cdr:
                read = self._reads[_BYTE_ORDERS[payload[:2].tobytes()]]
                payload = payload[CDR_HEADER_BYTES:]
                if 0 <= len(payload) - read(payload, 0, out) <= CDR_PADDING_BYTES:
                    return out[0]
            elif self._reads["<"](payload, 0, out) == len(payload):
                return out[0]
        except (struct.error, ValueError, KeyError):
            pass
        raise self.mismatch()

    def write(self, message: Any) -> bytes:
        """CDR is written little-endian."""
        self.dialects["<"].write(self.type, message, out := bytearray())
        return b"\0\1\0\0" * self.cdr + out

    def mismatch(self) -> DecodeError:
        return DecodeError(f"the payload is no {self.type.name}")


@lru_cache(maxsize=256)
def codec_of(schema: Schema, encoding: str) -> Codec:
    """`encoding` is a channel's: cdr or ros1."""
    return Codec(ros_type(schema, encoding == "ros1"), encoding == "cdr")


def ros1_to_cdr(schema: Schema) -> tuple[Schema, Callable[[memoryview], bytes]]:
    """The ROS 2 schema for a ROS 1 type, and what converts its payloads."""
    old = codec_of(schema, "ros1")
    new = Codec(as_ros2(old.type), cdr=True)
    converted = Schema(new.type.name, "ros2msg", definition_of(new.type, ros1=False))
    return converted, lambda payload: new.write(old.read(payload))
