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
_TRANSFORMED = int(BlockFlag.COMPRESSED | BlockFlag.ENCRYPTED)


class Columns(NamedTuple):
    rows: Ints
    payload_bytes: int
    stored_bytes: int
    """What the payloads take at the start of the body, where they may be compressed."""


def encode(rows: Ints, payload_bytes: int) -> bytes:
    """What follows the payloads. The rows' positions are consecutive."""
    position = rows.item(POSITION)
    if len(rows) == 1:
        row = rows.tolist()[0]
        return _TAIL.pack(*[row[index] for index in _STORED], *bytes(8), position, 1, payload_bytes)
    columns = np.ascontiguousarray(rows.T[_STORED])
    bases, tops = columns.min(axis=1).tolist(), columns.max(axis=1).tolist()
    widths = [_width(top - base) for base, top in zip(bases, tops, strict=True)]
    parts = [
        (values - base).astype(_TYPES[width]).tobytes()
        for values, base, width in zip(columns, bases, widths, strict=True)
        if width
    ]
    return b"".join(parts) + _TAIL.pack(*bases, *widths, position, len(rows), payload_bytes)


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


def _width(span: int) -> int:
    return next(width for width in (0, *_TYPES) if span < 1 << 8 * width)
