"""Lanes and markings as strips on the ground."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_lane_pb2 import Lane, LaneBoundary

from sensorloop.formats.osi_world import World
from sensorloop.geometry import Floats
from sensorloop_sim.scene import Label

# In m. Strips are cut into steps, of which a dashed line shows two in every six.
STEP = 2.0
LANE_HALF_WIDTH = 2.0
MARKING_HALF_WIDTH = 0.09
DASH_STEPS, PERIOD_STEPS = 2, 6
MAX_STEPS = 100_000


class Strip(NamedTuple):
    """(N, 2, 3) left and right edge in the world, and (N,) whether it is painted there."""

    label: Label
    edges: Floats
    painted: np.typing.NDArray[np.bool_]


class Road:
    """Keeps the strips for as long as the world keeps its lanes."""

    def __init__(self) -> None:
        self._source: tuple[object, object] = ((), ())
        self._strips: list[Strip] = []

    def strips(self, world: World) -> list[Strip]:
        if (source := (world.static["lane"], world.static["lane_boundary"])) != self._source:
            self._source = source
            self._strips = list(_strips(world))
        return self._strips


def _strips(world: World) -> Iterator[Strip]:
    for lane in world.static["lane"].truth.lane:
        if lane.classification.type == Lane.Classification.TYPE_DRIVING:
            yield from _along(lane.classification.centerline, Label.ROAD, LANE_HALF_WIDTH, False)
    kinds = LaneBoundary.Classification
    for boundary in world.static["lane_boundary"].truth.lane_boundary:
        if (kind := boundary.classification.type) in (
            kinds.TYPE_SOLID_LINE,
            kinds.TYPE_DASHED_LINE,
        ):
            points = [point.position for point in boundary.boundary_line]
            yield from _along(
                points, Label.MARKING, MARKING_HALF_WIDTH, kind == kinds.TYPE_DASHED_LINE
            )


def _along(line: Iterable[Any], label: Label, half_width: float, dashed: bool) -> Iterator[Strip]:
    points = np.array([(p.x, p.y, p.z) for p in line]).reshape(-1, 3)
    lengths = np.cumulative_sum(
        np.linalg.norm(np.diff(points, axis=0), axis=1), include_initial=True
    )
    if not 0 < lengths[-1] < MAX_STEPS * STEP:
        return
    stations = np.append(np.arange(0, lengths[-1], STEP), lengths[-1])
    middle = np.stack([np.interp(stations, lengths, axis) for axis in points.T], axis=1)
    left = np.cross((0, 0, 1), np.gradient(middle, axis=0))
    left *= half_width / np.maximum(np.linalg.norm(left, axis=1, keepdims=True), 1e-9)
    painted = np.arange(len(stations)) % PERIOD_STEPS <= (DASH_STEPS if dashed else PERIOD_STEPS)
    yield Strip(label, np.stack([middle + left, middle - left], axis=1), painted)
