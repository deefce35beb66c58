"""Decompressing chunks and whole files, as far as they go."""

import bz2
import gzip
import io
import lzma
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import lz4.frame
import zstandard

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
    b"BZh9": "bz2",
}

_PIECE_BYTES = 256 << 10
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "xz": lzma.open,
    "bz2": bz2.open,
    "lz4": lz4.frame.open,
    "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}
_contexts = threading.local()


def pieces(method: str, file: IO[bytes]) -> Iterator[bytes]:
    """Raises one of `FAULTS` where the stream is damaged or, except for zstd, cut off."""
    stream = _OPENERS[method](file)
    while piece := stream.read1(_PIECE_BYTES):
        yield piece


def decompressed(method: str, data: memoryview, size: int) -> bytes | memoryview | None:
    """A chunk that declares its `size`; None if it is damaged."""
    if method in ("", "none"):
        return data
    if size <= MAX_CHUNK_BYTES:
        with suppress(*FAULTS):
            if method == "zstd" and zstandard.frame_content_size(data) in (size, -1):
                if not hasattr(_contexts, "zstd"):
                    _contexts.zstd = zstandard.ZstdDecompressor()
                content = _contexts.zstd.decompress(data, max_output_size=size)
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
