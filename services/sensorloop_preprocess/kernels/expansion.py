"""`formulas.expand` for a whole colour picture, with the very result of OpenCV's pyrUp.

That takes nearly twice as long, as its loop does not know the number of colours.
"""

from typing import Any

import numpy as np
from numpy import uint64

from sensorloop.kernel import inlined, kernel
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import read_only


def expand_colour(out: Array, picture: Array) -> None:
    """uint8 or uint16, of at least two pixels each way."""
    rows = np.empty((3, 6 * picture.shape[1]), f"u{2 * picture.itemsize}")
    _expand(out.reshape(len(out), -1), read_only(picture.reshape(len(picture), -1)), rows)


@inlined
def _pair(wide: Any, row: Any, before: int, here: int, after: int) -> None:
    """The two pixels that one becomes, in eighths. Unsigned indices need no check for a sign."""
    for colour in range(3):
        own, following = row[uint64(3 * here + colour)], row[uint64(3 * after + colour)]
        wide[uint64(6 * here + colour)] = row[uint64(3 * before + colour)] + 6 * own + following
        wide[uint64(6 * here + colour + 3)] = 4 * (own + following)


@inlined
def _widen(wide: Any, row: Any) -> None:
    last = len(row) // 3 - 1
    _pair(wide, row, 1, 0, 1)
    for x in range(1, last):
        _pair(wide, row, x - 1, x, x + 1)
    _pair(wide, row, last - 1, last, last)


@kernel
def _expand(out: Any, picture: Any, rows: Any) -> None:
    last = len(picture) - 1
    _widen(rows[0], picture[0])
    for y in range(last + 1):
        if y < last:
            _widen(rows[(y + 1) % 3], picture[y + 1])
        above, here, below = rows[abs(y - 1) % 3], rows[y % 3], rows[min(y + 1, last) % 3]
        even = out[2 * y]
        for x in range(len(even)):
            even[x] = (above[x] + 6 * here[x] + below[x] + 32) >> 6
        if 2 * y + 1 < len(out):
            odd = out[2 * y + 1]
            for x in range(len(odd)):
                odd[x] = (here[x] + below[x] + 8) >> 4
