"""The body of a SAMPLES block: payloads, then each column as a base and narrow offsets from it."""

import struct
from typing import NamedTuple

import numpy as np

from sensorloop import batch as column
from sensorloop.batch import Ints, new_rows
from sensorloop.rec.format import MAX_BLOCK_SAMPLES, Block, BlockFlag

# A file has no due times. That column holds each sample's position in its channel instead.
POSITION = column.DUE

_STORED = [
    column.SEQUENCE,
    column.TIME,
    column.PUBLISH,
    column.EXPOSURE,
    column.FLAGS,
    column.MISSED,
    column.SIZE,
    column.ARRIVAL,
]
_TAIL = struct.Struct("<8q8BqII")
_TYPES = {1: "u1", 2: "<u2", 4: "<u4", 8: "<u8"}
# By the bits that a column's span needs.
_WIDTHS = [next(width for width in (0, *_TYPES) if bits <= 8 * width) for bits in range(65)]
_TRANSFORMED = int(BlockFlag.COMPRESSED | BlockFlag.ENCRYPTED)


class Columns(NamedTuple):
    rows: Ints
    payload_bytes: int
    stored_bytes: int
    """What the payloads take at the start of the body, where they may be compressed."""


def encode(rows: Ints, payload_bytes: int) -> tuple[bytes, list[int], list[int]]:
    """What follows the payloads, and each column's lowest and highest value.

    The first row has its position, and the others follow it.
    """
    if len(rows) == 1:
        lows = highs = rows.tolist()[0]
    else:
        rows = np.asfortranarray(rows)
        lows, highs = rows.min(axis=0).tolist(), rows.max(axis=0).tolist()
    widths = [_WIDTHS[(highs[index] - lows[index]).bit_length()] for index in _STORED]
    parts = [
        (rows[:, index] - lows[index]).astype(_TYPES[width]).tobytes()
        for index, width in zip(_STORED, widths, strict=True)
        if width
    ]
    bases = [lows[index] for index in _STORED]
    parts.append(_TAIL.pack(*bases, *widths, rows.item(POSITION), len(rows), payload_bytes))
    return b"".join(parts), lows, highs


def decode(block: Block) -> Columns:
    """Raises `ValueError` unless all lengths agree."""
    body = block.body
    if len(body) < _TAIL.size:
        raise ValueError("it is too short")
    *fields, position, count, payload_bytes = _TAIL.unpack_from(body, len(body) - _TAIL.size)
    bases, widths = fields[:8], fields[8:]
    if not 0 < count <= MAX_BLOCK_SAMPLES or not set(widths) <= {0, *_TYPES}:
        raise ValueError(f"it declares {count} samples in columns {widths} bytes wide")
    start = stored_bytes = len(body) - _TAIL.size - count * sum(widths)
    if start < 0 or (start != payload_bytes and not block.flags & _TRANSFORMED):
        raise ValueError("its parts do not add up to its size")
    rows = new_rows(count)
    rows[:, _STORED] = bases
    for index, width in zip(_STORED, widths, strict=True):
        if width:
            rows[:, index] += np.frombuffer(body, _TYPES[width], count, start).astype(np.int64)
            start += count * width
    sizes = rows[:, column.SIZE]
    if sizes.min() < 0 or sizes.max() > payload_bytes or sizes.sum() != payload_bytes:
        raise ValueError("its samples' sizes do not add up to its payload")
    rows[:, POSITION] = np.arange(count) + position
    return Columns(rows, payload_bytes, stored_bytes)
