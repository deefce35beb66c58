"""The channels that can be drawn, each as a series of things in space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from sensorloop.channel import Channel
from sensorloop.display.overlay.placement import (
    ORIGIN,
    VEHICLE,
    Place,
    Placement,
    frame_of,
    mounting_of,
)
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.geometry import Boxes, Floats, Pose, rotation_of
from sensorloop.layouts import point_dtype
from sensorloop.lidar.sweeps import Sweeper, holds_packets
from sensorloop.messages.clouds import FoxgloveCloud, LaserScan, PointCloud2
from sensorloop.messages.native import wrapping_of
from sensorloop.rec.recording import Recording
from sensorloop.sample import Flag, Sample

MAX_APART_NS = 120_000_000
"""What was measured further from a frame than this, and than half its period, is not drawn."""
SEEK_NS = 2 * 10**9
"""Further ahead than this, it pays to start reading anew."""

TRUTHS = ("osi3.GroundTruth", "osi3.SensorView")


class Things(NamedTuple):
    place: Place
    """Of the frame that they are given in."""
    shapes: Boxes | Floats
    """Boxes, or (N, 3) points."""


class Measurement(NamedTuple):
    time_ns: int
    things: Callable[[], Things]
    """Most are never looked at, and so never decoded."""


class Layer(ABC):
    """Reads on by itself as it is asked for later times. All times are on its channel's clock."""

    def __init__(self, recording: Recording, channel: Channel) -> None:
        self.recording, self.channel = recording, channel
        self._apart_ns = max(MAX_APART_NS, round(0.5e9 / max(channel.rate_hz or 10, 1e-3)))
        self._coming: Iterator[Measurement] = iter(())
        self._last: Measurement | None = None
        self._next: Measurement | None = None
        self._asked_ns: int | None = None

    def at(self, time_ns: int) -> Things | None:
        """What was measured nearest to that time; of two as near, the earlier."""
        if self._asked_ns is None or self._seeks(time_ns - self._asked_ns):
            # A turn of a lidar is whole only if it is read from its start.
            self._coming = self._measurements(time_ns - 4 * self._apart_ns)
            self._last, self._next = None, next(self._coming, None)
        self._asked_ns = time_ns
        while self._next and self._next.time_ns <= time_ns:
            self._last, self._next = self._next, next(self._coming, None)
        if self.channel.latched:
            return self._last.things() if self._last else None
        near = [m for m in (self._last, self._next) if m]
        near = [m for m in near if abs(m.time_ns - time_ns) <= self._apart_ns]
        return min(near, key=lambda m: abs(m.time_ns - time_ns)).things() if near else None

    def _seeks(self, step_ns: int) -> bool:
        return not 0 <= step_ns <= SEEK_NS

    def _samples(self, start_ns: int | None) -> Iterator[Sample]:
        samples = self.recording.samples(self.channel.name, start_ns=start_ns)
        return (sample for sample in samples if not sample.flags & Flag.INVALID)

    @abstractmethod
    def _measurements(self, start_ns: int) -> Iterator[Measurement]:
        """From about that time on."""


class Samples(Layer):
    """Each sample stands alone."""

    def _measurements(self, start_ns: int) -> Iterator[Measurement]:
        for sample in self._samples(start_ns):
            yield Measurement(sample.time_ns, cache(partial(self._things, sample)))

    @abstractmethod
    def _things(self, sample: Sample) -> Things: ...


class Points(Samples):
    def __init__(self, recording: Recording, channel: Channel, placement: Placement) -> None:
        super().__init__(recording, channel)
        self._placement = placement

    def _things(self, sample: Sample, cloud: Sample | None = None) -> Things:
        """`cloud` has the points, if they come from more samples than this one."""
        place = self._placement.sensor(sample.info, frame_of(sample))
        cloud = cloud or sample.native()
        point_dtype(cloud.info)
        points = cloud.array()
        return Things(place, np.stack([points[axis] for axis in "xyz"], dtype=np.float64).T)


class Turns(Points):
    """A lidar's packets, as whole turns. The time of a turn is its middle."""

    def _measurements(self, start_ns: int) -> Iterator[Measurement]:
        def measured(turn: Sample) -> Measurement:
            half_ns = round(float(turn.array()["time"].max(initial=0)) * 0.5e9)
            return Measurement(turn.time_ns + half_ns, cache(partial(self._things, sample, turn)))

        sweeper = Sweeper(self.channel)
        for sample in self._samples(start_ns):
            with suppress(DecodeError):
                yield from map(measured, sweeper.add(sample))
        with suppress(DecodeError):
            yield from map(measured, sweeper.finish())


class Detections(Samples):
    def _things(self, sample: Sample) -> Things:
        # OSI's readers are compiled, and take a while to load.
        from sensorloop.formats.osi_messages import TYPES
        from sensorloop.formats.osi_world import boxes_of, detected
        from sensorloop.protobuf import parse

        data, place = bytes(sample.payload), mounting_of(sample.info) or Place(VEHICLE, ORIGIN)
        if (message := parse(TYPES["sd"], data)).HasField("mounting_position"):
            at, turn = message.mounting_position.position, message.mounting_position.orientation
            rotation = rotation_of([turn.roll, turn.pitch, turn.yaw])
            place = Place(VEHICLE, Pose(np.array([at.x, at.y, at.z]), rotation))
        found = [detected(data, f"{kind}_object") for kind in ("moving", "stationary")]
        return Things(place, boxes_of(np.concatenate(found)))


class Truth(Layer):
    """Read from its start, since a simulator may name the host and what stands still only once."""

    def _seeks(self, step_ns: int) -> bool:
        return step_ns < 0

    def _measurements(self, start_ns: int) -> Iterator[Measurement]:
        from sensorloop.formats.osi_messages import type_named
        from sensorloop.formats.osi_world import World, WorldStream, boxes_of

        def things(world: World | InvalidError) -> Things:
            if isinstance(world, InvalidError):
                raise world
            others = np.delete(world.moving, world.host), world.static["stationary_object"].items
            boxes = boxes_of(np.concatenate(others)).seen_from(world.vehicle_frame())
            return Things(Place(VEHICLE, ORIGIN), boxes)

        stream, kind = WorldStream(), type_named(schema_name(self.channel))
        for sample in self._samples(None):
            try:
                world: World | InvalidError = stream.read(bytes(sample.payload), kind)
            except InvalidError as error:
                world = error
            yield Measurement(sample.time_ns, cache(partial(things, world)))


def layer_of(recording: Recording, channel: Channel, placement: Placement) -> Layer | None:
    if schema_name(channel) == "osi3.SensorData":
        return Detections(recording, channel)
    if schema_name(channel) in TRUTHS:
        return Truth(recording, channel)
    if holds_packets(channel):
        return Turns(recording, channel, placement)
    return Points(recording, channel, placement) if _holds_points(channel) else None


def schema_name(channel: Channel) -> str:
    return channel.schema.name if channel.schema and channel.encoding == "protobuf" else ""


def _holds_points(channel: Channel) -> bool:
    with suppress(InvalidError):
        return bool(point_dtype(channel).names) and channel.kind not in ("imu", "gnss")
    return isinstance(wrapping_of(channel), PointCloud2 | FoxgloveCloud | LaserScan)
