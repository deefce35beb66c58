"""What all makes of lidar have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.layouts import TIMED_POINT
from sensorloop.media.decode import Native
from sensorloop.messages.decoder import decoder_of

Floats = NDArray[np.floating[Any]]
Obstacle = Callable[[Floats, Floats], Floats]
"""For (N, 3) origins and unit directions of beams: the m after which each is stopped, or NaN."""


class Lidar(ABC):
    """Decodes one sensor's packets. Any thread may call it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._decoder = decoder_of(points_channel(channel))

    @abstractmethod
    def points(self, packets: Sequence[memoryview], time_ns: int) -> NDArray[Any]:
        """TIMED_POINT records. `time_ns` is about when they came."""

    @abstractmethod
    def starts_sweep(self, last: memoryview, packet: memoryview) -> bool:
        """Whether `packet` belongs to another turn than the one before it."""

    @abstractmethod
    def obstructed(self, packet: memoryview, obstacle: Obstacle) -> memoryview | None:
        """The packet as it would be with an obstacle in the way; None if that is the same."""

    def native(self, packets: Sequence[memoryview], time_ns: int) -> Native:
        return Native(self._decoder, self.points(packets, time_ns).view(np.uint8).data.toreadonly())


def lidar_of(channel: Channel, make: str) -> Lidar:
    if make == "velodyne":
        from sensorloop.lidar.velodyne import Velodyne

        return Velodyne(channel)
    from sensorloop.lidar.ouster import Ouster

    return Ouster(channel)


def points_channel(packets: Channel) -> Channel:
    """The description of a channel of packets once they are decoded."""
    metadata = {k: v for k, v in packets.metadata.items() if k not in ("packets", "ouster")}
    layout: dict[str, Any] = {"encoding": "struct", "dtype": TIMED_POINT, "byte_order": "little"}
    return replace(packets, kind="lidar", schema=None, metadata=metadata, **layout)
