"""When a channel has a period, and when an interval is a gap in it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GAP_PERIODS = 1.5
LEAST_INTERVALS, TOLERANCE = 8, 0.1


def regular_period_ns(intervals: NDArray[Any]) -> float:
    """For a channel that declares no rate: the median, if the middle half agree, and else 0."""
    if (count := len(intervals)) < LEAST_INTERVALS:
        return 0
    places = [count // 4, count // 2, count * 3 // 4]
    low, middle, high = map(float, np.partition(intervals, places)[places])
    return middle if high - low < TOLERANCE * middle else 0
