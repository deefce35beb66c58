"""CAN frames from any interface that python-can drives."""

import socket
import struct
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sensorloop import layouts
from sensorloop.bridges.capture import (
    Outlet,
    Sensor,
    enlarge_buffer,
    kernel_drops,
    receive_until,
)
from sensorloop.channel import Channel
from sensorloop.devices.can_bus import CAN_ERRORS, flags_of, open_bus
from sensorloop.errors import Error
from sensorloop.messages.dbc import read_dbc, with_dbcs
from sensorloop.rec.annotations import Attachment

# An interface whose time is further from the host's counts from a zero of its own.
SAME_CLOCK_NS = 10 * 10**9
_CLASSIC, _FD = struct.Struct("<IBB8s"), struct.Struct("<IBB64s")


class CanSensor(Sensor):
    """Its records have room for 8 bytes until a longer frame comes, unless `fd`."""

    def __init__(
        self,
        device: str,
        name: str,
        *,
        interface: str = "socketcan",
        bitrate: int | None = None,
        fd: bool = False,
        dbcs: Sequence[Attachment] = (),
    ) -> None:
        super().__init__()
        self.place, kernel = f"{interface} {device}", interface == "socketcan"
        for dbc in dbcs:
            read_dbc(dbc.name, dbc.content)
        layout = layouts.CAN_FD if fd else layouts.CAN
        metadata = {"device": self.place, "timestamps": "kernel" if kernel else "interface"}
        channel = Channel(name, "struct", "can", dtype=layout, metadata=metadata)
        self._channel, self._record = with_dbcs(channel, dbcs, ()), _FD if fd else _CLASSIC
        # Or the kernel would keep FD frames from us without a word.
        self._bus = self._resources.enter_context(
            open_bus(interface, device, bitrate, fd or kernel)
        )
        self._socket: socket.socket | None = vars(self._bus)["socket"] if kernel else None
        if self._socket:
            enlarge_buffer(self._socket)
        self._shift_ns: int | None = None
        self._drops = 0

    def capture(self, outlet: Outlet, stop: threading.Event) -> None:
        try:
            receive_until(stop, partial(self._receive, outlet))
        except Error:
            raise
        except CAN_ERRORS as error:
            raise Error(f"cannot read {self.place}: {error}") from None
        outlet.lose(self._channel.name, self._dropped())

    def _receive(self, outlet: Outlet, timeout: float) -> bool:
        if (message := self._bus.recv(timeout)) is None:
            return False
        # A float holds today's time to a quarter of a microsecond.
        time_ns = round(message.timestamp * 1e6) * 1000 or time.time_ns()
        if self._shift_ns is None:
            behind_ns = time.time_ns() - time_ns
            self._shift_ns = behind_ns if abs(behind_ns) > SAME_CLOCK_NS and not self._socket else 0
        length = message.dlc if message.is_remote_frame else len(message.data)
        if len(message.data) > 8 and self._record is _CLASSIC:
            self._channel, self._record = replace(self._channel, dtype=layouts.CAN_FD), _FD
        record = self._record.pack(message.arbitration_id, length, flags_of(message), message.data)
        outlet.send(self._channel, record, time_ns + self._shift_ns, self._dropped())
        return True

    def _dropped(self) -> int:
        """Since the last call. They were lost behind what is in the buffer, so the gap is early."""
        before, self._drops = self._drops, kernel_drops(self._socket) if self._socket else 0
        return (self._drops - before) % (1 << 32)
