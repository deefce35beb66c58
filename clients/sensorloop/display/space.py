"""What the 3D panel shows: points, objects, and where the sensors are."""

from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from foxglove import messages
from foxglove.messages import FrameTransform, PackedElementField, PointCloud, Quaternion, Vector3
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.display.topic import Display, Shown, foxglove_topic, stamp
from sensorloop.encodings import PICTURES
from sensorloop.errors import DecodeError
from sensorloop.geometry import OPTICAL, Floats, angles_of, rotation_of
from sensorloop.lidar.sweeps import Sweeper
from sensorloop.messages.native import holds_pictures
from sensorloop.sample import Sample

VEHICLE = "vehicle"
"""The name of the vehicle's frame. A sensor's frame has its channel's name."""

_TYPES = {
    name: getattr(messages.PackedElementFieldNumericType, name.capitalize())
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
}


class Cloud(Display):
    def __init__(self, topic: str) -> None:
        self.topics = [foxglove_topic(topic, PointCloud)]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        return [self._shown(sample, time_ns, sample.channel)]

    def _shown(self, sample: Sample, time_ns: int, frame: str) -> Shown:
        points = sample.array()
        dtype, fields = _layout(points.dtype)
        message = PointCloud(
            timestamp=stamp(time_ns),
            frame_id=frame,
            pose=messages.Pose(position=Vector3(), orientation=Quaternion(w=1)),
            point_stride=dtype.itemsize,
            fields=fields,
            data=bytes(sample.payload) if dtype is points.dtype else _copied(points, dtype),
        )
        return Shown(self.topics[0], time_ns, message.encode())


class Sweeps(Cloud):
    """A cloud for each turn of a lidar, sent when the turn is over."""

    def __init__(self, channel: Channel, topic: str) -> None:
        super().__init__(topic)
        self._channel, self._frame, self._last_ns = channel, channel.name, 0

    def is_bulky(self, sample: Sample) -> bool:
        return True

    @cached_property
    def _sweeper(self) -> Sweeper:
        return Sweeper(self._channel)

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        self._last_ns = time_ns
        if self._sweeper.gathered:
            with suppress(AttributeError):
                self._frame = sample.message().header.frame_id or self._frame
        return [self._shown(sweep, time_ns, self._frame) for sweep in self._sweeper.add(sample)]

    def finish(self) -> list[Shown]:
        with suppress(DecodeError):
            sweeps = self._sweeper.finish() if "_sweeper" in vars(self) else []
            return [self._shown(sweep, self._last_ns, self._frame) for sweep in sweeps]
        return []


class Mounting(Display):
    """Sent again every so often, for viewers that come late or seek."""

    EVERY_NS = 200_000_000

    def __init__(self, channel: Channel) -> None:
        assert channel.calibration
        self.topics = [foxglove_topic(f"{channel.name}/mounting", FrameTransform)]
        position, degrees = (part or (0, 0, 0) for part in channel.calibration[:2])
        rotation = rotation_of(np.radians(degrees))
        camera = channel.encoding in PICTURES or holds_pictures(channel)
        angles = angles_of(rotation @ OPTICAL if camera else rotation)
        self._place = vector(position), quaternions(angles[None])[0]
        self._sent_ns: int | None = None

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        if self._sent_ns is not None and 0 <= time_ns - self._sent_ns < self.EVERY_NS:
            return []
        self._sent_ns = time_ns
        return [
            Shown(
                self.topics[0], time_ns, transform(time_ns, VEHICLE, sample.channel, *self._place)
            )
        ]

    def finish(self) -> list[Shown]:
        self._sent_ns = None
        return []


def transform(time_ns: int, parent: str, child: str, place: Vector3, turn: Quaternion) -> bytes:
    frames: dict[str, Any] = {"parent_frame_id": parent, "child_frame_id": child}
    return FrameTransform(
        timestamp=stamp(time_ns), translation=place, rotation=turn, **frames
    ).encode()


def vector(numbers: Any) -> Vector3:
    x, y, z = numbers
    return Vector3(x=x, y=y, z=z)


def quaternions(angles: Floats) -> list[Quaternion]:
    """From (N, 3) roll, pitch and yaw."""
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles.T / 2), np.sin(angles.T / 2)
    parts = (
        sr * cp * cy - cr * sp * sy,
        cr * sp * cy + sr * cp * sy,
        cr * cp * sy - sr * sp * cy,
        cr * cp * cy + sr * sp * sy,
    )
    return [Quaternion(x=x, y=y, z=z, w=w) for x, y, z, w in np.transpose(parts).tolist()]


def _layout(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], list[PackedElementField]]:
    """The points' own type, or else one in which a viewer can read x, y and z."""
    readable = all(dtype[axis].name in _TYPES and dtype[axis].str[0] != ">" for axis in "xyz")
    shown = dtype if readable else _as_floats(dtype)
    fields = [
        PackedElementField(name=name, offset=offset, type=_TYPES[member.name])
        for name, (member, offset, *_) in (shown.fields or {}).items()
        if member.name in _TYPES
    ]
    return shown, fields


@lru_cache(maxsize=16)
def _as_floats(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([(name, "<f4") for name in dtype.names or () if not dtype[name].shape])


def _copied(points: NDArray[Any], dtype: np.dtype[Any]) -> bytes:
    return points[list(dtype.names or ())].astype(dtype).tobytes()
