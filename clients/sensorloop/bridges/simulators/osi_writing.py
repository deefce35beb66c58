"""A simulator's objects and lanes as serialized OSI. Pieces that are joined make one message."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_lane_pb2 import Lane, LaneBoundary
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

from sensorloop.columns import Table, spans, table_type
from sensorloop.columns.writer import Writer
from sensorloop.formats.osi_messages import OSI_VERSION, timestamp
from sensorloop.formats.osi_tables import box, vector
from sensorloop.geometry import Floats

BODY = table_type(
    "id type subtype trailer lane name",
    "x y z roll pitch yaw length width height vx vy vz ax ay az yaw_rate rear_x rear_y rear_z",
)
"""A moving object. `name` is a span of what `named` gives; ABSENT and NaN leave a field out."""
FIRST_LANE_ID = 10**12
MARKING_WIDTH = 0.15
# At a corner that is sharper than about 120 degrees, a line beside it is cut short.
_LEAST_COSINE = 0.5

_FIELDS = {
    "id": "id.value",
    "type": "type",
    "subtype": "vehicle_classification.type",
    "trailer": "vehicle_classification.has_trailer",
    "lane": "moving_object_classification.assigned_lane_id:0.value",
    "name": "source_reference",
    **box("base"),
    **vector("base.velocity", "v"),
    **vector("base.acceleration", "a"),
    "yaw_rate": "base.orientation_rate.yaw",
    **vector("vehicle_attributes.bbcenter_to_rear", "rear_"),
}
_PATHS = {path: column for column, path in _FIELDS.items()}
_TRUTH = Writer(GroundTruth, "moving_object", BODY, _PATHS)
_UPDATE = Writer(TrafficUpdate, "update", BODY, _PATHS)


def reference(simulator: str, name: str) -> bytes:
    """What the simulator calls an object."""
    named = MovingObject(source_reference=[{"type": simulator, "identifier": [name]}])
    return bytes(named.SerializeToString())


def named(bodies: Table, references: Sequence[bytes]) -> bytes:
    """Gives each body its reference, and returns what `ground_truth` needs to write them."""
    bodies["name"] = spans(np.cumsum([0, *map(len, references)]))
    return b"".join(references)


def ground_truth(
    time_ns: int, host_id: int | None, bodies: Table, names: bytes, road: bytes
) -> bytes:
    head = GroundTruth(version=OSI_VERSION, timestamp=timestamp(time_ns))
    if host_id is not None:
        head.host_vehicle_id.value = host_id
    return b"".join([head.SerializeToString(), _TRUTH.write(bodies, names).data, road])


def traffic_update(time_ns: int, bodies: Table, names: bytes) -> bytes:
    head = TrafficUpdate(version=OSI_VERSION, timestamp=timestamp(time_ns))
    return b"".join([head.SerializeToString(), _UPDATE.write(bodies, names).data])


class LanePlan(NamedTuple):
    id: int
    """From `lane_id`."""
    name: str
    centre: Floats
    """(N, 3), in the direction of travel."""
    width: float
    driving: bool
    successors: Sequence[int]
    antecessors: Sequence[int]


def lane_id(number: int) -> int:
    """The two ids after it are those of its boundaries."""
    return FIRST_LANE_ID + 3 * number


def carriageway(simulator: str, lanes: Sequence[LanePlan], solid: Sequence[bool] | None) -> bytes:
    """Lanes side by side, from the right, as a GroundTruth.

    `solid` tells of each line from the right whether it is unbroken. None: nothing is painted.
    """
    truth, kinds = GroundTruth(), Lane.Classification
    lines = [(lanes[0].id + 1, beside(lanes[0].centre, -lanes[0].width / 2))]
    lines += [(plan.id + 2, beside(plan.centre, plan.width / 2)) for plan in lanes]
    for place, (number, points) in enumerate(lines):
        boundary, marks = truth.lane_boundary.add(id={"value": number}), LaneBoundary.Classification
        painted = marks.TYPE_SOLID_LINE if solid and solid[place] else marks.TYPE_DASHED_LINE
        boundary.classification.type = painted if solid else marks.TYPE_NO_LINE
        for x, y, z in points.tolist():
            boundary.boundary_line.add(position={"x": x, "y": y, "z": z}, width=MARKING_WIDTH)
    for place, plan in enumerate(lanes):
        lane = truth.lane.add(id={"value": plan.id})
        lane.source_reference.add(type=simulator, identifier=[plan.name])
        about = lane.classification
        about.type = kinds.TYPE_DRIVING if plan.driving else kinds.TYPE_NONDRIVING
        about.centerline_is_driving_direction = True
        for x, y, z in plan.centre.tolist():
            about.centerline.add(x=x, y=y, z=z)
        about.right_lane_boundary_id.add(value=lines[place][0])
        about.left_lane_boundary_id.add(value=lines[place + 1][0])
        for other in lanes[max(place - 1, 0) : place]:
            about.right_adjacent_lane_id.add(value=other.id)
        for other in lanes[place + 1 : place + 2]:
            about.left_adjacent_lane_id.add(value=other.id)
        for pair in _pairs(plan):
            about.lane_pairing.add(**pair)
    return bytes(truth.SerializeToString())


def beside(line: Floats, left: float) -> Floats:
    """The line that runs `left` m to the left of an (N, 3) one."""
    steps = np.diff(line[:, :2], axis=0)
    steps /= np.maximum(np.hypot(*steps.T), 1e-9)[:, None]
    before, after = np.vstack([steps[:1], steps]), np.vstack([steps, steps[-1:]])
    # The mean of two unit directions has the cosine of half the bend as its length.
    mean = (before + after) / 2
    mitre = mean / np.maximum((mean**2).sum(axis=1), _LEAST_COSINE**2)[:, None]
    return np.asarray(line + left * np.column_stack([-mitre[:, 1], mitre[:, 0], 0 * mitre[:, 0]]))


def _pairs(plan: LanePlan) -> Iterable[dict[str, Any]]:
    befores = [{"antecessor_lane_id": {"value": n}} for n in plan.antecessors] or [{}]
    afters = [{"successor_lane_id": {"value": n}} for n in plan.successors] or [{}]
    return [before | after for before in befores for after in afters if before or after]
