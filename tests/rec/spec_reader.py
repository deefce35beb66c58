"""A second reader, which follows docs/adas-rec.md and shares no code with the product's."""

import hashlib
import struct

import google_crc32c


def blocks(data):
    """(offset, channel, type, flags, timestamp, body) of each block; asserts every checksum."""
    assert data[:12] == b"ADAS-REC\2\0\0\0"
    (count,) = struct.unpack_from("<I", data, 12)
    offset = 512 + 64 * count
    assert struct.unpack_from("<II", data, 504) == (
        google_crc32c.value(data[512:offset]),
        google_crc32c.value(data[:32] + bytes(32) + data[64:508]),
    )
    while offset < len(data):
        channel, kind, flags, size, timestamp = struct.unpack_from("<HBBIq", data, offset)
        end = offset + (16 + size + 4 + 7) // 8 * 8
        crc = google_crc32c.value(struct.pack("<Q", offset) + data[offset : end - 4])
        assert struct.unpack_from("<I", data, end - 4) == (crc,)
        yield offset, channel, kind, flags, timestamp, data[offset + 16 : offset + 16 + size]
        offset = end


def samples_of(body):
    """(sequence, time, publish, exposure, flags, missed, size, arrival, payload) of each sample."""
    *head, _, count, at = struct.unpack("<8q8BqII", body[-88:])
    columns = []
    for base, width in zip(head[:8], head[8:], strict=True):
        steps = (body[at + n * width : at + (n + 1) * width] for n in range(count))
        columns.append([base + int.from_bytes(step, "little") for step in steps])
        at += count * width
    start = 0
    for row in zip(*columns, strict=True):
        yield *row, body[start : start + row[6]]
        start += row[6]


def seal_is_right(data):
    return hashlib.sha256(data[:32] + bytes(32) + data[64:]).digest() == data[32:64]


def with_checksum(data, offset):
    """`data` with the checksum of the block at `offset` made right again."""
    (size,) = struct.unpack_from("<I", data, offset + 4)
    end = offset + (16 + size + 4 + 7) // 8 * 8
    crc = google_crc32c.value(struct.pack("<Q", offset) + bytes(data[offset : end - 4]))
    return bytes(data[: end - 4]) + struct.pack("<I", crc) + bytes(data[end:])
