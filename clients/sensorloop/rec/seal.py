"""The seal: the SHA-256 of a whole file, computed from the disk while the file is being written."""

import hashlib
import os
import threading

from sensorloop.errors import StorageError, file_errors
from sensorloop.rec.disk import Appender, aligned_buffer, bypass_cache
from sensorloop.rec.format import ALIGNMENT, SEAL

READ_BYTES = 4 << 20
IDLE_SECONDS = 0.05


class Sealer:
    """Reads behind an appender, and only while that has nothing waiting for the disk."""

    def __init__(self, appender: Appender) -> None:
        self._appender = appender
        with file_errors(appender.path):
            # By descriptor from here on, so that it is this file even if it is moved.
            self._reading = os.open(appender.path, os.O_RDONLY)
            self._writing = os.open(appender.path, os.O_WRONLY)
            bypass_cache(self._reading)
        self._hash = hashlib.sha256()
        self._hashed = 0
        self._buffer = aligned_buffer(READ_BYTES)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="sensorloop-seal", daemon=True)
        self._thread.start()

    def seal(self) -> None:
        """Hashes what is left of the finished file, and writes the seal."""
        self._stop.set()
        self._thread.join()
        with file_errors(self._appender.path):
            while self._hashed < self._appender.written:
                if not self._step():
                    raise StorageError(f"{self._appender.path} is shorter than what was written")
            os.pwrite(self._writing, self._hash.digest(), SEAL.start)
            os.fdatasync(self._writing)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        os.close(self._reading)
        os.close(self._writing)

    def _follow(self) -> None:
        try:
            while not self._stop.is_set():
                if self._appender.busy or not self._step():
                    self._stop.wait(IDLE_SECONDS)
        except OSError:
            # `seal` meets the same error, in a thread that can report it.
            return

    def _step(self) -> int:
        size = min(READ_BYTES, (self._appender.written - self._hashed) // ALIGNMENT * ALIGNMENT)
        size = size and os.preadv(self._reading, [self._buffer[:size]], self._hashed)
        self._hash.update(self._buffer[:size])
        self._hashed += size
        return size
