"""What the captures of all sensors share."""

import socket
import struct
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from sensorloop.bus.connection import Connection
from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel

# How long a capture waits for its sensor before it looks whether it is to stop.
POLL_SECONDS = 0.1
DRAIN_SECONDS = 5.0
RECEIVE_BUFFER_BYTES = 64 << 20
# From Linux's socket.h, where Python has no names for them.
SO_RCVBUFFORCE, SO_MEMINFO = 33, 55
_DROPS_IN_MEMINFO = struct.Struct("=32xI")


@dataclass
class Count:
    samples: int = 0
    payload_bytes: int = 0
    dropped: int = 0
    """Lost before they reached us. Subscribers see them as gaps."""


class Outlet:
    """A sensor's publishers. They are live: a subscriber that is full never holds them back."""

    def __init__(self, loop: Connection, note: Callable[[str], None]) -> None:
        self.counts: dict[str, Count] = {}
        self.note = note
        """Tells the user something."""
        self._loop = loop
        self._publishers: dict[str, Publisher] = {}

    def send(
        self,
        channel: Channel,
        payload: bytes | memoryview | NDArray[Any],
        time_ns: int,
        dropped: int = 0,
        flags: int = 0,
    ) -> None:
        """`dropped` counts what was lost just before. A channel may change its description."""
        publisher = self._publishers.get(channel.name)
        if not publisher or publisher.channel is not channel:
            publisher = self._open(channel)
        count = self.counts[channel.name]
        count.dropped += dropped
        # A sample's number counts those that were lost, as it would at the source.
        number = count.samples + count.dropped
        publisher.send(payload, time_ns, sequence=number, flags=flags, missed=dropped)
        count.samples += 1
        count.payload_bytes += len(payload) if isinstance(payload, bytes) else payload.nbytes

    def lose(self, name: str, dropped: int) -> None:
        """For losses after the last sample."""
        if dropped and name in self._publishers:
            self._publishers[name].skip(dropped)
            self.counts[name].dropped += dropped

    def _open(self, channel: Channel) -> Publisher:
        old = self._publishers.get(channel.name)
        self._publishers[channel.name] = self._loop.publisher(channel, live=True, replacing=old)
        self.counts.setdefault(channel.name, Count())
        return self._publishers[channel.name]


class Sensor(ABC):
    """Open once it is made, so that nothing is missed between that and `capture`."""

    place: str
    """What it reads, for people. It holds no secret."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    @abstractmethod
    def capture(self, outlet: Outlet, stop: threading.Event) -> None:
        """Publishes until `stop` is set, or the sensor has no more."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()


def receive_until(stop: threading.Event, receive: Callable[[float], bool]) -> None:
    """`receive` waits so many seconds for one sample, and says whether there was one."""
    while not stop.is_set():
        receive(POLL_SECONDS)
    # What came before the end is in a buffer still.
    deadline = time.monotonic() + DRAIN_SECONDS
    while receive(0) and time.monotonic() < deadline:
        pass


def enlarge_buffer(receiver: socket.socket, size: int = RECEIVE_BUFFER_BYTES) -> None:
    """Without CAP_NET_ADMIN the kernel grants no more than net.core.rmem_max."""
    try:
        receiver.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, size)
    except PermissionError:
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)


def kernel_drops(receiver: socket.socket) -> int:
    """How many packets the kernel has had no room for, in 32 bits."""
    report = receiver.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, _DROPS_IN_MEMINFO.size)
    return int(_DROPS_IN_MEMINFO.unpack(report)[0])
