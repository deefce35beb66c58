"""What a stream of OSI ground truth says about the world, with its static content remembered."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import Message
from osi3.osi_common_pb2 import Orientation3d, Timestamp, Vector3d
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_lane_pb2 import Lane, LaneBoundary
from osi3.osi_object_pb2 import MovingObject, StationaryObject
from osi3.osi_version_pb2 import InterfaceVersion

from sensorloop.channel import Schema
from sensorloop.errors import InvalidError
from sensorloop.geometry import Boxes, Floats, Pose, rotation_of

OSI_VERSION = InterfaceVersion(version_major=3, version_minor=8, version_patch=0)
INVALID_ID = (1 << 64) - 1


class World:
    """The latest frame. The host's id, lanes and stationary objects may have come only once."""

    def __init__(self, host_id: int | None = None) -> None:
        self._chosen_host = self._host_id = host_id
        self.time_ns = 0
        self.host = MovingObject()
        self.moving: list[MovingObject] = []
        """Without the host."""
        self.stationary: Sequence[StationaryObject] = ()
        self.lanes: Sequence[Lane] = ()
        self.lane_boundaries: Sequence[LaneBoundary] = ()
        self.moving_boxes = self.stationary_boxes = boxes_of([])

    def update(self, truth: GroundTruth) -> None:
        named = truth.HasField("host_vehicle_id") and truth.host_vehicle_id.value != INVALID_ID
        if named and self._chosen_host is None:
            self._host_id = truth.host_vehicle_id.value
        if truth.stationary_object:
            self.stationary = truth.stationary_object
            self.stationary_boxes = boxes_of(self.stationary)
        self.lanes = truth.lane or self.lanes
        self.lane_boundaries = truth.lane_boundary or self.lane_boundaries
        vehicles = list(truth.moving_object)
        ids = [vehicle.id.value for vehicle in vehicles]
        if self._host_id not in ids:
            cause = "names no host" if self._host_id is None else f"lacks the host {self._host_id}"
            some = ", ".join(map(str, ids[:20])) or "none"
            raise InvalidError(f"the ground truth {cause}; set the host id to one of: {some}")
        self.time_ns = nanoseconds(truth.timestamp)
        self.host = vehicles.pop(ids.index(self._host_id))
        self.moving, self.moving_boxes = vehicles, boxes_of(vehicles)

    def vehicle_frame(self) -> Pose:
        """The host's frame, which starts at the centre of its rear axle."""
        base = self.host.base
        body = Pose(vector(base.position), rotation_of(angles(base.orientation)))
        return body.then(Pose(vector(self.host.vehicle_attributes.bbcenter_to_rear), np.eye(3)))


def boxes_of(objects: Iterable[Any]) -> Boxes:
    """The boxes of OSI objects, in the frame that those are given in."""
    rows = [
        (p.x, p.y, p.z, o.roll, o.pitch, o.yaw, d.length, d.width, d.height)
        for base in (item.base for item in objects)
        for p, o, d in [(base.position, base.orientation, base.dimension)]
    ]
    table = np.array(rows, np.float64).reshape(-1, 9)
    return Boxes(table[:, :3], rotation_of(table[:, 3:6]), table[:, 6:])


def vector(message: Vector3d) -> Floats:
    return np.array((message.x, message.y, message.z))


def angles(message: Orientation3d) -> Floats:
    return np.array((message.roll, message.pitch, message.yaw))


def nanoseconds(timestamp: Timestamp) -> int:
    return timestamp.seconds * 10**9 + timestamp.nanos


@cache
def schema_of(message: type[Message]) -> Schema:
    """A protobuf type with all its definitions, so that a recording can be read without them."""
    files: dict[str, FileDescriptor] = {}

    def collect(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            if dependency.name not in files:
                collect(dependency)
        files[file.name] = file

    collect(message.DESCRIPTOR.file)  # type: ignore[arg-type]
    definitions = FileDescriptorSet()
    for file in files.values():
        definitions.file.add().ParseFromString(file.serialized_pb)
    return Schema(message.DESCRIPTOR.full_name, "protobuf", definitions.SerializeToString())
