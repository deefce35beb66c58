"""Any number of values, brought down to what a plot can show."""

from collections.abc import Iterable

import numpy as np

from sensorloop.query import Values
from sensorloop_cli.check.drive import Drive
from sensorloop_cli.check.results import Curve

STRETCHES, MOST_TERMS = 400, 6


def traced(title: str, chunks: Iterable[Values], drive: Drive, bounds: list[float]) -> Curve:
    """Each stretch keeps its extremes, so that no spike is lost."""
    first = drive.axis.seconds(drive.start_ns)
    length = max(drive.axis.seconds(drive.end_ns or drive.axis.last_ns) - first, 1e-9)
    lows, highs = np.full(STRETCHES, np.inf), np.full(STRETCHES, -np.inf)
    sums, counts = np.zeros(STRETCHES), np.zeros(STRETCHES)
    for times, values, known in chunks:
        shown = known & np.isfinite(values)
        seconds, numbers = (times[shown] - drive.axis.zero_ns) / 1e9, values[shown].astype(float)
        places = np.clip((seconds - first) / length * STRETCHES, 0, STRETCHES - 1).astype(np.intp)
        np.minimum.at(lows, places, numbers)
        np.maximum.at(highs, places, numbers)
        sums += np.bincount(places, np.maximum(seconds, first), STRETCHES)
        counts += np.bincount(places, minlength=STRETCHES)
    used = counts > 0
    columns = sums[used] / counts[used], lows[used], highs[used]
    return Curve(title, list(zip(*(column.tolist() for column in columns), strict=True)), bounds)
