"""Faults of a lidar's own packets, which hold a range for each of a fixed set of beams."""

from contextlib import suppress
from functools import partial

import numpy as np

from sensorloop.batch import FLAGS, SIZE, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.layouts import TIMED_POINT
from sensorloop.lidar.packets import Floats, points_channel
from sensorloop.lidar.sweeps import PacketSource
from sensorloop.sample import Flag
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Body, Effect, Files, PayloadEffect, Strike
from sensorloop_replay.faults.lidar import PEDESTRIAN

# For a message with the packets of a whole turn.
TURN_WORK_NS = 100_000_000


class InsertPoints(PayloadEffect):
    """Stops the beams that meet an upright cylinder. They stay packets, which a driver can read."""

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._source, self._body = PacketSource(channel), Body.of(fault, PEDESTRIAN)
        self.work_ns = TURN_WORK_NS * self._source.gathered

    def alter(self, payload: memoryview, key: int, seconds: float) -> bytes | memoryview | None:
        obstacle = partial(_distances, self._body.at(seconds), self._body.size / 2)
        packets = self._source.packets(payload)
        altered = [self._source.lidar.obstructed(packet, obstacle) for packet in packets]
        if not any(altered):
            return None
        kept = [new or old for new, old in zip(altered, packets, strict=True)]
        return self._source.with_packets(payload, kept)


class ZZero(Effect):
    """No packet can hold such points. So from when it is added, the channel is one of points."""

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._source, self.becomes = PacketSource(channel), points_channel(channel)
        self.work_ns = TURN_WORK_NS * self._source.gathered

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        assert self.becomes
        clouds = [self._points(batch.take(slice(n, n + 1))) for n in range(len(batch.rows))]
        for index in np.flatnonzero(strike.hit).tolist():
            clouds[index]["z"] = 0
        batch.rows[:, SIZE] = [cloud.nbytes for cloud in clouds]
        self.mark(batch.rows, strike.hit)
        data = b"".join(cloud.view(np.uint8).data for cloud in clouds)
        return [Batch.packed(self.becomes, batch.rows, memoryview(data))]

    @property
    def owes(self) -> bool:
        return True

    def _points(self, sample: Batch) -> np.typing.NDArray[np.void]:
        with suppress(DecodeError):
            packets = self._source.packets(sample.payloads())
            return self._source.lidar.points(packets, sample.rows.item(TIME))
        sample.rows[0, FLAGS] |= int(Flag.INVALID)
        return np.zeros(0, TIMED_POINT)


def _distances(centre: Floats, half: Floats, origins: Floats, directions: Floats) -> Floats:
    """Along each beam to where it enters the cylinder, or NaN."""
    with np.errstate(all="ignore"):
        # In these units the cylinder reaches from -1 to 1 on each axis.
        (x, y, z), (dx, dy, dz) = ((origins - centre) / half).T, (directions / half).T
        square, middle = dx * dx + dy * dy, -(x * dx + y * dy)
        spread = np.sqrt(middle * middle - square * (x * x + y * y - 1))
        below, above = (-1 - z) / dz, (1 - z) / dz
        enters = np.maximum((middle - spread) / square, np.minimum(below, above))
        leaves = np.minimum((middle + spread) / square, np.maximum(below, above))
        return np.where((enters > 0) & (enters <= leaves), enters, np.nan)
