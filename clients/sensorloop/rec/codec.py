"""Compression and encryption of a block's content.

Both libraries are imported by the first block that needs them: most programs need neither.
"""

import hmac
import os
import struct
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sensorloop.errors import Error, WrongKeyError
from sensorloop.rec.format import BLOCK, MAX_CONTENT_BYTES, Block, BlockFlag, Entry, Header
from sensorloop.rec.keys import load_key

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from zstandard import ZstdCompressor

AES_256_GCM = 1
SALT_BYTES = 32
# It uses threads only for large payloads.
ZSTD_LEVEL, ZSTD_THREADS = 1, 4
_TAG_BYTES = 16
# No offset of a file is written twice, and each file has its own key, so no nonce is used twice.
_NONCE = struct.Struct("<Q4x")
_COMPRESSED, _ENCRYPTED = int(BlockFlag.COMPRESSED), int(BlockFlag.ENCRYPTED)

Data = bytes | memoryview


def derive(key: bytes, salt: bytes) -> tuple["AESGCM", bytes]:
    """One file's cipher, and the check by which a wrong key is told from damage."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    derived = HKDF(SHA256(), 48, salt, b"ADAS-REC").derive(key)
    return AESGCM(derived[:32]), derived[32:]


class Packer:
    """For one file and one thread at a time."""

    def __init__(self, compress: bool, cipher: "AESGCM | None") -> None:
        self._compress, self._cipher = compress, cipher

    def pack(self, entry: Entry, content: Data, clear: bytes = b"") -> tuple[Entry, Data]:
        """The entry with its flags, and what stands for `content` before `clear` in the body."""
        if self._compress and len(packed := self._compressor.compress(content)) < len(content):
            entry, content = entry._replace(flags=entry.flags | _COMPRESSED), packed
        if self._cipher:
            entry = entry._replace(flags=entry.flags | _ENCRYPTED)
            size = len(content) + _TAG_BYTES + len(clear)
            head = BLOCK.pack(entry.channel, entry.type, entry.flags, size, entry.min_time_ns)
            content = self._cipher.encrypt(_NONCE.pack(entry.offset), content, head + clear)
        return entry, content

    @cached_property
    def _compressor(self) -> "ZstdCompressor":
        from zstandard import ZstdCompressor

        return ZstdCompressor(ZSTD_LEVEL, threads=min(ZSTD_THREADS, len(os.sched_getaffinity(0))))


class Opener:
    """For one file. Without a `key`, it asks the environment when it first needs one."""

    def __init__(self, path: Path, header: Header, key: bytes | None) -> None:
        self._path, self._header, self._key = path, header, key
        self._cipher: AESGCM | None = None

    def check_key(self) -> "AESGCM":
        if self._cipher:
            return self._cipher
        if self._header.cipher != AES_256_GCM:
            raise WrongKeyError(f"{self._path} uses cipher {self._header.cipher}, an unknown one")
        try:
            cipher, check = derive(self._key or load_key(), self._header.salt)
        except Error as error:
            raise WrongKeyError(f"{self._path} is encrypted; {error}") from None
        if not hmac.compare_digest(check, self._header.key_check):
            raise WrongKeyError(f"wrong key: {self._path} was encrypted with another one")
        self._cipher = cipher
        return cipher

    def content(self, block: Block, stored_bytes: int | None = None) -> memoryview:
        """What the first `stored_bytes` of the body stand for. Raises `ValueError` if nothing."""
        content = block.body[:stored_bytes]
        if bool(block.flags & _ENCRYPTED) != self._header.encrypted:
            raise ValueError("it is not encrypted as its file's header says")
        if block.flags & _ENCRYPTED:
            content = self._decrypted(block, content)
        return decompressed(content) if block.flags & _COMPRESSED else content

    def _decrypted(self, block: Block, content: memoryview) -> memoryview:
        from cryptography.exceptions import InvalidTag

        head = BLOCK.pack(block.channel, block.type, block.flags, len(block.body), block.time_ns)
        cipher, associated = self.check_key(), head + block.body[len(content) :]
        try:
            return memoryview(cipher.decrypt(_NONCE.pack(block.offset), content, associated))
        except InvalidTag:
            raise ValueError("it was changed after it was encrypted") from None


def decompressed(frame: bytes | memoryview, most_bytes: int = MAX_CONTENT_BYTES) -> memoryview:
    """Of one zstd frame that states its size. Any other raises `ValueError`."""
    import zstandard

    try:
        # The size that the frame declares is what gets allocated, so it is checked first.
        if not 0 <= (size := zstandard.frame_content_size(frame)) <= most_bytes:
            raise ValueError(f"it declares {size} bytes; the limit is {most_bytes}")
        return memoryview(zstandard.ZstdDecompressor().decompress(frame))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
