"""esmini, and any other sender of OSI over UDP."""

import ipaddress
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Self

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.address import udp_address
from sensorloop.bridges.capture import POLL_SECONDS, enlarge_buffer
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.bridges.simulators.fragments import Reassembly
from sensorloop.bridges.simulators.running import Gone, Readings
from sensorloop.bridges.udp import SO_RXQ_OVFL, SO_TIMESTAMPNS, stamps_in
from sensorloop.channel import Channel, checked_name
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import (
    COMPLETE,
    RUN,
    TRUTHS,
    MessageType,
    nanoseconds,
    osi_channel,
    types_that_fit,
)
from sensorloop.protobuf import parse

# So long a sender may be silent before it counts as gone, and another is listened to.
SILENCE_SECONDS = 1.0
DOUBT_SECONDS = 0.002
MAX_TIME_NS = 1 << 62
# A message from within the run that is up to so old has been overtaken, and is no new start.
MAX_OVERTAKEN_NS = 1_000_000_000
_CHANGING = frozenset(("timestamp", "moving_object", "occupant"))


class StaticContent:
    """What a stream of GroundTruth has said once, and left out since."""

    def __init__(self, host_id: int | None) -> None:
        self._host = b""
        if host_id is not None:
            self._host = GroundTruth(host_vehicle_id={"value": host_id}).SerializeToString()
        self._sent: dict[str, Any] = {}
        self._last: set[str] = set()
        self._repeated: set[str] = set()
        self._missing: tuple[set[str], bytes] = set(), b""

    def missing_from(self, truth: GroundTruth) -> bytes:
        """A GroundTruth that completes `truth` when it is appended to it."""
        given = {f.name: value for f, value in truth.ListFields() if f.name not in _CHANGING}
        if "host_vehicle_id" in given:
            # A sender that says everything in each frame removes a section by leaving it out.
            for name in self._repeated - given.keys():
                del self._sent[name]
        self._repeated, self._last = self._last & given.keys(), set(given)
        self._sent |= given
        if (names := self._sent.keys() - given.keys()) != self._missing[0]:
            absent = GroundTruth(**{name: self._sent[name] for name in names})
            self._missing = names, absent.SerializeToString()
        return self._missing[1] + self._host


class Messages:
    """From one sender's messages to readings."""

    def __init__(
        self,
        name: str,
        note: Callable[[str], None],
        kind: MessageType | None = None,
        rate_hz: float = 0.0,
        host_id: int | None = None,
        as_sent: bool = False,
    ) -> None:
        """`as_sent` leaves frames as they are, and latches what they lack on `name/static`."""
        self.missed = 0
        self._name, self.note, self._kind = checked_name(name), note, kind
        self._rate_hz, self._host_id, self._as_sent = rate_hz, host_id, as_sent
        self._channel: Channel | None = None
        self._latch = osi_channel(f"{name}/static", GroundTruth, latched=True)
        self._static, self._latched = StaticContent(host_id), b""
        self._first_ns = self._last_ns = 0
        self._complained = False

    def read(self, data: bytes) -> list[Reading]:
        try:
            message = self._parse(data)
        except InvalidError as error:
            if not self._complained:
                self.note(f"{error}; such messages are left out")
            self._complained, self.missed = True, self.missed + 1
            return []
        time_ns, last_ns, readings = nanoseconds(message.timestamp), self._last_ns, []
        if self._channel and time_ns == last_ns:
            return [Reading(self._channel, time_ns, data)]
        if max(self._first_ns, last_ns - MAX_OVERTAKEN_NS) < time_ns < last_ns:
            return []
        starts = not self._channel or time_ns < last_ns
        if starts or not self._channel:
            self._static, self._first_ns = StaticContent(self._host_id), time_ns
            metadata = {RUN: uuid.uuid4().hex} if self._as_sent else COMPLETE
            self._latch = Channel.of(self._latch, metadata=metadata)
            self._channel = osi_channel(
                self._name, self._kind, rate_hz=self._rate_hz, metadata=metadata
            )
        if self._kind in TRUTHS:
            viewed = self._kind is SensorView
            static = self._static.missing_from(message.global_ground_truth if viewed else message)
            if starts and not (viewed or static or message.HasField("host_vehicle_id")):
                self.note(
                    "the first frame names no host. esmini sends that and the road only once: "
                    "start the bridge before it, or give --host-id"
                )
            if not self._as_sent:
                data += _in_a_view(static) if viewed and static else static
            elif (starts and self._latched) or (static and static != self._latched):
                self._latched = static
                readings.append(Reading(self._latch, time_ns, static))
        missed, self.missed, self._last_ns = self.missed, 0, time_ns
        if self._rate_hz and not starts:
            missed = max(round((time_ns - last_ns) * self._rate_hz / 1e9) - 1, 0)
        return [*readings, Reading(self._channel, time_ns, data, missed=missed)]

    def _parse(self, data: bytes) -> Any:
        kind = self._kind or next(iter(types_that_fit([data])), GroundTruth)
        message = parse(kind, data)
        if not message.HasField("timestamp") or abs(nanoseconds(message.timestamp)) > MAX_TIME_NS:
            raise InvalidError(f"a message is no {kind.DESCRIPTOR.full_name} with a timestamp")
        self._kind = kind
        return message


def _in_a_view(truth: bytes) -> bytes:
    return bytes(SensorView(global_ground_truth=GroundTruth.FromString(truth)).SerializeToString())


class OsiOverUdp:
    """Listens from the moment that it is made, to one sender at a time."""

    def __init__(self, address: str, messages: Messages) -> None:
        self._messages, self._reassembly = messages, Reassembly()
        self._sender: Any = None
        self._drops, self._heard_at = 0, 0.0
        family, local = udp_address(address)
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        try:
            enlarge_buffer(self._socket)
            for option in SO_TIMESTAMPNS, SO_RXQ_OVFL:
                self._socket.setsockopt(socket.SOL_SOCKET, option, 1)
            self._socket.bind(local)
        except OSError as error:
            self._socket.close()
            raise InvalidError(f"cannot listen at {address}: {error.strerror or error}") from None
        self._socket.setblocking(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def stream(self, stop: threading.Event) -> Readings:
        reassembly, messages = self._reassembly, self._messages
        while not stop.is_set():
            for message in self._receive():
                messages.missed, reassembly.lost = messages.missed + reassembly.lost, 0
                for reading in messages.read(message):
                    self._heard_at = time.monotonic()
                    yield reading

    def _receive(self) -> list[bytes]:
        reassembly = self._reassembly
        try:
            datagram, ancillary, _, (sender, *_) = self._socket.recvmsg(1 << 16, 256)
        except BlockingIOError:
            wait = DOUBT_SECONDS if reassembly.in_doubt else POLL_SECONDS
            if select.select([self._socket], [], [], wait)[0]:
                return []
            if not reassembly.in_doubt and self._heard_at and self._is_silent():
                self._reassembly = Reassembly(reassembly.lossy)
                raise Gone(f"nothing has come from {self._sender}") from None
            return reassembly.settle()
        if sender != self._sender and self._heard_at and not self._is_silent():
            return []
        received_ns, _, drops = stamps_in(ancillary)
        if (drops, sender) != (self._drops, self._sender):
            reassembly.discard((drops - self._drops) % (1 << 32))
        if drops and not self._drops:
            self._messages.note("the kernel drops datagrams: raise the sysctl net.core.rmem_max")
        if sender != self._sender:
            reassembly.lossy = not ipaddress.ip_address(sender).is_loopback
        self._drops, self._sender = drops, sender
        return reassembly.add(datagram, received_ns)

    def _is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENCE_SECONDS
