"""pcap, in nanoseconds: UDP streams with their addresses, and the Ethernet frames of an import."""

import ipaddress
import struct
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.extras import extra
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.udp_frames import ETHERNET, LINK_TYPE

with extra("lidar", "a packet capture"):
    import dpkt

MAX_FRAME_BYTES = 1 << 18
MAX_DATAGRAM_BYTES = 65507

_HEADER = struct.pack("<IHH8xII", 0xA1B23C4D, 2, 4, MAX_FRAME_BYTES, ETHERNET)
_record = struct.Struct("<IIII").pack

Framer = Callable[[memoryview], bytes]


def write(outflow: Outflow, path: Path) -> None:
    outflow.keep(_fits, "UDP datagrams or Ethernet frames")
    outflow.avoid_negative_times()
    if outflow.end_ns >= 10**9 << 32:
        raise InvalidError("pcap holds no time after the year 2106")
    framers = {id(channel): _framer(channel) for channel in outflow.channels}
    with path.open("wb", 1 << 20) as file:
        file.write(_HEADER)
        for time_ns, sample in outflow.samples():
            if len(sample.payload) > MAX_DATAGRAM_BYTES and LINK_TYPE not in sample.info.metadata:
                outflow.skip(sample.channel, "payloads that do not fit a datagram")
                continue
            frame = framers[id(sample.decoder.channel)](sample.payload)
            file.write(_record(*divmod(time_ns, 10**9), len(frame), len(frame)) + frame)
    # Ouster's tools look for it beside the capture.
    sensors = dict.fromkeys(
        c.metadata["ouster"] for c in outflow.channels if "ouster" in c.metadata
    )
    for number, text in enumerate(sensors):
        path.with_name(f"{path.stem}{f'_{number}' * (len(sensors) > 1)}.json").write_text(text)


def _fits(channel: Channel) -> bool:
    return "udp_destination" in channel.metadata or channel.metadata.get(LINK_TYPE) == str(ETHERNET)


def _framer(channel: Channel) -> Framer:
    if LINK_TYPE in channel.metadata:
        return bytes
    receiver, to_port = _address(channel, channel.metadata["udp_destination"])
    sender, from_port = _address(channel, channel.metadata.get("udp_source", "0.0.0.0:0"))
    # An IPv6 socket may have taken datagrams from an IPv4 sender.
    receiver = receiver if len(receiver) == len(sender) else bytes(len(sender))

    def frame(payload: bytes | memoryview) -> bytes:
        size, six = 8 + len(payload), len(sender) == 16
        udp = dpkt.udp.UDP(sport=from_port, dport=to_port, ulen=size, data=bytes(payload))
        common: dict[str, Any] = {"src": sender, "dst": receiver}
        if six:
            packet: Any = dpkt.ip6.IP6(nxt=17, p=17, hlim=64, plen=size, data=udp, **common)
        else:
            # As bytes, it keeps the checksum 0, which IPv4 takes for none.
            packet = dpkt.ip.IP(p=17, data=bytes(udp), **common)
        kind = dpkt.ethernet.ETH_TYPE_IP6 if six else dpkt.ethernet.ETH_TYPE_IP
        return bytes(
            dpkt.ethernet.Ethernet(dst=b"\xff" * 6, src=b"\2" + bytes(5), type=kind, data=packet)
        )

    @lru_cache(maxsize=2048)
    def headers(size: int) -> bytes:
        return frame(bytes(size))[:42]

    return frame if len(sender) == 16 else lambda payload: headers(len(payload)) + payload


def _address(channel: Channel, text: str) -> tuple[bytes, int]:
    host, _, port = text.rpartition(":")
    try:
        address = ipaddress.ip_address(host.strip("[]"))
        if 0 <= int(port) < 65536:
            return (getattr(address, "ipv4_mapped", None) or address).packed, int(port)
    except ValueError:
        pass
    raise InvalidError(f"{channel.name}: {text!r:.80} is no IP address with a port")
