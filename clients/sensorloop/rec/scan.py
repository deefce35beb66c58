"""Walking through a file block by block, for when its index is missing or not to be trusted."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from sensorloop.rec.format import BLOCK, CRASH, MARKER, Block, Type, declared_end, read_block

_MARKERS = Type.MARKER, Type.CRASH, Type.END


class Unsound(NamedTuple):
    """Bytes that hold no sound block. At the end of the file they are a write that was cut off."""

    start: int
    end: int
    excused: bool = False
    """Whether a CRASH block says that they are such a write, and no damage."""


def scan(file: mmap.mmap, file_id: bytes, offset: int) -> Iterator[Block | Unsound]:
    """Accounts for every byte from `offset` on."""
    data = memoryview(file)
    while offset < len(data):
        found = read_block(data, offset) or _unsound(file, file_id, offset)
        yield found
        offset = found.end


def _unsound(file: mmap.mmap, file_id: bytes, start: int) -> Unsound:
    data, marker = memoryview(file), next_marker(file, file_id, start)
    crashed = marker and marker.type == Type.CRASH and len(marker.body) >= CRASH.size
    if marker and crashed and CRASH.unpack_from(marker.body)[3] == start:
        return Unsound(start, marker.offset, excused=True)
    # Most damage leaves the size intact, and the block costs only itself. A size that is wrong
    # can point at a sound block too, but hardly ever does, and never passes a marker.
    limit = marker.offset if marker else len(data)
    end = declared_end(data, start)
    return Unsound(start, end if end and end < limit and read_block(data, end) else limit)


def next_marker(file: mmap.mmap, file_id: bytes, after: int) -> Block | None:
    at = after + BLOCK.size
    while (at := file.find(file_id, at + 1)) >= 0:
        if marker := marker_at(file, at - BLOCK.size):
            return marker
    return None


def last_marker(file: mmap.mmap, file_id: bytes) -> Block | None:
    at = len(file)
    while (at := file.rfind(file_id, 0, at)) >= 0:
        if marker := marker_at(file, at - BLOCK.size):
            return marker
    return None


def marker_at(file: mmap.mmap, offset: int) -> Block | None:
    block = read_block(memoryview(file), offset)
    if block and block.type in _MARKERS and len(block.body) >= MARKER.size:
        return block if MARKER.unpack_from(block.body)[1] == offset else None
    return None
