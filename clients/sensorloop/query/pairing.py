"""Which sample of one recording goes with which of another, by their times."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sensorloop.batch import TIME, Batch, Ints


class Step(NamedTuple):
    """The next samples of both. Those that `in_a` and `in_b` leave out have no partner."""

    a: Batch | None
    b: Batch | None
    in_a: Ints | slice
    in_b: Ints | slice


def paired(
    first: Iterator[Batch], second: Iterator[Batch], tolerance_ns: int, shift_ns: int
) -> Iterator[Step]:
    """Each sample takes the earliest free one within the tolerance, which makes the most pairs.

    The nearest would not do: a delay of over half a period would pair each with the wrong one.
    """
    a, b = next(first, None), next(second, None)
    while a and b:
        times_a, times_b = a.rows[:, TIME], b.rows[:, TIME] - shift_ns
        used_a = used_b = count = min(len(times_a), len(times_b))
        in_a: Ints | slice = slice(None)
        in_b: Ints | slice = slice(None)
        apart = times_a[:count] - times_b[:count]
        if apart.min() < -tolerance_ns or apart.max() > tolerance_ns:
            in_a, in_b = pairs(times_a, times_b, tolerance_ns)
            used_a, used_b = (in_a[-1] + 1, in_b[-1] + 1) if len(in_a) else (0, 0)
            if used_a < len(times_a) and used_b < len(times_b):
                # What is left of the one that ends first cannot have a partner later either.
                if times_a[-1] < times_b[-1]:
                    used_a = len(times_a)
                else:
                    used_b = len(times_b)
        yield Step(a.take(slice(used_a)), b.take(slice(used_b)), in_a, in_b)
        a = a.take(slice(used_a, None)) if used_a < len(times_a) else next(first, None)
        b = b.take(slice(used_b, None)) if used_b < len(times_b) else next(second, None)
    nothing = np.zeros(0, np.int64)
    while a or b:
        yield Step(a, b, nothing, nothing)
        a, b = next(first, None), next(second, None)


def pairs(a: Ints, b: Ints, tolerance: int) -> tuple[Ints, Ints]:
    lows, highs = np.searchsorted(b, a - tolerance), np.searchsorted(b, a + tolerance, "right")
    in_a = np.flatnonzero(lows < highs)
    lows, highs, places = lows[in_a], highs[in_a], np.arange(len(in_a))
    in_b = places + np.maximum.accumulate(lows - places)
    if (in_b < highs).all():
        return in_a, in_b
    # Some compete for a partner, and each that loses moves all after it.
    free, partners = 0, []
    for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
        free = max(free, low)
        partners.append(free if free < high else -1)
        free += free < high
    in_b = np.array(partners)
    return in_a[in_b >= 0], in_b[in_b >= 0]
