"""A fingerprint of a channel's samples, for comparing two ends of a pipeline."""

import hashlib
import struct

_HEAD = struct.Struct("<3q")


class Digest:
    """SHA-256 over each sample's sequence, time and payload length (int64), and its payload."""

    def __init__(self) -> None:
        self.samples = 0
        self._hash = hashlib.sha256()

    def add(self, sequence: int, time_ns: int, payload: bytes | memoryview) -> None:
        self._hash.update(_HEAD.pack(sequence, time_ns, memoryview(payload).nbytes))
        self._hash.update(payload)
        self.samples += 1

    def hexdigest(self) -> str:
        return self._hash.hexdigest()
