import gzip
import random
import struct

import dpkt
import pytest
from dpkt import pcapng
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop.formats.udp_frames import Reassembler, udp_packet
from tests.formats.contents import cut, samples_in, skipped

MACS = bytes(range(12))
V4, V6 = (bytes([10, 0, 0, 1]), bytes([10, 0, 0, 255])), (bytes(15) + b"\1", bytes(15) + b"\2")


def udp(payload, port=2368):
    return bytes(dpkt.udp.UDP(sport=9, dport=port, ulen=8 + len(payload), data=payload))


def ipv4(data, protocol=17, **fields):
    return bytes(dpkt.ip.IP(src=V4[0], dst=V4[1], p=protocol, data=data, **fields))


def fragments(datagram, size, id_, six=False):
    for at in range(0, len(datagram), size):
        piece, more = datagram[at : at + size], at + size < len(datagram)
        if six:
            head = struct.pack("!BxHI", 17, at | more, id_)
            yield (
                struct.pack("!IHBB", 6 << 28, 8 + len(piece), 44, 64) + b"".join(V6) + head + piece
            )
        else:
            yield ipv4(piece, id=id_, mf=int(more), offset=at // 8)


def ethernet(packet, tags=b""):
    kind = b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"
    return (MACS + tags + kind + packet).ljust(60, b"\0")


def write_pcap(path, frames, link_type=1):
    with path.open("wb") as file:
        out = dpkt.pcap.Writer(file, snaplen=65535, linktype=link_type)
        for number, frame in enumerate(frames):
            out.writepkt(frame, 1_700_000_000 + number)
    return path


@given(st.randoms(use_true_random=True), st.booleans())
def test_fragments_are_reassembled_in_any_order(rng, six):
    datagrams = [udp(rng.randbytes(rng.randrange(100, 400))) for _ in range(4)]
    pieces = [p for n, datagram in enumerate(datagrams) for p in fragments(datagram, 64, n, six)]
    lost = pieces.pop(0)
    pieces.append(pieces[0])
    rng.shuffle(pieces)
    reassembler = Reassembler()
    found = [reassembler.add(udp_packet(101, piece), 0) for piece in pieces]
    assert sorted(filter(None, found)) == sorted(datagrams[1:])
    assert reassembler.unused == -(-len(datagrams[0]) // 64)
    # Much later, the same id is another datagram's.
    assert reassembler.add(udp_packet(101, lost), 10**10) is None


def test_each_stream_is_a_channel_and_other_frames_are_kept(tmp_path, imported):
    large = random.Random(0).randbytes(4000)
    frames = [
        ethernet(ipv4(udp(b"a"))),
        ethernet(ipv4(udp(b"b")), tags=b"\x81\x00\x00\x05"),
        ethernet(ipv4(udp(b"", 8308))),
        *map(ethernet, fragments(udp(large, 7502), 1480, 1)),
        *map(ethernet, fragments(udp(large, 7502), 1480, 1, six=True)),
        ethernet(next(fragments(udp(large), 1480, 2))),
        tcp := ethernet(ipv4(bytes(20), protocol=6)),
    ]
    recording, report = imported(write_pcap(tmp_path / "a.pcap", frames))
    expected = [
        *[("udp/10.0.0.1/2368", 0, b"a"), ("udp/10.0.0.1/2368", 1, b"b")],
        *[("udp/10.0.0.1/8308", 2, b""), ("udp/10.0.0.1/7502", 5, large)],
        *[("udp/::1/7502", 8, large), ("frames", 10, tcp)],
    ]
    assert samples_in(recording) == [(n, (1_700_000_000 + s) * 10**9, d) for n, s, d in expected]
    assert skipped(report) == {"fragments of datagrams that are incomplete": 1}
    assert recording.channels["udp/::1/7502"].metadata["udp_destination"] == "[::2]:7502"

    sensorloop.export(recording, tmp_path / "b.pcap")
    with (tmp_path / "b.pcap").open("rb") as file:
        packets = [(t, dpkt.ethernet.Ethernet(frame).data) for t, frame in dpkt.pcap.Reader(file)]
    assert [(t - 1_700_000_000, p.data.data) for t, p in packets[:5]] == [
        e[1:] for e in expected[:5]
    ]
    assert (packets[0][1].dst, dpkt.in_cksum(packets[0][1].pack_hdr())) == (V4[1], 0)
    again, _ = imported(tmp_path / "b.pcap")
    assert (samples_in(again), again.channels) == (samples_in(recording), recording.channels)


@pytest.mark.parametrize(
    ("link_type", "header"),
    [(113, bytes(14) + b"\x08\0"), (276, b"\x08\0" + bytes(18)), (0, b"\2\0\0\0"), (101, b"")],
)
def test_other_link_types(tmp_path, imported, link_type, header):
    source = write_pcap(tmp_path / "a.pcap", [header + ipv4(udp(b"a"))], link_type)
    assert [data for *_, data in samples_in(imported(source)[0])] == [b"a"]


def test_pcapng_keeps_nanoseconds_and_each_interfaces_own_link_type(tmp_path, imported):
    nanos = [pcapng.PcapngOptionLE(code=9, data=b"\x09"), pcapng.PcapngOptionLE(code=0)]
    time_ns = 1_700_000_000_123_456_789
    blocks = [
        pcapng.SectionHeaderBlockLE(),
        pcapng.InterfaceDescriptionBlockLE(linktype=1),
        pcapng.InterfaceDescriptionBlockLE(linktype=101, opts=nanos),
        pcapng.EnhancedPacketBlockLE(iface_id=0, ts_low=7, pkt_data=ethernet(ipv4(udp(b"a")))),
        pcapng.EnhancedPacketBlockLE(
            iface_id=1, ts_high=time_ns >> 32, ts_low=time_ns % 2**32, pkt_data=ipv4(udp(b"b"))
        ),
    ]
    (source := tmp_path / "capture").write_bytes(b"".join(map(bytes, blocks)))
    assert [s[1:] for s in samples_in(imported(source)[0])] == [(7000, b"a"), (time_ns, b"b")]
    assert imported(cut(source, -5))[1].samples == 1


def test_a_capture_that_is_cut_off_empty_or_compressed(tmp_path, imported):
    source = write_pcap(tmp_path / "a.pcap", [ethernet(ipv4(udp(bytes(100))))] * 3)
    _, report = imported(cut(source, -10))
    assert (report.samples, skipped(report)) == (2, {"bytes at the end, which is cut off": 148})
    assert [imported(cut(source, size))[1].samples for size in (0, 20, 24)] == [0, 0, 0]
    (tmp_path / "a.pcap.gz").write_bytes(gzip.compress(source.read_bytes()))
    assert imported(tmp_path / "a.pcap.gz")[1].samples == 3


def test_an_empty_frame_is_not_the_end_but_zeros_are(tmp_path, imported):
    source = write_pcap(tmp_path / "a.pcap", [b"", ethernet(ipv4(udp(b"a")))])
    source.write_bytes(source.read_bytes() + bytes(64))
    _, report = imported(source)
    assert (report.samples, list(skipped(report).values())) == (2, [64])


def test_a_compressed_capture_finds_the_metadata_beside_it(tmp_path, real_data, imported):
    (source,) = (real_data / "pcap" / "ouster").glob("*.pcap")
    (tmp_path / "a.pcap.gz").write_bytes(gzip.compress(source.read_bytes(), 0))
    (tmp_path / "a.json").write_bytes(source.with_suffix(".json").read_bytes())
    assert imported(tmp_path / "a.pcap.gz")[0].channels == imported(source)[0].channels
