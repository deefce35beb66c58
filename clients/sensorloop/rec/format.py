"""The bytes of ADAS-REC: the header, descriptors and the envelope of a block."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from fastcrc import crc32

from sensorloop.channel import BYTE_ORDERS, KINDS, Channel

crc32c = crc32.iscsi

MAGIC = b"ADAS-REC"
VERSION = 2
HEADER_BYTES = 512
SEAL = slice(32, 64)
SYNC_SOURCES = ("internal", "gps", "ptp")
ALIGNMENT = 4096
NO_CHANNEL = 0xFFFF
MAX_BLOCK_SAMPLES = 1 << 16
# What the payloads of one block may come to, once they are decompressed.
MAX_CONTENT_BYTES = 128 << 20

HEADER = struct.Struct("<8sIIqII32s16s16sII32s16s352xI")
DESCRIPTOR = struct.Struct("<HBBId16s32s")
BLOCK = struct.Struct("<HBBIq")
CRC = struct.Struct("<I")
U64 = struct.Struct("<Q")
CLOCK = struct.Struct("<qI4x")
MARKER = struct.Struct("<16sQQ")
END = CRASH = struct.Struct("<16sQQQ")
ENTRY = np.dtype(
    [
        ("offset", "<u8"),
        ("min_time_ns", "<i8"),
        ("max_time_ns", "<i8"),
        ("min_arrival", "<i8"),
        ("count", "<u8"),
        ("payload_bytes", "<u8"),
        ("channel", "<u2"),
        ("type", "u1"),
        ("flags", "u1"),
        ("reserved", "<u4"),
    ]
)


class Type(enum.IntEnum):
    SAMPLES = 1
    CHANNEL = 2
    CLOCK = 3
    GAP = 4
    MARK = 5
    ATTACHMENT = 6
    NOTE = 7
    INDEX = 8
    SUMMARY = 9
    MARKER = 10
    PADDING = 11
    END = 12
    CRASH = 13


class Feature(enum.IntFlag):
    COMPRESSION = 1
    ENCRYPTION = 2


class BlockFlag(enum.IntFlag):
    COMPRESSED = 1
    ENCRYPTED = 2
    KEYFRAME = 4
    CARRIED = 8


class Neighbour(enum.IntFlag):
    """In an END block's timestamp: the segments without which a folder is incomplete."""

    PREVIOUS = 1
    NEXT = 2


# The blocks that only give a file its structure, and have no entry in its index.
STRUCTURE = (Type.INDEX, Type.SUMMARY, Type.MARKER, Type.PADDING, Type.END, Type.CRASH)


class Header(NamedTuple):
    magic: bytes
    version: int
    channel_count: int
    start_time_ns: int
    sync_source: int
    features: int
    seal: bytes
    file_id: bytes
    recording_id: bytes
    segment: int
    cipher: int
    salt: bytes
    key_check: bytes
    descriptors_crc: int

    def pack(self) -> bytes:
        return HEADER.pack(*self) + CRC.pack(self.crc_of(HEADER.pack(*self)))

    @staticmethod
    def crc_of(header: bytes | memoryview) -> int:
        """The seal is written last and has a check of its own, so it counts as zeros."""
        return crc32c(without_seal(header[: HEADER.size]))

    def follows(self, other: "Header | None") -> bool:
        """Whether this is the segment after `other`, and its carried blocks are repeats."""
        place = other and (other.recording_id, other.segment + 1)
        return place == (self.recording_id, self.segment)

    @property
    def encrypted(self) -> bool:
        return bool(self.features & Feature.ENCRYPTION)

    @property
    def blocks_start(self) -> int:
        return HEADER_BYTES + DESCRIPTOR.size * self.channel_count


class Entry(NamedTuple):
    """One row of `ENTRY`."""

    offset: int
    min_time_ns: int
    max_time_ns: int
    min_arrival: int
    count: int  # type: ignore[assignment]
    payload_bytes: int
    channel: int
    type: int
    flags: int
    reserved: int = 0


class Block(NamedTuple):
    offset: int
    channel: int
    type: int
    flags: int
    time_ns: int
    body: memoryview

    @property
    def end(self) -> int:
        return self.offset + block_bytes(len(self.body))


def without_seal(start: bytes | memoryview) -> bytearray:
    """A copy of a file's first bytes, with zeros for the seal."""
    copy = bytearray(start)
    copy[SEAL] = bytes(SEAL.stop - SEAL.start)
    return copy


def descriptor(number: int, channel: Channel) -> bytes:
    return DESCRIPTOR.pack(
        number,
        KINDS.index(channel.kind) + 1,
        BYTE_ORDERS.index(channel.byte_order) + 1,
        channel.sample_bytes,
        channel.rate_hz,
        channel.encoding.encode(),
        channel.name.encode()[:32].decode(errors="ignore").encode(),
    )


def block_bytes(body_bytes: int) -> int:
    size = BLOCK.size + body_bytes + CRC.size
    return size + -size % 8


def envelope(
    offset: int,
    channel: int,
    kind: int,
    flags: int,
    time_ns: int,
    body: Sequence[bytes | memoryview],
) -> tuple[bytes, bytes]:
    """What goes before and after the parts of `body` to make a block at `offset`."""
    size = sum(map(len, body))
    head = BLOCK.pack(channel, kind, flags, size, time_ns)
    padding = bytes(block_bytes(size) - BLOCK.size - size - CRC.size)
    crc = crc32c(U64.pack(offset) + head)
    for part in *body, padding:
        crc = crc32c(part, crc)
    return head, padding + CRC.pack(crc)


def declared_end(file: memoryview, offset: int) -> int | None:
    """Where the block at `offset` says that it ends, if that is within the file."""
    if offset % 8 or not 0 <= offset <= len(file) - BLOCK.size:
        return None
    end = offset + block_bytes(BLOCK.unpack_from(file, offset)[3])
    return end if end <= len(file) else None


def read_block(file: memoryview, offset: int) -> Block | None:
    """The block at `offset`, or None unless one is there whole and sound."""
    if (end := declared_end(file, offset)) is None:
        return None
    channel, kind, flags, size, time_ns = BLOCK.unpack_from(file, offset)
    crc = crc32c(file[offset : end - CRC.size], crc32c(U64.pack(offset)))
    if not kind or (crc,) != CRC.unpack_from(file, end - CRC.size):
        return None
    start = offset + BLOCK.size
    return Block(offset, channel, kind, flags, time_ns, file[start : start + size])
