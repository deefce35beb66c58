"""Velodyne packets made by the manuals, and the datagrams of a capture."""

import struct

import dpkt

from sensorloop.lidar.streams import udp_channel

VLP16, ALPHA_PRIME = 0x22, 0xA1
STRONGEST, DUAL = 0x37, 0x39
PACKET_US = 1327


def packet(n, units=10_000, mode=STRONGEST, model=VLP16, start_us=5_000_000):
    """The n-th of a lidar that turns once in 75 packets. A VLP-16's range is in units of 2 mm."""
    alpha = model == ALPHA_PRIME
    per_firing = (4 if alpha else 1) * (2 if mode == DUAL else 1)
    firings, data = 12 // per_firing, b""
    for block in range(12):
        azimuth = (n * firings + block // per_firing) * (20 if alpha else 40) % 36000
        bank = 0xEE - 0x11 * (block % 4) * alpha
        data += struct.pack("<BBH", 0xFF, bank, azimuth) + struct.pack("<HB", units, 51) * 32
    return data + struct.pack("<IBB", (start_us + n * PACKET_US) % 3_600_000_000, mode, model)


def lidar_channel(first, name="lidar", **fields):
    return udp_channel(name, first, "127.0.0.1:1", "127.0.0.1:7502", **fields)


def datagrams(path, port):
    """Their payloads, and their times in ns."""
    with path.open("rb") as file:
        frames = [(dpkt.ethernet.Ethernet(data).data.data, t) for t, data in dpkt.pcap.Reader(file)]
    found = [(udp.data, round(t * 10**9)) for udp, t in frames if udp.dport == port]
    return tuple(map(list, zip(*found, strict=True)))
