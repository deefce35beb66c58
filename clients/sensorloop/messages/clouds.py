"""The points, and the lidar packets, in ROS's and Foxglove's messages."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from sensorloop.layouts import POINT
from sensorloop.lidar.packets import Lidar, lidar_of
from sensorloop.lidar.streams import LEAST_OUSTER_BYTES
from sensorloop.media.decode import Native
from sensorloop.messages.native import Wrapping

# By their numbers in sensor_msgs/PointField and foxglove.PackedElementField, from 1.
ROS_TYPES = ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?")
FOXGLOVE_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8")


class PointCloud2(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        dtype = _point_type(tuple(message.fields), message.point_step, ROS_TYPES)
        data, row_bytes = message.data, message.width * dtype.itemsize
        if len(data) != message.height * row_bytes:
            if len(data) != message.height * message.row_step or message.row_step < row_bytes:
                raise ValueError(
                    f"{len(data)} bytes are not {message.width}x{message.height} points"
                )
            data = data.reshape(message.height, -1)[:, :row_bytes].tobytes()
        order = "big" if message.is_bigendian else "little"
        return self._native(data, "struct", dtype=dtype, byte_order=order)

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        count = len(content) // message.point_step
        # With points added, it is no longer a grid.
        height = message.height if count == message.height * message.width else 1
        width = count // height if height else message.width
        shape = {"height": height, "width": width, "row_step": width * message.point_step}
        return shape | {"data": np.frombuffer(content, np.uint8)}


class FoxgloveCloud(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        fields = tuple((field.name, field.offset, field.type, 1) for field in message.fields)
        dtype = _point_type(fields, message.point_stride, FOXGLOVE_TYPES)
        return self._native(message.data, "struct", dtype=dtype)

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        return {"data": np.frombuffer(content, np.uint8)}


class LaserScan(Wrapping):
    """The beams that met something."""

    def _unwrap(self, message: Any, time_ns: int) -> Native:
        ranges = message.ranges
        inside = (ranges >= message.range_min) & (ranges <= message.range_max)
        (beams,) = np.nonzero(inside & np.isfinite(ranges))
        points = np.zeros(len(beams), POINT)
        with np.errstate(all="ignore"):
            angles = message.angle_min + beams * message.angle_increment
            points["x"], points["y"] = ranges[beams] * [np.cos(angles), np.sin(angles)]
        if len(message.intensities) == len(ranges):
            points["intensity"] = message.intensities[beams]
        return self._native(points.view(np.uint8), "struct", dtype=POINT)


class Packets(Wrapping):
    make: str

    @cached_property
    def lidar(self) -> Lidar:
        return lidar_of(self.channel, self.make)

    @abstractmethod
    def packets(self, message: Any) -> list[memoryview]: ...

    @abstractmethod
    def with_packets(self, message: Any, packets: Sequence[memoryview]) -> dict[str, Any]:
        """The fields with which `message` would hold these instead."""

    def _unwrap(self, message: Any, time_ns: int) -> Native:
        return self.lidar.native(self.packets(message), time_ns)


class VelodyneScan(Packets):
    make = "velodyne"

    def packets(self, message: Any) -> list[memoryview]:
        return [packet.data.data for packet in message.packets]

    def with_packets(self, message: Any, packets: Sequence[memoryview]) -> dict[str, Any]:
        pairs = zip(message.packets, packets, strict=True)
        return {"packets": [old._replace(data=np.asarray(new)) for old, new in pairs]}


class OusterPacket(Packets):
    make = "ouster"

    def packets(self, message: Any) -> list[memoryview]:
        if len(message.buf) < LEAST_OUSTER_BYTES:
            raise ValueError(
                f"a packet of {len(message.buf)} bytes is the IMU's, and has no points"
            )
        # Early drivers append a byte.
        return [message.buf[: len(message.buf) & ~1].data]

    def with_packets(self, message: Any, packets: Sequence[memoryview]) -> dict[str, Any]:
        return {"buf": np.concatenate([np.asarray(packets[0]), message.buf[len(packets[0]) :]])}


@lru_cache(maxsize=64)
def _point_type(fields: tuple[Any, ...], size: int, types: tuple[str, ...]) -> np.dtype[Any]:
    # PCL calls padding "_".
    named = [field for field in fields if field[0] not in ("", "_")]
    if unknown := [kind for _, _, kind, _ in named if not 0 < kind <= len(types)]:
        raise ValueError(f"a point's field has the unknown type {unknown[0]}")
    if not named:
        return POINT
    return np.dtype(
        {
            "names": [name for name, *_ in named],
            "offsets": [offset for _, offset, *_ in named],
            "formats": [(types[kind - 1], (count,) * (count > 1)) for _, _, kind, count in named],
            "itemsize": size,
        }
    )
