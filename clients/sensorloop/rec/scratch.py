"""Holding the blocks that overlap in time, in bounded memory however many they are."""

import mmap
import os
import tempfile
import weakref

import numpy as np

from sensorloop.batch import Batch
from sensorloop.errors import file_errors

MAX_HELD_BYTES = 64 << 20
LEAST_FILE_BYTES = 64 << 20


class Holder:
    """Counts what batches take in memory, and moves those past a limit to a scratch file.

    The file has no name, and is mapped: the kernel keeps as much of it in memory as it can spare.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._held = 0
        self._file: _ScratchFile | None = None

    def take(self, number: int, batch: Batch) -> Batch:
        # Payloads that were not decompressed or decrypted lie in their own file.
        mapped = isinstance(batch.data.obj, mmap.mmap)
        size = batch.rows.nbytes + len(batch.data) * (not mapped)
        if self._held < MAX_HELD_BYTES:
            self._sizes[number] = size
            self._held += size
            return batch
        rows = np.frombuffer(self._store(batch.rows.tobytes()), np.int64).reshape(batch.rows.shape)
        data = batch.data if mapped else self._store(batch.data).toreadonly()
        return Batch(batch.channel, rows, data)

    def release(self, number: int) -> None:
        self._held -= self._sizes.pop(number, 0)

    def _store(self, data: bytes | memoryview) -> memoryview:
        with file_errors(f"a scratch file in {tempfile.gettempdir()}"):
            if not self._file or self._file.room < len(data):
                # Ever larger, as each takes a descriptor until its last sample has gone.
                size = max(LEAST_FILE_BYTES, len(data), 2 * self._file.size if self._file else 0)
                self._file = _ScratchFile(size)
            return self._file.append(data)


class _ScratchFile:
    def __init__(self, size: int) -> None:
        self.size = self.room = size + -size % 8
        with tempfile.TemporaryFile() as file:
            self._fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._fd)
        os.ftruncate(self._fd, self.size)
        self._mapped = memoryview(mmap.mmap(self._fd, self.size))

    def append(self, data: bytes | memoryview) -> memoryview:
        start = self.size - self.room
        if len(data):
            # Or a full disk would be a signal, and not an error.
            os.posix_fallocate(self._fd, start, len(data))
        place = self._mapped[start : start + len(data)]
        place[:] = data
        self.room -= len(data) + -len(data) % 8
        return place
