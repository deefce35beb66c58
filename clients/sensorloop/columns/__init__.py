"""Serialized protobuf messages to NumPy tables and back, with no Python for each row.

A table is a structured array whose columns are all float64 or int64. A column is tied to a field by
its path, such as "base.position.x", and the descriptors supply all else. Unsigned numbers keep
their bits. A column that is tied to a whole message, a string or a repeated field holds a *span*:
where that field stands in the bytes, with its tag, as `start << 32 | end`, or 0 if it is absent.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]


def table_type(integers: str, reals: str) -> np.dtype[np.void]:
    """The type of a row, from the names of its int64 and of its float64 columns."""
    return np.dtype([(n, "i8") for n in integers.split()] + [(n, "f8") for n in reals.split()])


def empty(rows: int, row_type: np.dtype[np.void]) -> Table:
    """As `np.empty`, which takes four times as long for a type with many columns."""
    return np.ndarray(rows, row_type, np.empty(rows * row_type.itemsize, np.uint8))


def cut(data: bytes, span: int) -> bytes:
    """The field at `span`, which is a valid message of the type that holds it."""
    return data[span >> 32 : span & 0xFFFFFFFF]


def spans(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """The spans from each offset to the next."""
    return offsets[:-1] << 32 | offsets[1:]
