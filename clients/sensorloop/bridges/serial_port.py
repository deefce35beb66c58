"""A GNSS receiver, or anything else, on a serial port."""

import fcntl
import struct
import termios
import threading
import time
from contextlib import suppress
from functools import cache

from sensorloop.bridges.capture import POLL_SECONDS, Outlet, Sensor
from sensorloop.channel import Channel
from sensorloop.errors import Error, InvalidError
from sensorloop.extras import extra

with extra("devices", "reading a serial port"):
    import serial

# So many bytes without one message mean a wrong rate, or no receiver.
STRAY_HINT_BYTES = 4096
# In Linux's serial_icounter_struct: overruns of the UART, and of the kernel's buffer.
_OVERRUNS = struct.Struct("=28xi8xi36x")


class SerialSensor(Sensor):
    """Publishes `name/ubx`, `name/nmea` and `name/rtcm`; with `raw`, each read on `name`.

    A port has no receive times, so a sample has the host's at the read that completed it.
    """

    def __init__(self, device: str, name: str, *, baud: int, raw: bool = False) -> None:
        super().__init__()
        self.place, self._name, self._raw = f"{device} at {baud} baud", name, raw
        self._metadata = {"device": self.place, "timestamps": "host"}
        self._channel = Channel(name, "raw", metadata=self._metadata)
        if not raw:
            from sensorloop.formats.gnss import Splitter, gnss_channel

            def described(protocol: str) -> Channel:
                channel = gnss_channel(name, protocol)
                return Channel.of(channel, metadata={**channel.metadata, **self._metadata})

            self._splitter, self._channel_of = Splitter(), cache(described)
        try:
            port = serial.Serial(device, baud, timeout=POLL_SECONDS, exclusive=True)
        except (OSError, ValueError, OverflowError, termios.error) as error:
            raise InvalidError(f"cannot open {device}: {error}") from None
        self._port = self._resources.enter_context(port)
        self._reported, self._last_name, self._hinted = 0, name, False
        self._earlier_overruns = self._overruns()

    def capture(self, outlet: Outlet, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                if data := self._port.read(1):
                    self._pass_on(outlet, data + self._port.read(self._port.in_waiting))
            self._pass_on(outlet, self._port.read(self._port.in_waiting), last=True)
        except OSError as error:
            if isinstance(error, Error):
                raise
            self._pass_on(outlet, b"", last=True)
            raise Error(f"cannot read {self.place}: {error}") from None
        outlet.lose(self._last_name, self._dropped())

    def _pass_on(self, outlet: Outlet, data: bytes, last: bool = False) -> None:
        time_ns = time.time_ns()
        if self._raw:
            if data:
                outlet.send(self._channel, data, time_ns, self._dropped())
            return
        for protocol, message in self._splitter.feed(data, last):
            outlet.send(channel := self._channel_of(protocol), message, time_ns, self._dropped())
            self._last_name = channel.name
        stray = self._splitter.stray_bytes
        if last and stray:
            outlet.note(f"{stray} bytes belonged to no message; --raw keeps every byte")
        elif stray > STRAY_HINT_BYTES and not (outlet.counts or self._hinted):
            self._hinted = True
            outlet.note(f"no UBX, NMEA or RTCM in {stray} bytes; is --baud right?")

    def _dropped(self) -> int:
        """Since the last call: overruns or, if they are more, messages with a wrong checksum."""
        overruns = self._overruns() - self._earlier_overruns
        total = max(overruns, 0 if self._raw else self._splitter.damaged)
        before, self._reported = self._reported, max(total, self._reported)
        return self._reported - before

    def _overruns(self) -> int:
        # Not every driver counts.
        with suppress(OSError):
            counters = fcntl.ioctl(self._port.fileno(), termios.TIOCGICOUNT, bytes(_OVERRUNS.size))
            return sum(_OVERRUNS.unpack(counters))
        return 0
