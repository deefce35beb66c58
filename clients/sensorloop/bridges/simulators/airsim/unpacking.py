"""msgpack from a socket, with pictures and clouds left where they were received."""

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from sensorloop.errors import LimitError
from sensorloop.extras import extra

with extra("airsim", "the bridge to AirSim"):
    import msgpack

MAX_BYTES = 512 << 20
MANY = 64

_ARRAYS, _MAPS = {*range(0x90, 0xA0), 0xDC, 0xDD}, {*range(0x80, 0x90), 0xDE, 0xDF}
_LONG_BYTES, _FLOAT_TAG = 0xC6, 0xCA
_FLOAT = np.dtype([("tag", "u1"), ("value", ">f4")])
_READ_BYTES = 4096

pack = msgpack.packb


class Unpacker:
    """The library reads what is small. It would copy a picture twice, and box each float."""

    def __init__(self, receive_into: Callable[[memoryview], int]) -> None:
        self._receive_into = receive_into
        # Only the pages that an answer has touched take memory.
        self._buffer = memoryview(mmap.mmap(-1, MAX_BYTES, mmap.MAP_PRIVATE))
        self._filled = self._start = self._given = 0
        self._library: Any = None

    def next(self) -> Any:
        """Long bytes are a view, good until the next call. MANY floats are an array."""
        self._filled = 0
        self._go_to(0)
        return self._value()

    def read(self, size: int) -> bytes:
        """For the library."""
        self._need(self._given + 1)
        start, self._given = self._given, min(self._given + size, self._filled)
        return bytes(self._buffer[start : self._given])

    def _value(self) -> Any:
        library = self._library
        tag = self._tag(at := self._start + library.tell())
        if tag in _MAPS:
            return {self._value(): self._value() for _ in range(library.read_map_header())}
        if tag in _ARRAYS:
            return self._array(library.read_array_header())
        if tag != _LONG_BYTES:
            return library.unpack()
        self._need(start := at + 5)
        self._need(end := start + int.from_bytes(self._buffer[at + 1 : start]))
        self._go_to(end)
        return self._buffer[start:end]

    def _array(self, length: int) -> Any:
        if length < MANY:
            return [self._value() for _ in range(length)]
        start = checked = self._start + self._library.tell()
        end = start + length * _FLOAT.itemsize
        # A list of anything else may be shorter, so no byte is waited for until a tag promises it.
        while checked < end and self._tag(checked) == _FLOAT_TAG:
            tags = np.frombuffer(self._buffer[checked : min(end, self._filled)], np.uint8)[::5]
            if (tags != _FLOAT_TAG).any():
                break
            checked += len(tags) * _FLOAT.itemsize
        if checked < end:
            return [self._library.unpack() for _ in range(length)]
        self._need(end)
        self._go_to(end)
        return np.frombuffer(self._buffer, _FLOAT, length, start)["value"].astype(np.float32)

    def _tag(self, at: int) -> int:
        self._need(at + 1)
        return self._buffer[at]

    def _go_to(self, at: int) -> None:
        self._start = self._given = at
        self._library = msgpack.Unpacker(self, read_size=_READ_BYTES, max_buffer_size=MAX_BYTES)

    def _need(self, end: int) -> None:
        if end > MAX_BYTES:
            raise LimitError(f"AirSim's answer is over the limit of {MAX_BYTES} bytes")
        while self._filled < end:
            self._filled += self._receive_into(self._buffer[self._filled :])
