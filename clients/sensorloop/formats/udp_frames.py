"""UDP datagrams inside captured frames."""

import socket
import struct
from typing import NamedTuple

from sensorloop.extras import extra

with extra("lidar", "a packet capture"):
    import dpkt

ETHERNET = 1
LINK_TYPE = "pcap_link_type"
"""In the metadata of a channel of whole frames."""
# An IPv4 sender at a lidar's rate uses the same id again within some seconds.
FRAGMENT_LIFE_NS = 2 * 10**9
MAX_PARTIAL_DATAGRAMS = 256

# By link type: where the EtherType is, if there is one, and where the IP header starts.
_LINKS = {
    ETHERNET: (12, 14),
    113: (14, 16),  # Linux "cooked", from the interface `any`
    276: (0, 20),  # its second version
    **dict.fromkeys((0, 108), (None, 4)),  # BSD loopback
    **dict.fromkeys((12, 14, 101, 228, 229), (None, 0)),  # bare IP
}
_VLAN, _IP = (b"\x81\x00", b"\x88\xa8", b"\x91\x00"), (b"\x08\x00", b"\x86\xdd")
_ipv4 = struct.Struct("!BxHHHxB2x8s").unpack_from
_MORE_FRAGMENTS, _FRAGMENT_OFFSET = 0x2000, 0x1FFF


class Packet(NamedTuple):
    """A UDP datagram with its header, or a fragment of one."""

    addresses: bytes
    """The source's, then the destination's."""
    data: bytes
    fragment: tuple[int, int, bool] | None
    """The datagram's id, the offset in it, and whether more follows."""


def udp_packet(link_type: int, frame: bytes) -> Packet | None:
    """None unless the frame holds all of such a packet."""
    if link_type not in _LINKS:
        return None
    type_at, at = _LINKS[link_type]
    if type_at is not None:
        while (ether_type := frame[type_at : type_at + 2]) in _VLAN:
            type_at, at = at + 2, at + 4
        if ether_type not in _IP:
            return None
    if len(frame) < at + 20:
        return None
    first, length, id_, fragment, protocol, addresses = _ipv4(frame, at)
    if first >> 4 == 6:
        return _in_ipv6(frame[at:])
    if first >> 4 != 4 or protocol != socket.IPPROTO_UDP:
        return None
    data = frame[at + (first & 15) * 4 : at + length]
    if not fragment & (_MORE_FRAGMENTS | _FRAGMENT_OFFSET):
        # Velodyne's position packets claim an IP length that they do not have; UDP's is right.
        return Packet(addresses, data, None)
    place = id_, (fragment & _FRAGMENT_OFFSET) * 8, bool(fragment & _MORE_FRAGMENTS)
    return Packet(addresses, data, place) if len(frame) >= at + length else None


def _in_ipv6(data: bytes) -> Packet | None:
    end = 40 + int.from_bytes(data[4:6])
    protocol, at, fragment = data[6], 40, None
    while protocol != socket.IPPROTO_UDP and at + 8 <= end <= len(data):
        if protocol == socket.IPPROTO_FRAGMENT:
            header = dpkt.ip6.IP6FragmentHeader(data[at : at + 8])
            fragment = header.id, header.frag_off * 8, bool(header.m_flag)
            protocol, at = header.nxt, at + 8
        elif protocol in (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS):
            protocol, at = data[at], at + 8 + 8 * data[at + 1]
        else:
            break
    whole = protocol == socket.IPPROTO_UDP and end <= len(data)
    return Packet(data[8:40], data[at:end], fragment) if whole else None


class _Partial:
    def __init__(self, time_ns: int) -> None:
        self.time_ns, self.size, self.have = time_ns, -1, 0
        self.pieces: dict[int, bytes] = {}


class Reassembler:
    """Fragments may come in any order, and twice."""

    def __init__(self) -> None:
        self._partial: dict[tuple[bytes, int], _Partial] = {}
        self._given_up = 0

    @property
    def unused(self) -> int:
        """The fragments that have completed no datagram."""
        return self._given_up + sum(len(partial.pieces) for partial in self._partial.values())

    def add(self, packet: Packet, time_ns: int) -> bytes | None:
        """The datagram, if this was all that it lacked."""
        assert packet.fragment
        id_, offset, more = packet.fragment
        key = packet.addresses, id_
        if key in self._partial and abs(time_ns - self._partial[key].time_ns) > FRAGMENT_LIFE_NS:
            self._give_up(key)
        if key not in self._partial:
            if len(self._partial) >= MAX_PARTIAL_DATAGRAMS:
                self._give_up(next(iter(self._partial)))
            self._partial[key] = _Partial(time_ns)
        partial = self._partial[key]
        if offset in partial.pieces:
            self._given_up += 1
            partial.have -= len(partial.pieces[offset])
        partial.pieces[offset] = packet.data
        partial.have += len(packet.data)
        if not more:
            partial.size = offset + len(packet.data)
        if partial.have != partial.size and partial.have < 1 << 16:
            return None
        datagram = bytearray()
        for offset, piece in sorted(partial.pieces.items()):
            if offset == len(datagram):
                datagram += piece
        if len(datagram) != partial.size:
            self._give_up(key)
            return None
        del self._partial[key]
        return bytes(datagram)

    def _give_up(self, key: tuple[bytes, int]) -> None:
        self._given_up += len(self._partial.pop(key).pieces)
