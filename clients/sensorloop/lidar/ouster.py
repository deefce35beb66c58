"""Ouster's packets, through its own SDK."""

from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, Error
from sensorloop.kernel import kernel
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
        ranges, intensities = (
            np.array(
                [
                    [self._format.packet_field(names[n], b) for names in self._returns]
                    for b in buffers
                ],
                np.uint32,
            )
            for n in (0, 1)
        )
        points = np.zeros(np.count_nonzero(ranges), TIMED_POINT)
        beams = self._origins, self._steps
        return points[: _place(ranges, intensities, columns, valid, times_ns, *beams, points)]

    def starts_sweep(self, last: memoryview, packet: memoryview) -> bool:
        old, new = (self._format.frame_id(self._buffer(each)) for each in (last, packet))
        return bool(old != new)

    def obstructed(self, packet: memoryview, obstacle: Obstacle) -> memoryview | None:
        layout, buffer = self._format, self._buffer(packet)
        columns, valid, _ = self._columns([buffer])
        origins, steps = (part[columns].reshape(-1, 3) for part in (self._origins, self._steps))
        ranges = np.rint(1000 * obstacle(origins, 1000 * steps)).reshape(len(columns), -1)
        altered, changed = core.LidarPacket(layout), False
        altered.buf[:] = buffer
        for name, _ in self._returns:
            measured = layout.packet_field(name, buffer).T.astype(np.int64)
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
        valid = (status & _VALID != 0) & (columns < len(self._steps))
        return columns * valid, valid, times_ns

    def _error(self, cause: str) -> DecodeError:
        return DecodeError(f"{self.channel.name}: {cause}")


@kernel
def _place(
    ranges: NDArray[Any],
    intensities: NDArray[Any],
    columns: NDArray[Any],
    valid: NDArray[Any],
    times_ns: NDArray[Any],
    origins: NDArray[Any],
    steps: NDArray[Any],
    points: NDArray[Any],
) -> int:
    """Fills `points` and counts them. The fields' axes are packet, return, ring and column."""
    _, returns, rings, width = ranges.shape
    count, taken = 0, np.nonzero(valid)[0]
    for n in taken:
        packet, column = n // width, n % width
        seconds = (times_ns[n] - times_ns[taken[0]]) / 1e9
        for ring in range(rings):
            origin, step = origins[columns[n], ring], steps[columns[n], ring]
            for echo in range(returns):
                millimetres = np.float32(ranges[packet, echo, ring, column])
                if millimetres > 0:
                    point = points[count]
                    point["x"] = origin[0] + step[0] * millimetres
                    point["y"] = origin[1] + step[1] * millimetres
                    point["z"] = origin[2] + step[2] * millimetres
                    point["intensity"] = min(intensities[packet, echo, ring, column], 255) / 255
                    point["ring"], point["return_type"] = ring, echo + 1
                    point["time"], point["time_ns"] = seconds, times_ns[n]
                    count += 1
    return count


@lru_cache(maxsize=8)
def _sensor(metadata: str) -> tuple[Any, NDArray[np.float32], NDArray[np.float32]]:
    """Its packets' format, and by column and ring each beam's origin and its m for one mm."""
    info = core.SensorInfo(metadata)
    table = core.XYZLutFloat(info, False)
    origins, steps = (
        np.ascontiguousarray(np.reshape(part, (info.h, info.w, 3)).swapaxes(0, 1))
        for part in (table.offset, table.direction)
    )
    return core.PacketFormat(info), origins, steps
