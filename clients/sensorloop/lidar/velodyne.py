"""Velodyne's packets, through velodyne-decoder."""

import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.extras import extra
from sensorloop.layouts import TIMED_POINT
from sensorloop.lidar.packets import Lidar, Obstacle
from sensorloop.lidar.streams import is_velodyne

with extra("lidar", "decoding Velodyne packets"):
    import velodyne_decoder

library: Any = velodyne_decoder

HOUR_NS = 3600 * 10**9
# The library would leave out what is beyond 200 m, and an Alpha Prime reaches further.
MAX_RANGE = 1000
FULL_TURN, HALF_TURN = 36000, 18000
_BLOCKS = np.dtype(
    [("bank", "<u2"), ("azimuth", "<u2"), ("beams", [("range", "<u2"), ("intensity", "u1")], 32)]
)
_BLOCK_COUNT = 12
_STAMP = struct.Struct("<1200xI")
_NS, _BRIGHTEST, _LATEST_NS = np.float64(1e9), np.float32(255), (1 << 63) - HOUR_NS
_ALPHA_PRIME, _DUAL = 0xA1, 0x39
# Ranges that every model takes, in its own unit.
_NEAR, _FAR = 1000, 30000
OBSTACLE_INTENSITY = 50


class Velodyne(Lidar):
    """The model is in each packet. The metadata `model` names one where that does not tell."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._lock = threading.Lock()
        self._config = library.Config(max_range=MAX_RANGE, timestamp_first_packet=True)
        self._scans: dict[int, Any] = {}
        if name := channel.metadata.get("model"):
            if name not in (models := library.Model.__members__):
                raise self._error(f"there is no model {name!r:.60}; there are {', '.join(models)}")
            self._config.model = models[name]

    def points(self, packets: Sequence[memoryview], time_ns: int) -> NDArray[Any]:
        if not packets:
            return np.zeros(0, TIMED_POINT)
        # The library's points have our layout, with padding in the place of time_ns.
        points: NDArray[Any] = self._decoded(packets).view(TIMED_POINT)
        past_the_hour_ns = 1000 * _STAMP.unpack_from(packets[0])[0]
        hours = (time_ns - past_the_hour_ns + HOUR_NS // 2) // HOUR_NS
        start_ns = min(max(hours * HOUR_NS + past_the_hour_ns, -_LATEST_NS), _LATEST_NS)
        np.add(np.rint(points["time"] * _NS).astype(np.int64), start_ns, out=points["time_ns"])
        points["intensity"] /= _BRIGHTEST
        return points

    def starts_sweep(self, last: memoryview, packet: memoryview) -> bool:
        self._check(packet)
        # Behind the sensor, where a seam matters least.
        return (_azimuth(packet) + HALF_TURN) % FULL_TURN < (_azimuth(last) + HALF_TURN) % FULL_TURN

    def obstructed(self, packet: memoryview, obstacle: Obstacle) -> memoryview | None:
        self._check(packet)
        slots, near = self._probe(packet, _NEAR)
        _, far = self._probe(packet, _FAR)
        # Each slot was probed at its own range, so that the two of a dual return stay apart.
        step = (far - near) / (_FAR - _NEAR)
        unit = np.linalg.norm(step, axis=1)
        origins = near - step * (_NEAR + slots[:, None])
        ranges = np.rint(obstacle(origins, step / unit[:, None]) / unit)
        altered = bytearray(packet)
        beams = np.frombuffer(altered, _BLOCKS, _BLOCK_COUNT)["beams"]
        measured = beams["range"].reshape(-1)[slots].astype(np.int64)
        stopped = (ranges >= 1) & (ranges < np.where(measured, measured, 1 << 16))
        if not stopped.any():
            return None
        where = np.unravel_index(slots[stopped], beams.shape)
        beams["range"][where], beams["intensity"][where] = ranges[stopped], OBSTACLE_INTENSITY
        return memoryview(altered)

    def _probe(self, packet: memoryview, base: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """The slots that the model uses, and each one's point at a range of `base` + its number."""
        probe = bytearray(packet)
        beams = np.frombuffer(probe, _BLOCKS, _BLOCK_COUNT)["beams"]
        numbers = np.arange(beams.size).reshape(beams.shape)
        # The intensity passes through, and tells the slot together with the order of the points.
        beams["range"], beams["intensity"] = base + numbers, numbers % 256
        points = self._decoded([memoryview(probe)])
        slots = points["intensity"].astype(np.intp)
        slots[256:] += 256
        return slots, np.column_stack([points[axis] for axis in "xyz"]).astype(np.float64)

    def _decoded(self, packets: Sequence[memoryview]) -> Any:
        for packet in packets:
            self._check(packet)
        # A reference time within the packets' own hour, so that the top of the hour is no jump.
        near = 3600 + _STAMP.unpack_from(packets[0])[0] / 1e6
        model = 0 if self._config.model else packets[0][-1]
        vector = library.PacketVector([library.VelodynePacket(near, p.tolist()) for p in packets])
        with self._lock:
            try:
                if model not in self._scans:
                    self._scans[model] = library.ScanDecoder(self._config)
                if packets[0][-1] == _ALPHA_PRIME:
                    self._scans[model].decode(_lead_in(packets[0]))
                return self._scans[model].decode(vector, True)[1]
            except RuntimeError as error:
                raise self._error(f"{error} The channel's metadata `model` can name it.") from None

    def _check(self, packet: memoryview) -> None:
        if not is_velodyne(packet):
            raise self._error(f"these {len(packet)} bytes are no Velodyne data packet")

    def _error(self, cause: str) -> DecodeError:
        return DecodeError(f"{self.channel.name}: {cause}")


def _azimuth(packet: memoryview) -> int:
    return packet[2] | packet[3] << 8


def _lead_in(packet: memoryview) -> Any:
    """For an Alpha Prime the library takes the rate of turning from the packet before.

    That may have been any, so it is first shown an empty one in the right place, twice.
    """
    before = bytearray(packet)
    blocks = np.frombuffer(before, _BLOCKS, _BLOCK_COUNT)
    # Three firings of four blocks each, or with dual returns a single one.
    first, third = blocks["azimuth"][[0, 0 if packet[-2] == _DUAL else 8]].tolist()
    blocks["azimuth"] = (first - (third - first) % FULL_TURN * 3 // 2) % FULL_TURN
    blocks["beams"]["range"] = 0
    return library.PacketVector([library.VelodynePacket(0.0, bytes(before))] * 2)
