"""SUMO's network as OSI lanes."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np

from sensorloop.bridges.simulators.osi_writing import LanePlan, carriageway, lane_id
from sensorloop.bridges.simulators.sumo.library import NAME, libsumo
from sensorloop.geometry import Floats

# A frame has every road within this many m of the host, and some beyond.
HORIZON = 500.0
_SLACK = 100.0
_NOT_DRIVING = {"pedestrian", "bicycle", "wheelchair", "scooter"}


class Roads:
    """A city's lanes are too many for each frame, so it has those around the host."""

    def __init__(self) -> None:
        lanes = libsumo.lane
        self.ids: dict[str, int] = {name: lane_id(n) for n, name in enumerate(lanes.getIDList())}
        self._shapes = {name: _shape(name) for name in self.ids}
        self.flat = not any(np.ptp(shape[:, 2]) for shape in self._shapes.values())
        self._edges: dict[str, list[str]] = defaultdict(list)
        self._after: dict[str, list[int]] = defaultdict(list)
        self._before: dict[str, list[int]] = defaultdict(list)
        for name in sorted(self.ids, key=lambda name: int(name.rpartition("_")[2])):
            self._edges[lanes.getEdgeID(name)].append(name)
            for target, _, _, _, via, *_ in lanes.getLinks(name):
                self._after[name].append(self.ids[via or target])
                self._before[via or target].append(self.ids[name])
        self._names = list(self._edges)
        outlines = [np.vstack([self._shapes[n] for n in names]) for names in self._edges.values()]
        self._low = np.array([points.min(axis=0)[:2] for points in outlines])
        self._high = np.array([points.max(axis=0)[:2] for points in outlines])
        self._written: dict[str, bytes] = {}
        self._centre, self._near = (math.inf, math.inf), b""

    def around(self, x: float, y: float) -> bytes:
        """A GroundTruth with lanes and their boundaries."""
        if math.dist((x, y), self._centre) > _SLACK:
            self._centre = x, y
            gaps = np.hypot(*(np.clip((x, y), self._low, self._high) - (x, y)).T)
            near = (self._names[n] for n in np.flatnonzero(gaps <= HORIZON + _SLACK))
            self._written = {edge: self._written.get(edge) or self._write(edge) for edge in near}
            self._near = b"".join(self._written.values())
        return self._near

    def _write(self, edge: str) -> bytes:
        plans = [
            LanePlan(
                self.ids[name],
                name,
                self._shapes[name],
                libsumo.lane.getWidth(name),
                not set(libsumo.lane.getAllowed(name) or ["all"]) <= _NOT_DRIVING,
                self._after[name],
                self._before[name],
            )
            for name in self._edges[edge]
        ]
        between = [not (a.driving and b.driving) for a, b in pairwise(plans)]
        # An edge whose name starts so lies within a junction.
        return carriageway(NAME, plans, None if edge.startswith(":") else [True, *between, True])


def _shape(lane: str) -> Floats:
    """(N, 3). SUMO gives a lane's points without their heights."""
    flat, edge = np.array(libsumo.lane.getShape(lane)), libsumo.lane.getEdgeID(lane)
    stations = np.cumulative_sum(np.hypot(*np.diff(flat, axis=0).T), include_initial=True)
    stations *= libsumo.lane.getLength(lane) / max(stations[-1], 1e-9) * (1 - 1e-12)
    index, convert = int(lane.rpartition("_")[2]), libsumo.simulation.convert3D
    return np.column_stack([flat, [convert(edge, s, index)[2] for s in stations.tolist()]])
