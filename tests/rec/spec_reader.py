"""A second reader, which follows docs/adas-rec.md and shares no code with the product's."""

import hashlib
import hmac
import struct

import google_crc32c
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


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


def rows_of(body):
    """(sequence, time, publish, exposure, flags, missed, size, arrival) of each sample."""
    *head, _, count, _ = struct.unpack("<8q8BqII", body[-88:])
    at, columns = stored_length(body), []
    for base, width in zip(head[:8], head[8:], strict=True):
        steps = (body[at + n * width : at + (n + 1) * width] for n in range(count))
        columns.append([base + int.from_bytes(step, "little") for step in steps])
        at += count * width
    return list(zip(*columns, strict=True))


def stored_length(body):
    return len(body) - 88 - sum(body[-24:-16]) * int.from_bytes(body[-8:-4], "little")


def samples_of(body, payloads=None):
    """Each sample's row, and its payload."""
    start, payloads = 0, body if payloads is None else payloads
    for row in rows_of(body):
        yield *row, payloads[start : start + row[6]]
        start += row[6]


def content_of(data, block, key):
    """The payloads of a SAMPLES block, or the body of another, decrypted and decompressed."""
    offset, _, kind, flags, _, body = block
    content = body[: stored_length(body)] if kind == 1 else body
    if flags & 2:
        secret = hmac.digest(data[104:136], key, "sha256")
        file_key = hmac.digest(secret, b"ADAS-REC\1", "sha256")
        assert hmac.digest(secret, file_key + b"ADAS-REC\2", "sha256")[:16] == data[136:152]
        associated = data[offset : offset + 16] + body[len(content) :]
        content = AESGCM(file_key).decrypt(struct.pack("<Q4x", offset), content, associated)
    return zstandard.decompress(content) if flags & 1 else content


def seal_is_right(data):
    return hashlib.sha256(data[:32] + bytes(32) + data[64:]).digest() == data[32:64]


def with_checksum(data, offset):
    """`data` with the checksum of the block at `offset` made right again."""
    (size,) = struct.unpack_from("<I", data, offset + 4)
    end = offset + (16 + size + 4 + 7) // 8 * 8
    crc = google_crc32c.value(struct.pack("<Q", offset) + bytes(data[offset : end - 4]))
    return bytes(data[: end - 4]) + struct.pack("<I", crc) + bytes(data[end:])
