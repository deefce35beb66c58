"""A batch of ROS messages as columns. It walks the fields once, for all messages together."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import OFFSET, SIZE, Batch, Ints
from sensorloop.messages.ros import CDR_HEADER_BYTES, CDR_PADDING_BYTES, Codec, Message
from sensorloop.messages.ros_types import ANY_COUNT, NUMBERS, Field, RosType
from sensorloop.messages.table import Columns, objects


def values_of(message: Message, prefix: str = "") -> dict[str, Any]:
    """One message's fields by their paths. A list of messages becomes a list of such."""
    values: dict[str, Any] = {}
    for name, value in zip(message._fields, message, strict=True):
        if isinstance(value, Message):
            values |= values_of(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = _listed(value) if type(value) is list else value
    return values


def _listed(items: list[Any]) -> list[Any]:
    return [values_of(item) if isinstance(item, Message) else item for item in items]


def columns_of(codec: Codec, batch: Batch, wanted: Callable[[str], bool]) -> Columns | None:
    """None unless all are in the usual byte order."""
    walk = _Walk(codec, batch, wanted)
    try:
        if codec.cdr and (walk.numbers(">H", -CDR_HEADER_BYTES + walk.at) != 1).any():
            return None
        walk.message(codec.type, "")
    except (IndexError, ValueError, struct.error):
        raise codec.mismatch() from None
    left = walk.sizes - walk.at
    if ((left < 0) | (left > CDR_PADDING_BYTES * codec.cdr)).any():
        raise codec.mismatch()
    return walk.columns


class _Walk:
    """Positions only grow, so one that strays into the next payload is found out at the end."""

    def __init__(self, codec: Codec, batch: Batch, wanted: Callable[[str], bool]) -> None:
        self._dialect, self._data, self._wanted = codec.dialects["<"], batch.data, wanted
        header = CDR_HEADER_BYTES * codec.cdr
        self._starts, self.sizes = batch.rows[:, OFFSET] + header, batch.rows[:, SIZE] - header
        self.at: Ints = np.zeros(len(batch.rows), np.int64)
        self.columns: Columns = {}

    def numbers(self, code: str, at: Ints, length: int | None = None) -> NDArray[Any]:
        size, shape = np.dtype(code).itemsize, () if length is None else (length,)
        places = len(self._data) - size * (1 if length is None else length) + 1
        strides = (1, size)[: 1 + len(shape)]
        everywhere = np.ndarray((places, *shape), code, self._data, strides=strides)
        return np.asarray(everywhere[self._starts + at])

    def message(self, kind: RosType, prefix: str) -> None:
        if self.at.item(0) > self.sizes.item(0):
            raise ValueError(kind.name)
        if not kind.fields:
            self.at += self._dialect.cdr
        for field in kind.fields:
            path = prefix + field.name
            if isinstance(field.type, RosType) and field.length is None:
                self.message(field.type, path + ".")
            elif field.type in NUMBERS and field.length != ANY_COUNT:
                self._fixed(path, "<" + NUMBERS[str(field.type)], field.length)
            elif not self._alike(path, field):
                self._one_by_one(path, field)

    def _align(self, size: int) -> None:
        if mask := self._dialect.mask(size):
            self.at = self.at + mask & ~mask

    def _fixed(self, path: str, code: str, length: int | None) -> None:
        size = np.dtype(code).itemsize
        self._align(1 if length == 0 else size)
        if self._wanted(path):
            self.columns[path] = self.numbers(code, self.at, length)
        self.at += size * (1 if length is None else length)

    def _alike(self, path: str, field: Field) -> bool:
        """Passes over text or numbers that nobody wants, and takes text that never changes."""
        text = field.type == "string" and field.length is None
        if not text and (field.type not in NUMBERS or self._wanted(path)):
            return False
        self._align(4)
        counts = self.numbers("<I", self.at).astype(np.int64)
        if self._wanted(path):
            if (counts != counts[0]).any() or counts[0] > self.sizes.min():
                return False
            letters = self.numbers("B", self.at + 4, counts.item(0))
            if (letters != letters[0]).any():
                return False
            first = letters[0, : -1 if self._dialect.cdr else None].tobytes()
            self.columns[path] = objects([first.decode("utf-8", "replace")]).repeat(len(counts))
        size = 1 if text else np.dtype(NUMBERS[str(field.type)]).itemsize
        self.at += 4
        self.at += (counts > 0) * (-self.at & self._dialect.mask(size)) + counts * size
        return True

    def _one_by_one(self, path: str, field: Field) -> None:
        read, data, values = self._dialect.field(field).read, self._data, list[Any]()
        places = np.column_stack([self._starts, self._starts + self.sizes, self.at]).tolist()
        self.at = np.array([read(data[start:end], at, values) for start, end, at in places])
        if self._wanted(path):
            nested = isinstance(field.type, RosType)
            self.columns[path] = objects(list(map(_listed, values)) if nested else values)
