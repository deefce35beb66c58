"""UDP datagrams, such as a lidar's packets, with the times at which they were received."""

import ipaddress
import select
import socket
import struct
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

from sensorloop.address import udp_address
from sensorloop.bridges.capture import (
    RECEIVE_BUFFER_BYTES,
    Outlet,
    Sensor,
    enlarge_buffer,
    kernel_drops,
    receive_until,
)
from sensorloop.channel import Channel, checked_name
from sensorloop.errors import InvalidError
from sensorloop.lidar.packets import lidar_of
from sensorloop.lidar.streams import ouster_port, udp_channel

MAX_SENDERS = 16
# From Linux's socket.h and net_tstamp.h.
SO_TIMESTAMPNS, SO_TIMESTAMPING, SO_RXQ_OVFL = 35, 37, 40
_RX_HARDWARE, _RAW_HARDWARE = 1 << 2, 1 << 6
_KERNEL_TIME, _CARD_TIME, _COUNTER = map(struct.Struct, ("=2q", "=32x2q", "=I"))
_DATAGRAM_BYTES, _ANCILLARY_BYTES = 1 << 16, 256


@dataclass
class _Stream:
    channel: Channel
    card_ahead_ns: int | None
    """Of the network card's clock over the host's, on a channel that goes by the card's."""


class UdpSensor(Sensor):
    """The first host that sends has the channel `name`, and each further one `name-HOST`."""

    def __init__(
        self,
        address: str,
        name: str,
        *,
        sender: str = "",
        interface: str = "",
        ouster: str = "",
        metadata: dict[str, str] | None = None,
        buffer_bytes: int = RECEIVE_BUFFER_BYTES,
    ) -> None:
        """`sender` is the only host to listen to. `interface` joins a multicast group there."""
        super().__init__()
        self.place, self._address, self._name = f"udp {address}", address, checked_name(name)
        self._ouster, self._metadata = ouster, metadata or {}
        self._sender = sender and udp_address(f"{sender}:1")[1][0]
        self._streams: dict[str, _Stream] = {}
        self._drops, self._last_name = 0, name
        # Wrong metadata is refused now, and not when the recording is read.
        ouster_port(ouster)
        if "model" in self._metadata:
            lidar_of(Channel(name, "raw", metadata=self._metadata), "velodyne")
        family, local = udp_address(address)
        receiver = self._socket = self._resources.enter_context(
            socket.socket(family, socket.SOCK_DGRAM)
        )
        try:
            enlarge_buffer(receiver, buffer_bytes)
            hardware = _RX_HARDWARE | _RAW_HARDWARE
            for option in (SO_TIMESTAMPNS, 1), (SO_TIMESTAMPING, hardware), (SO_RXQ_OVFL, 1):
                receiver.setsockopt(socket.SOL_SOCKET, *option)
            if ipaddress.ip_address(local[0]).is_multicast:
                _join(receiver, local[0], interface)
            receiver.bind(local)
        except OSError as error:
            self._resources.close()
            raise InvalidError(f"cannot listen at {address}: {error.strerror or error}") from None
        receiver.setblocking(False)

    def capture(self, outlet: Outlet, stop: threading.Event) -> None:
        receive_until(stop, partial(self._receive, outlet))
        outlet.lose(self._last_name, (kernel_drops(self._socket) - self._drops) % (1 << 32))

    def _receive(self, outlet: Outlet, timeout: float) -> bool:
        try:
            datagram, ancillary, _, (host, port, *_) = self._socket.recvmsg(
                _DATAGRAM_BYTES, _ANCILLARY_BYTES
            )
        except BlockingIOError:
            return bool(select.select([self._socket], [], [], timeout)[0])
        host_ns, card_ns, drops = stamps_in(ancillary)
        if not (
            stream := self._streams.get(host) or self._admit(outlet, datagram, host, port, card_ns)
        ):
            return True
        time_ns = host_ns
        if stream.card_ahead_ns is not None:
            stream.card_ahead_ns = card_ns - host_ns if card_ns else stream.card_ahead_ns
            time_ns += stream.card_ahead_ns
        # The kernel does not say whose they were.
        dropped, self._drops = (drops - self._drops) % (1 << 32), drops
        outlet.send(stream.channel, datagram, time_ns, dropped)
        self._last_name = stream.channel.name
        return True

    def _admit(
        self, outlet: Outlet, first: bytes, host: str, port: int, card_ns: int
    ) -> _Stream | None:
        if self._sender not in ("", host) or len(self._streams) >= MAX_SENDERS:
            return None
        name = f"{self._name}-{host}" if self._streams else self._name
        channel = udp_channel(
            name,
            first,
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            self._address,
            self._ouster,
            clock="ptp" if card_ns else "internal",
            metadata={"timestamps": "hardware" if card_ns else "kernel", **self._metadata},
        )
        self._streams[host] = _Stream(channel, 0 if card_ns else None)
        packets = channel.metadata.get("packets")
        outlet.note(
            f"{name}: {f'{packets.title()} packets' if packets else 'datagrams'} from {host}"
        )
        if len(self._streams) == MAX_SENDERS:
            outlet.note(f"that is the limit of {MAX_SENDERS} senders; further ones are left out")
        return self._streams[host]


def stamps_in(ancillary: list[tuple[int, int, bytes]]) -> tuple[int, int, int]:
    """The kernel's time, the network card's or 0, and how many the socket has dropped so far."""
    host_ns = card_ns = drops = 0
    for _, kind, data in ancillary:
        if kind == SO_TIMESTAMPNS:
            seconds, nanoseconds = _KERNEL_TIME.unpack(data)
            host_ns = seconds * 10**9 + nanoseconds
        elif kind == SO_TIMESTAMPING:
            seconds, nanoseconds = _CARD_TIME.unpack(data)
            card_ns = seconds * 10**9 + nanoseconds
        elif kind == SO_RXQ_OVFL:
            (drops,) = _COUNTER.unpack(data)
    return host_ns, card_ns, drops


def _join(receiver: socket.socket, group: Any, interface: str) -> None:
    """Without an `interface`, the routing table chooses one."""
    index = socket.if_nametoindex(interface) if interface else 0
    packed = socket.inet_pton(receiver.family, group)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if receiver.family == socket.AF_INET:
        request = struct.pack("=4s4xi", packed, index)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    else:
        request = struct.pack("=16sI", packed, index)
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
