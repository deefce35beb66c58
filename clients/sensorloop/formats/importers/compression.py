"""Decompressing chunks and whole files, as far as they go."""

import bz2
import gzip
import io
import lzma
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

import lz4.frame
import zstandard

from sensorloop.encodings import MAX_PAYLOAD_BYTES

MAX_CHUNK_BYTES = 1 << 30
FAULTS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    lzma.LZMAError,
    zlib.error,
    zstandard.ZstdError,
)
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAGICS = {
    b"\x1f\x8b\x08": "gz",
    b"\xfd7zXZ\0": "xz",
    ZSTD_MAGIC: "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}

_PIECE_BYTES = 256 << 10
# zstd makes at most 64 MiB of so much.
_ZSTD_INPUT_BYTES = 2 << 10
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "xz": lzma.open,
    "bz2": bz2.open,
    "lz4": lz4.frame.open,
}
_contexts = threading.local()


def pieces(method: str, file: IO[bytes]) -> Iterator[bytes]:
    """Raises one of `FAULTS` where the stream is damaged or cut off."""
    if method == "zstd":
        return filter(None, _zstd_pieces(file))
    return iter(partial(_OPENERS[method](file).read1, _PIECE_BYTES), b"")


def _zstd_pieces(file: IO[bytes]) -> Iterator[bytes]:
    """Its own stream reader takes a cut for the end."""
    context, frame = zstandard.ZstdDecompressor(), None
    while data := file.read(_ZSTD_INPUT_BYTES):
        while data:
            frame = frame or context.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError


def unpacked_payload(data: memoryview) -> bytes | memoryview | None:
    """A message that may be compressed with zstd; None if it is damaged."""
    if data[:4] != ZSTD_MAGIC:
        return data
    with suppress(*FAULTS):
        if zstandard.frame_content_size(data) <= MAX_PAYLOAD_BYTES:
            return _zstd().decompress(data, max_output_size=MAX_PAYLOAD_BYTES)
    return None


def _zstd() -> zstandard.ZstdDecompressor:
    """This thread's."""
    context: zstandard.ZstdDecompressor = (
        vars(_contexts).get("zstd") or zstandard.ZstdDecompressor()
    )
    _contexts.zstd = context
    return context


def decompressed(method: str, data: memoryview, size: int) -> bytes | memoryview | None:
    """A chunk that declares its `size`; None if it is damaged."""
    if method in ("", "none"):
        return data
    if size <= MAX_CHUNK_BYTES:
        with suppress(*FAULTS):
            if method == "zstd" and zstandard.frame_content_size(data) in (size, -1):
                content: bytes | memoryview = _zstd().decompress(data, max_output_size=size)
            elif method == "lz4":
                content = lz4.frame.LZ4FrameDecompressor().decompress(data, size + 1)
            else:
                content = salvaged(method, data, size)
            return bytes(content) if len(content) == size else None
    return None


def salvaged(method: str, data: memoryview, most: int = MAX_CHUNK_BYTES) -> bytes | memoryview:
    """What can be had of a chunk that may be cut off."""
    if method in ("", "none"):
        return data
    found = io.BytesIO()
    with suppress(*FAULTS):
        for piece in pieces(method, io.BytesIO(data[:MAX_CHUNK_BYTES])):
            found.write(piece)
            if found.tell() > most:
                break
    return found.getvalue()
