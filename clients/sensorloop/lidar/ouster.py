"""Ouster's packets, through its own SDK."""

from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, Error
from sensorloop.layouts import TIMED_POINT
from sensorloop.lidar.packets import Lidar, Obstacle

try:
    core = import_module("ouster.sdk.core")
except ImportError:
    # It is in no extra, since it demands old versions of libraries that decoding does not use.
    raise Error("decoding Ouster packets needs its SDK: pip install --no-deps ouster-sdk") from None

_RETURNS = ("RANGE", "REFLECTIVITY"), ("RANGE2", "REFLECTIVITY2")
_VALID = 1


class Ouster(Lidar):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        if not (metadata := channel.metadata.get("ouster")):
            raise self._error("Ouster's packets cannot be decoded without the sensor's JSON")
        try:
            self._format, self._origins, self._steps = _sensor(metadata)
        except (RuntimeError, ValueError) as error:
            raise self._error(f"its Ouster metadata is wrong: {error!s:.200}") from None
        self._returns = [names for names in _RETURNS if names[0] in set(self._format.fields)]

    def points(self, packets: Sequence[memoryview], time_ns: int) -> NDArray[Any]:
        buffers = list(map(self._buffer, packets))
        columns, valid, times_ns = self._columns(buffers)
        # The axes are the column, the beam and the return.
        ranges, intensities = (
            np.stack([self._field(names[which], buffers) for names in self._returns], -1)
            for which in (0, 1)
        )
        found = np.flatnonzero((ranges != 0) & valid[:, None, None])
        column, ring, echo = np.unravel_index(found, ranges.shape)
        beams = columns[column] * ranges.shape[1] + ring
        millimetres = ranges.take(found).astype(np.float32)
        points = np.zeros(len(found), TIMED_POINT)
        for axis, origins, steps in zip("xyz", self._origins, self._steps, strict=True):
            points[axis] = origins.take(beams) + steps.take(beams) * millimetres
        points["intensity"] = np.minimum(intensities.take(found), 255) / np.float32(255)
        points["ring"], points["return_type"], points["time_ns"] = ring, echo + 1, times_ns[column]
        points["time"] = ((times_ns - times_ns[valid.argmax()]) / 1e9)[column]
        return points

    def starts_sweep(self, last: memoryview, packet: memoryview) -> bool:
        old, new = (self._format.frame_id(self._buffer(each)) for each in (last, packet))
        return bool(old != new)

    def obstructed(self, packet: memoryview, obstacle: Obstacle) -> memoryview | None:
        layout, buffer = self._format, self._buffer(packet)
        columns, valid, _ = self._columns([buffer])
        rings = layout.pixels_per_column
        beams = (columns[:, None] * rings + np.arange(rings)).reshape(-1)
        metres = obstacle(self._origins[:, beams].T, 1000 * self._steps[:, beams].T)
        ranges = np.rint(1000 * metres).reshape(-1, rings)
        altered, changed = core.LidarPacket(layout), False
        altered.buf[:] = buffer
        for name, _ in self._returns:
            measured = self._field(name, [buffer]).astype(np.int64)
            # A beam that met nothing has a first return now, and still no second.
            reach = layout.field_value_mask(name) if name == "RANGE" else 0
            stopped = (ranges >= 1) & (ranges < np.where(measured, measured, reach))
            if (stopped := stopped & valid[:, None]).any():
                shown = np.where(stopped, ranges if name == "RANGE" else 0, measured)
                layout.set_field(altered, name, np.ascontiguousarray(shown.T, np.uint32))
                changed = True
        if not changed:
            return None
        if layout.crc(buffer) == layout.calculate_crc(buffer):
            altered.buf[-8:].view("<u8")[0] = layout.calculate_crc(altered.buf)
        return memoryview(altered.buf.tobytes())

    def _buffer(self, packet: memoryview) -> NDArray[np.uint8]:
        if len(packet) != (size := self._format.lidar_packet_size):
            raise self._error(f"by its metadata a packet has {size} bytes, not {len(packet)}")
        # The SDK takes nothing that is read-only.
        return np.frombuffer(packet, np.uint8).copy()

    def _field(self, name: str, buffers: list[NDArray[np.uint8]]) -> NDArray[Any]:
        return np.concatenate([self._format.packet_field(name, buffer).T for buffer in buffers])

    def _columns(self, buffers: list[NDArray[np.uint8]]) -> tuple[Any, Any, Any]:
        """Each column's place in the frame, whether it is valid, and its time."""
        columns, status, times_ns = (
            np.concatenate([self._format.packet_header(header, b) for b in buffers]).astype(
                np.int64
            )
            for header in (
                core.ColHeader.MEASUREMENT_ID,
                core.ColHeader.STATUS,
                core.ColHeader.TIMESTAMP,
            )
        )
        width = self._steps.shape[1] // self._format.pixels_per_column
        valid = (status & _VALID != 0) & (columns < width)
        return columns * valid, valid, times_ns

    def _error(self, cause: str) -> DecodeError:
        return DecodeError(f"{self.channel.name}: {cause}")


@lru_cache(maxsize=8)
def _sensor(metadata: str) -> tuple[Any, NDArray[np.float32], NDArray[np.float32]]:
    """Its packets' format, and for x, y and z each beam's origin and m a mm, column by column."""
    info = core.SensorInfo(metadata)
    table = core.XYZLutFloat(info, False)
    origins, steps = (
        np.ascontiguousarray(np.reshape(part, (info.h, info.w, 3)).T).reshape(3, -1)
        for part in (table.offset, table.direction)
    )
    return core.PacketFormat(info), origins, steps
