"""OSI's objects as boxes, which viewers show without an extension."""

from typing import Any

import numpy as np
from foxglove import messages
from foxglove.messages import Color, FrameTransform, SceneEntity, SceneUpdate

from sensorloop.channel import Channel
from sensorloop.columns import Table
from sensorloop.display.space import VEHICLE, quaternions, transform, vector
from sensorloop.display.topic import Display, Shown, foxglove_topic, stamp
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.formats.osi_messages import TYPES
from sensorloop.formats.osi_world import Section, World, WorldStream, columns, detected
from sensorloop.geometry import angles_of
from sensorloop.protobuf import parse
from sensorloop.sample import Sample

WORLD, NO_HOST = "world", -1
MOVING, HOST = Color(r=0.2, g=0.5, b=1, a=0.7), Color(r=1, g=1, b=1, a=0.7)
STATIC, DETECTED = Color(r=0.6, g=0.6, b=0.6, a=0.6), Color(r=1, g=0.6, b=0, a=0.6)
# What stands still is sent again so often, for viewers that come late or seek.
STATIC_EVERY_NS = 5 * 10**9


class _Onlooker(WorldStream):
    """A world without a host can be shown too."""

    def _row_of(self, host_id: int | None, ids: Table) -> int:
        return int(rows[0]) if len(rows := np.flatnonzero(ids == host_id)) else NO_HOST


class Truth(Display):
    """Objects and lane boundaries in the frame `world`, and the vehicle's place there."""

    def __init__(self, channel: Channel, kind: str) -> None:
        self.topics = [
            foxglove_topic(f"{channel.name}/scene", SceneUpdate),
            foxglove_topic(f"{channel.name}/vehicle", FrameTransform),
        ]
        self._type, self._stream = TYPES[kind], _Onlooker()
        self._static: tuple[object, int] = None, 0

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        world = self._read(sample)
        colors = [HOST if row == world.host else MOVING for row in range(len(world.moving))]
        entities = [_entity("moving", WORLD, time_ns, cubes=_cubes(world.moving, colors))]
        static, sent_ns = self._static
        if static is not world.static or not 0 <= time_ns - sent_ns < STATIC_EVERY_NS:
            self._static, things = (world.static, time_ns), world.static["stationary_object"].items
            cubes, lines = (
                _cubes(things, [STATIC] * len(things)),
                _lines(world.static["lane_boundary"]),
            )
            entities.append(_entity("static", WORLD, time_ns, cubes=cubes, lines=lines))
        shown = [Shown(self.topics[0], time_ns, SceneUpdate(entities=entities).encode())]
        if world.host != NO_HOST:
            position, rotation = world.vehicle_frame()
            place = vector(position), quaternions(angles_of(rotation)[None])[0]
            shown.append(Shown(self.topics[1], time_ns, transform(time_ns, WORLD, VEHICLE, *place)))
        return shown

    def finish(self) -> list[Shown]:
        self._static = None, 0
        return []

    def pass_over(self, sample: Sample) -> None:
        # A simulator may send the road and the host's id only once.
        self._read(sample)
        self.finish()

    def _read(self, sample: Sample) -> World:
        try:
            return self._stream.read(bytes(sample.payload), self._type)
        except InvalidError as error:
            raise DecodeError(f"{sample.channel}: {error}") from None


class Detections(Display):
    """A SensorData's objects in its sensor's frame, and that frame's place on the vehicle."""

    def __init__(self, channel: Channel) -> None:
        self.topics = [
            foxglove_topic(f"{channel.name}/scene", SceneUpdate),
            foxglove_topic(f"{channel.name}/mounting", FrameTransform),
        ]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        data, frame = bytes(sample.payload), sample.channel
        try:
            mount = parse(TYPES["sd"], data).mounting_position
            found = np.concatenate(
                [detected(data, f"{kind}_object") for kind in ("moving", "stationary")]
            )
        except InvalidError as error:
            raise DecodeError(f"{sample.channel}: {error}") from None
        entity = _entity("detected", frame, time_ns, cubes=_cubes(found, [DETECTED] * len(found)))
        at, turn = mount.position, mount.orientation
        place = (
            vector((at.x, at.y, at.z)),
            quaternions(np.array([[turn.roll, turn.pitch, turn.yaw]]))[0],
        )
        return [
            Shown(self.topics[0], time_ns, SceneUpdate(entities=[entity]).encode()),
            Shown(self.topics[1], time_ns, transform(time_ns, VEHICLE, frame, *place)),
        ]


def _entity(name: str, frame: str, time_ns: int, **shapes: Any) -> SceneEntity:
    """It takes the place of the last one of that name."""
    return SceneEntity(
        timestamp=stamp(time_ns), frame_id=frame, id=name, frame_locked=True, **shapes
    )


def _cubes(things: Any, colors: list[Color]) -> list[messages.CubePrimitive]:
    if not len(things):
        return []
    places, sizes = (columns(things, names).tolist() for names in ("x y z", "length width height"))
    turns = quaternions(columns(things, "roll pitch yaw"))
    return [
        messages.CubePrimitive(
            pose=messages.Pose(position=vector(place), orientation=turn),
            size=vector(size),
            color=color,
        )
        for place, turn, size, color in zip(places, turns, sizes, colors, strict=True)
    ]


def _lines(boundaries: Section) -> list[messages.LinePrimitive]:
    parts = boundaries.parts
    lines = (
        np.split(columns(parts, "x y z"), np.flatnonzero(np.diff(parts["parent"])) + 1)
        if len(parts)
        else []
    )
    return [
        messages.LinePrimitive(
            thickness=2,
            scale_invariant=True,
            color=HOST,
            points=[messages.Point3(x=x, y=y, z=z) for x, y, z in line.tolist()],
        )
        for line in lines
    ]
