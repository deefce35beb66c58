"""The body of a SAMPLES block: payloads, then each column as a base and narrow offsets from it."""

import struct

import numpy as np

from sensorloop import batch as column
from sensorloop.batch import Ints, new_rows
from sensorloop.rec.format import MAX_BLOCK_SAMPLES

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


def encode(rows: Ints, payload_bytes: int, position: int) -> bytes:
    """What follows the payloads."""
    columns = np.ascontiguousarray(rows.T[_STORED])
    bases = columns.min(axis=1)
    offsets = (columns - bases[:, None]).view(np.uint64)
    widths = [_width(span) for span in offsets.max(axis=1).tolist()]
    parts = [o.astype(_TYPES[w]).tobytes() for o, w in zip(offsets, widths, strict=True) if w]
    return b"".join(parts) + _TAIL.pack(
        *bases.tolist(), *widths, position, len(rows), payload_bytes
    )


def decode(body: memoryview) -> tuple[Ints, memoryview]:
    """The rows and the payloads. Raises `ValueError` unless all lengths agree."""
    if len(body) < _TAIL.size:
        raise ValueError("it is too short")
    *fields, position, count, payload_bytes = _TAIL.unpack_from(body, len(body) - _TAIL.size)
    bases, widths = fields[:8], fields[8:]
    if not 0 < count <= MAX_BLOCK_SAMPLES or not set(widths) <= {0, *_TYPES}:
        raise ValueError(f"it declares {count} samples in columns {widths} bytes wide")
    if payload_bytes + count * sum(widths) + _TAIL.size != len(body):
        raise ValueError("its parts do not add up to its size")
    rows, start = new_rows(count), payload_bytes
    rows[:, _STORED] = bases
    for index, width in zip(_STORED, widths, strict=True):
        if width:
            rows[:, index] += np.frombuffer(body, _TYPES[width], count, start).astype(np.int64)
            start += count * width
    sizes = rows[:, column.SIZE]
    if sizes.min() < 0 or sizes.max() > payload_bytes or sizes.sum() != payload_bytes:
        raise ValueError("its samples' sizes do not add up to its payload")
    rows[:, POSITION] = np.arange(count) + position
    return rows, body[:payload_bytes]


def _width(span: int) -> int:
    return next(width for width in (0, *_TYPES) if span < 1 << 8 * width)
