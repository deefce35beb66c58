"""pcap and pcapng. dpkt's readers would round times to floats, and know only one interface."""

import ipaddress
import mmap
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.importers.intake import CUT_OFF, STEP_BYTES, Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.udp_frames import LINK_TYPE, Reassembler, udp_packet
from sensorloop.lidar.streams import udp_channel
from sensorloop.rec.mapped import map_file

MAX_STREAMS = 1000
MAX_METADATA_BYTES = 512 << 10

# The byte order, and the ns in one tick.
_PCAP = {
    b"\xd4\xc3\xb2\xa1": ("<", 1000),
    b"\xa1\xb2\xc3\xd4": (">", 1000),
    b"\x4d\x3c\xb2\xa1": ("<", 1),
    b"\xa1\xb2\x3c\x4d": (">", 1),
}
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_RESOLUTION, _OFFSET = 9, 14

# The link type, the time, the frame, and where its record ends in the file.
Frame = tuple[int, int, bytes, int]


def read(source: Source, intake: Intake) -> None:
    file, fragments = map_file(source.path), Reassembler()
    streams: dict[bytes, Inlet] = {}
    others: dict[int, Inlet] = {}
    # A compressed capture is read from a copy, but its metadata lies beside the original.
    ouster = _ouster_metadata(intake.path.with_name(source.path.name))
    end = reported = 0
    frames = _pcap(file, intake) if file[:4] in _PCAP else _pcapng(file, intake)
    for link_type, time_ns, frame, end in frames:
        if end - reported > STEP_BYTES:
            intake.reached(reported := end, file)
        if packet := udp_packet(link_type, frame):
            datagram = fragments.add(packet, time_ns) if packet.fragment else packet.data
            if datagram is None:
                continue
            if 8 <= (size := int.from_bytes(datagram[4:6])) <= len(datagram):
                key, payload = packet.addresses + datagram[:4], datagram[8:size]
                if key not in streams and len(streams) < MAX_STREAMS:
                    streams[key] = intake.inlet(_stream(source, key, payload, ouster))
                if inlet := streams.get(key):
                    intake.add(inlet, time_ns, payload)
                    continue
            if packet.fragment:
                intake.skip(f"datagrams that are malformed, or of over {MAX_STREAMS} streams")
                continue
            if size > len(datagram):
                intake.note("datagrams that the capture has cut short are among its frames")
        if link_type not in others:
            other = Channel(source.named("frames"), "raw", metadata={LINK_TYPE: str(link_type)})
            others[link_type] = intake.inlet(other)
        intake.add(others[link_type], time_ns, frame)
    intake.skip("fragments of datagrams that are incomplete", fragments.unused)


def _stream(source: Source, key: bytes, first: bytes, ouster: str) -> Channel:
    half, ports = (len(key) - 4) // 2, struct.unpack("!HH", key[-4:])
    hosts = [ipaddress.ip_address(key[at : at + half]) for at in (0, half)]
    sender, receiver = (
        f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"
        for host, port in zip(hosts, ports, strict=True)
    )
    name = source.named(f"udp/{hosts[0]}/{ports[1]}")
    return udp_channel(name, first, sender, receiver, ouster=ouster)


def _ouster_metadata(capture: Path) -> str:
    """Ouster's tools store it as NAME.json or NAME_0.json."""
    for path in (capture.with_name(f"{capture.stem}{end}.json") for end in ("", "_0")):
        if path.is_file() and path.stat().st_size < MAX_METADATA_BYTES:
            text = path.read_text("utf-8-sig", "replace")
            if "beam_altitude_angles" in text:
                return text
    return ""


def _pcap(file: mmap.mmap, intake: Intake) -> Iterator[Frame]:
    (order, tick_ns), size = _PCAP[file[:4]], len(file)
    at = 24 if size >= 24 else 0
    if at:
        link_type = struct.unpack_from(f"{order}I", file, 20)[0] & 0xFFFF
        unpack = struct.Struct(f"{order}III").unpack_from
        while at + 16 <= size:
            seconds, ticks, length = unpack(file, at)
            # A crash can leave zeros at the end.
            if (end := at + 16 + length) > size or not (seconds or ticks or length):
                break
            yield link_type, seconds * 10**9 + ticks * tick_ns, file[at + 16 : end], end
            at = end
    intake.skip(CUT_OFF, size - at)


def _pcapng(file: mmap.mmap, intake: Intake) -> Iterator[Frame]:
    at, size, order = 0, len(file), "<"
    interfaces: list[tuple[int, int, int, int]] = []
    while at + 12 <= size:
        kind, length = struct.unpack_from(f"{order}II", file, at)
        if kind == _SECTION:
            order, interfaces = "<" if file[at + 8] == 0x4D else ">", []
            (length,) = struct.unpack_from(f"{order}I", file, at + 4)
        if (end := at + length) > size or length < 12:
            break
        try:
            if kind in (_PACKET, _OLD_PACKET):
                fields = f"{order}IIII" if kind == _PACKET else f"{order}H2xIII"
                number, high, low, stored = struct.unpack_from(fields, file, at + 8)
                link_type, numerator, denominator, zero_ns = interfaces[number]
                time_ns = (high << 32 | low) * numerator // denominator + zero_ns
                yield link_type, time_ns, file[at + 28 : min(at + 28 + stored, end)], end
            elif kind == _INTERFACE:
                interfaces.append(_interface(file[at + 8 : end - 4], order))
            elif kind == _SIMPLE_PACKET:
                intake.skip("packets without a time")
        except (struct.error, IndexError):
            raise InvalidError(f"{intake.path} is damaged at byte {at}") from None
        at = end
    intake.skip(CUT_OFF, size - at)


def _interface(body: bytes, order: str) -> tuple[int, int, int, int]:
    """Its link type, its tick in ns as a fraction, and the time of its zero."""
    at, tick, zero = 8, Fraction(1000), 0
    while at + 4 <= len(body):
        code, length = struct.unpack_from(f"{order}HH", body, at)
        if code == _RESOLUTION:
            tick = Fraction(10**9, (2 if body[at + 4] & 0x80 else 10) ** (body[at + 4] & 0x7F))
        elif code == _OFFSET:
            (zero,) = struct.unpack_from(f"{order}q", body, at + 4)
        at += 4 + length + -length % 4
    return struct.unpack_from(f"{order}H", body)[0], tick.numerator, tick.denominator, zero * 10**9
