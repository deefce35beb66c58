"""MetaDrive's vehicles and lanes in OSI's terms."""

from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np
from osi3.osi_object_pb2 import MovingObject

from sensorloop.bridges.simulators.metadrive.engine import Engine, rear_axle
from sensorloop.bridges.simulators.motion import State
from sensorloop.bridges.simulators.osi_writing import (
    BODY,
    LanePlan,
    carriageway,
    ground_truth,
    lane_id,
)
from sensorloop.columns.writer import ABSENT
from sensorloop.geometry import Floats, Pose, angles_of

NAME = "metadrive"
HOST_ID = 100
POINT_SPACING = 2.0

_Class = MovingObject.VehicleClassification
_CLASSES = {"XLVehicle": _Class.TYPE_HEAVY_TRUCK, "LVehicle": _Class.TYPE_DELIVERY_VAN}
# A vehicle's own axes in Panda3D are right, forward and up.
_TO_FLU = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


def kinematics(vehicle: Any, offset: Any) -> tuple[Pose, Floats, Floats]:
    """The pose, velocity and turn rate, in the world, of a point that is fixed to the vehicle."""
    matrix, body = np.array(vehicle.origin.getMat(), np.float64), vehicle.body
    rotation = matrix[:3, :3].T @ _TO_FLU
    x, y, z = (arm := rotation @ offset).tolist()
    (vx, vy, vz), (p, q, r) = body.getLinearVelocity(), body.getAngularVelocity()
    velocity = np.array([vx + q * z - r * y, vy + r * x - p * z, vz + p * y - q * x])
    return Pose(matrix[3, :3] + arm, rotation), velocity, np.array([p, q, r])


def state_of(vehicle: Any, time_ns: int) -> State:
    """At the centre of the rear axle."""
    pose, velocity, _ = kinematics(vehicle, rear_axle(vehicle))
    return State(time_ns, pose, velocity)


class Truth:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._numbers = engine, count(HOST_ID + 1)
        self._ids = {engine.host.name: HOST_ID}
        self._lane_ids, self._road = _lanes(engine.network.graph)

    def frame(self, time_ns: int) -> bytes:
        vehicles = self._engine.vehicles()
        # MetaDrive gives a vehicle that it uses again a new name.
        self._ids = {it.name: self._ids.get(it.name) or next(self._numbers) for it in vehicles}
        bodies, rotations = np.zeros(len(vehicles), BODY), np.empty((len(vehicles), 3, 3))
        for row, it in enumerate(vehicles):
            pose, velocity, turning = kinematics(it, centre := (0, 0, it.HEIGHT / 2))
            rotations[row] = pose.rotation
            kind = _CLASSES.get(type(it).__name__, _Class.TYPE_CAR)
            lane = self._lane_ids.get(it.lane_index, ABSENT)
            bodies[row] = (
                *(self._ids[it.name], MovingObject.TYPE_VEHICLE, kind, 0, lane, 0),
                *(*pose.position, 0, 0, 0, it.LENGTH, it.WIDTH, it.HEIGHT),
                *(*velocity, np.nan, np.nan, np.nan, turning[2]),
                *np.subtract(rear_axle(it), centre),
            )
        bodies["roll"], bodies["pitch"], bodies["yaw"] = angles_of(rotations).T
        return ground_truth(time_ns, HOST_ID, bodies, b"", self._road)


def _lanes(graph: dict[str, dict[str, list[Any]]]) -> tuple[dict[Any, int], bytes]:
    """The ids by MetaDrive's index, and a GroundTruth. It counts a road's lanes from the left."""
    roads = [(a, b, lanes) for a, ends in graph.items() for b, lanes in ends.items() if lanes]
    every = {(a, b, n): lane for a, b, lanes in roads for n, lane in enumerate(lanes)}
    ids = {index: lane_id(number) for number, index in enumerate(every)}
    after, before = defaultdict(list), defaultdict(list)
    for index, lane in every.items():
        for end, lanes in graph.get(index[1], {}).items():
            for n in (n for n, other in enumerate(lanes) if lane.is_previous_lane_of(other)):
                after[index].append(ids[index[1], end, n])
                before[index[1], end, n].append(ids[index])
    written = []
    for a, b, lanes in roads:
        plans, solid = [], []
        for n, lane in reversed(list(enumerate(lanes))):
            spacing = (
                max(lane.length, 1) if type(lane).__name__ == "StraightLane" else POINT_SPACING
            )
            index, line = (a, b, n), np.pad(lane.get_polyline(spacing), ((0, 0), (0, 1)))
            name = f"{a} {b} {n}"
            plans.append(
                LanePlan(ids[index], name, line, lane.width, True, after[index], before[index])
            )
            solid.append("BROKEN" not in lane.line_types[0])
        # Pieces of decoration share one road, and do not lie side by side.
        if a == "decoration":
            written += [carriageway(NAME, [plan], None) for plan in plans]
        else:
            painted = any("UNKNOWN" not in kind for lane in lanes for kind in lane.line_types)
            edge = "BROKEN" not in lanes[-1].line_types[1]
            written.append(carriageway(NAME, plans, [edge, *solid] if painted else None))
    return ids, b"".join(written)
