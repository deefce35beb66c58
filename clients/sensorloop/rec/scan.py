"""Walking through a file block by block, for when its index is missing or not to be trusted."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from sensorloop.rec.format import BLOCK, MARKER, Block, Type, declared_end, read_block


class Unsound(NamedTuple):
    """Bytes that hold no sound block. At the end of the file they are a write that was cut off."""

    start: int
    end: int


def scan(file: mmap.mmap, file_id: bytes, offset: int) -> Iterator[Block | Unsound]:
    """Accounts for every byte from `offset` on."""
    data = memoryview(file)
    while offset < len(data):
        found: Block | Unsound | None = read_block(data, offset)
        if found is None:
            # Most damage leaves the size intact. Otherwise the next marker shows the way.
            end = declared_end(data, offset)
            if end is None or not read_block(data, end):
                marker = next_marker(file, file_id, offset)
                end = marker.offset if marker else len(data)
            found = Unsound(offset, end)
        yield found
        offset = found.end


def next_marker(file: mmap.mmap, file_id: bytes, after: int) -> Block | None:
    at = after + BLOCK.size
    while (at := file.find(file_id, at + 1)) >= 0:
        if marker := _marker_at(file, at - BLOCK.size):
            return marker
    return None


def last_marker(file: mmap.mmap, file_id: bytes) -> Block | None:
    at = len(file)
    while (at := file.rfind(file_id, 0, at)) >= 0:
        if marker := _marker_at(file, at - BLOCK.size):
            return marker
    return None


def _marker_at(file: mmap.mmap, offset: int) -> Block | None:
    block = read_block(memoryview(file), offset)
    if block and block.type in (Type.MARKER, Type.END) and len(block.body) >= MARKER.size:
        return block if MARKER.unpack_from(block.body)[1] == offset else None
    return None
