"""A test picture that shows when parts of two frames have been mixed.

Each row spells the frame's number in wide black and white bars, which survive lossy video and
resizing. Put it in the place of a camera's picture, at the start of the path that is to be tested.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError

_BITS = 16
_SYNC = (1, 0, 1, 1, 0, 0)
_BARS = 2 * len(_SYNC) + _BITS
LEAST_WIDTH = 2 * _BARS
# A lossy coder can blur one row into a third number, where two frames meet.
_LEAST_ROWS = 2


def pattern(number: int, width: int, height: int) -> NDArray[np.uint8]:
    """Frame `number` of the test pattern, as BGR."""
    if width < LEAST_WIDTH or height < 2 * _LEAST_ROWS:
        raise InvalidError(f"a test pattern is at least {LEAST_WIDTH}x{2 * _LEAST_ROWS} pixels")
    bars = np.array([*_SYNC, *(number >> bit & 1 for bit in range(_BITS)), *_SYNC], np.uint8)
    row = (255 * bars)[np.arange(width) * _BARS // width].repeat(3).reshape(width, 3)
    return np.tile(row, (height, 1, 1))


def frames_in(picture: NDArray[Any]) -> int:
    """How many frames of the test pattern a picture has rows of; 0 for any other picture."""
    if picture.dtype != np.uint8 or picture.ndim < 2 or picture.shape[1] < LEAST_WIDTH:
        return 0
    middles = (2 * np.arange(_BARS) + 1) * picture.shape[1] // (2 * _BARS)
    green = picture[..., 1] if picture.ndim == 3 and picture.shape[2] > 1 else picture
    # Most pictures are none, which a few rows show.
    if not _numbers(green[:: max(1, len(green) // 8), middles]).size:
        return 0
    numbers = _numbers(green[:, middles])
    if 2 * len(numbers) < len(picture):
        return 0
    return int(np.count_nonzero(np.unique(numbers, return_counts=True)[1] >= _LEAST_ROWS))


def _numbers(levels: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Of the rows that have the pattern's marks, and nothing but black and white."""
    levels = levels.reshape(-1, _BARS)
    bars, marks = levels > 127, len(_SYNC)
    sound = ((levels < 64) | (levels > 191)).all(axis=1)
    sound &= (bars[:, :marks] == _SYNC).all(axis=1) & (bars[:, -marks:] == _SYNC).all(axis=1)
    return np.asarray(bars[sound, marks:-marks] @ (1 << np.arange(_BITS)))
