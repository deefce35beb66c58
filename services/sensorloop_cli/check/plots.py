"""Laying a curve out for the report, which draws it as SVG."""

import math
from itertools import pairwise
from typing import NamedTuple

from sensorloop_cli.check.results import Curve, Outcome

WIDTH, HEIGHT = 640, 170
LEFT, RIGHT, TOP, BOTTOM = 56, 628, 8, 146
# A line is broken where its points are so many times further apart than usual.
BREAK_FACTOR = 10


class Scale:
    def __init__(self, values: list[float], start: float, end: float) -> None:
        low, high = (max(min(edge(values), 1e300), -1e300) for edge in (min, max))
        margin = (
            (high - low) / 20 if high - low > abs(high) * 1e-12 + 1e-300 else abs(high) / 20 + 1
        )
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end

    def __call__(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return round(self._start + min(max(share, 0), 1) * (self._end - self._start), 1)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Their places and labels, at round numbers."""
        rough = (self._high - self._low) / most
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        numbers = range(math.ceil(self._low / step), math.floor(self._high / step) + 1)
        return [(self(n * step), f"{n * step:.7g}") for n in numbers]


class Plot(NamedTuple):
    title: str
    path: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bounds: list[float]
    marks: list[float]


def laid_out(curve: Curve, failures: list[float]) -> Plot | None:
    """`failures` are the places along x to be marked."""
    if not curve.points:
        return None
    xs, lows, highs = map(list, zip(*curve.points, strict=True))
    bounds = [bound for bound in curve.bounds if math.isfinite(bound)]
    x, y = Scale(xs + failures, LEFT, RIGHT), Scale(lows + highs + bounds, BOTTOM, TOP)
    steps = sorted(b - a for a, b in pairwise(xs))
    longest = BREAK_FACTOR * steps[len(steps) // 2] if steps else 0
    path = "".join(
        f"{'L' if at - before <= longest else 'M'}{x(at)} {y(low)}V{y(high)}"
        for before, (at, low, high) in zip([-math.inf, *xs], curve.points, strict=False)
    )
    return Plot(curve.title, path, x.ticks(8), y.ticks(5), [*map(y, bounds)], [*map(x, failures)])


def over_runs(outcome: Outcome) -> list[Plot]:
    """Each count, score and reaction time, where one number is all that varies."""
    paths = {path for run in outcome.runs for path in run.parameters}
    if len(paths) != 1:
        return []
    (path,) = paths
    if not all(isinstance(run.parameters[path], int | float) for run in outcome.runs):
        return []
    curves: dict[str, Curve] = {}
    failures: dict[str, list[float]] = {}
    for run in sorted(outcome.runs, key=lambda run: run.parameters[path]):
        for verdict in run.verdicts:
            failures.setdefault(verdict.name, []).extend(
                [run.parameters[path]] * (not verdict.passed)
            )
            if verdict.value is not None:
                curve = curves.setdefault(verdict.name, Curve(f"{verdict.name}, by {path}", [], []))
                curve.points.append((run.parameters[path], verdict.value, verdict.value))
    return [plot for name, curve in curves.items() if (plot := laid_out(curve, failures[name]))]
