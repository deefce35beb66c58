"""What one sensor can see of one frame."""

import math
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_common_pb2 import MountingPosition

from sensorloop.columns import Table, empty
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import MessageType
from sensorloop.formats.osi_world import World, WorldStream
from sensorloop.geometry import Floats
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi import frames, visibility
from sensorloop_osi.rig import Sensor
from sensorloop_osi.scenery import Scenery, Things, things_of
from sensorloop_osi.weather import conditions_of

MOVING = "moving_object"


class Scene(NamedTuple):
    """One frame, made ready for any number of sensors."""

    world: World
    moving: Things
    scenery: Scenery


class SceneStream:
    """Reads the frames of one simulation, in their order."""

    def __init__(self, rig: pb.Rig) -> None:
        self.worlds = WorldStream(rig.host_id if rig.HasField("host_id") else None)
        self._weather = conditions_of(rig.weather)
        self._scenery: Scenery | None = None

    def read(self, data: bytes, kind: MessageType) -> Scene:
        world = self.worlds.read(data, kind)
        if self._scenery is None or self._scenery.static is not world.static:
            self._scenery = Scenery(world.static, self._weather, self._scenery)
        return Scene(world, things_of(MOVING, world.moving, world.data), self._scenery)


class Viewpoint(NamedTuple):
    """Where a sensor is on the host, and what it covers; in m and radians."""

    mount: tuple[float, ...]
    """x, y, z, roll, pitch and yaw."""
    range: float
    horizontal: float
    vertical: float

    @classmethod
    def of(cls, sensor: Sensor) -> "Viewpoint":
        mount = *sensor.position, *map(math.radians, sensor.orientation_deg)
        return cls(mount, sensor.range, *map(math.radians, sensor.fov_deg))

    def mounted_at(self, mounting: MountingPosition) -> "Viewpoint":
        place, turn = mounting.position, mounting.orientation
        mount = place.x, place.y, place.z, turn.roll, turn.pitch, turn.yaw
        if not sum(map(abs, mount)) < frames.MAX_COORDINATE:
            raise InvalidError("the mounting_position holds what is no number")
        return self._replace(mount=mount)

    def mounting_position(self) -> MountingPosition:
        return MountingPosition(
            position=dict(zip("xyz", self.mount[:3], strict=True)),
            orientation=dict(zip(("roll", "pitch", "yaw"), self.mount[3:], strict=True)),
        )


class Sighting:
    """The visible share of each thing."""

    __slots__ = ("poses", "scene", "sights", "viewpoint")

    def __init__(self, scene: Scene, viewpoint: Viewpoint, occlusion: bool = True) -> None:
        self.scene, self.viewpoint = scene, viewpoint
        world, moving, scenery = scene
        mount, reach, horizontal, vertical = viewpoint
        self.poses = np.empty(1, frames.POSE)
        boxes = np.empty(len(moving.boxes) + len(scenery.solids), frames.BOX)
        count = frames.place(
            moving.rows, world.host, moving.boxes, scenery.solids, mount, reach, self.poses, boxes
        )
        if count < 0:
            raise InvalidError("the host's bbcenter_to_rear, velocity or turn rate is no number")
        if not occlusion:
            boxes["opaque"] = False
        self.sights = np.zeros(len(moving.rows) + scenery.count, visibility.SIGHT)
        visibility.look(boxes[:count], reach, horizontal, vertical, self.sights)

    def unhindered(self) -> "Sighting":
        """The same if nothing hid anything: each thing's share within the field of view."""
        return Sighting(self.scene, self.viewpoint, occlusion=False)

    def of(self, field: str) -> tuple[Things, Table]:
        """The things in a field of GroundTruth, and a SIGHT for each."""
        _, moving, scenery = self.scene
        count = len(moving.rows)
        if field == MOVING:
            return moving, self.sights[:count]
        first, last = scenery.rows[field]
        return scenery.things[field], self.sights[count + first : count + last]

    def locate(self, things: Things, sights: Table, blank: Table) -> Table:
        """The things whose sights have a share, in the sensor's frame, in rows like `blank`."""
        world, found = self.scene.world, empty(len(sights), blank.dtype)
        rows, boxes, _ = things
        count = frames.locate(
            rows, boxes, sights, self.poses, world.moving, world.host, blank, found
        )
        return found[:count]

    def lines(self, field: str, reach: float) -> tuple[Any, Floats]:
        """`frames.clip_lines` for lanes or their boundaries."""
        points, viewpoint = self.scene.world.static[field].parts, self.viewpoint
        return frames.clip_lines(
            points, self.poses, reach, viewpoint.horizontal, viewpoint.vertical
        )
