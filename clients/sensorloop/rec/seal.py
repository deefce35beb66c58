"""The seal: the SHA-256 of a whole file, computed from the disk, behind whoever writes it."""

import hashlib
import itertools
import os
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from sensorloop.errors import StorageError, UnavailableError, file_errors
from sensorloop.rec import disk
from sensorloop.rec.disk import Appender
from sensorloop.rec.format import ALIGNMENT, SEAL
from sensorloop.rec.threads import Worker

READ_BYTES = 4 << 20
IDLE_SECONDS = 0.05
# It looks this often whether the writers still need the disk, and takes one read after so many.
YIELD_SECONDS, MOST_YIELDS = 0.002, 50


class Sealer:
    """Seals one file after the other, and yields to the writers of this process."""

    def __init__(self) -> None:
        # One hashes a buffer while the other reads the next.
        self._worker, self._reader = Worker("seal"), Worker("seal-read")
        for worker in self._worker, self._reader:
            worker.submit(_give_up_priority)
        self._buffers = [disk.aligned_buffer(READ_BYTES) for _ in range(2)]
        self._queued: dict[object, Appender | int] = {}
        self._hashed = 0
        self._abandoned = threading.Event()

    @property
    def backlog(self) -> int:
        """The bytes that are on the disk and have yet to be hashed."""
        files = self._queued.copy().values()
        return max(0, sum(f if isinstance(f, int) else f.written for f in files) - self._hashed)

    def follow(self, appender: Appender) -> Future[None]:
        """Hashes a file while it grows, and seals it when it has been closed."""
        with file_errors(appender.path):
            # It stays this file if it is moved, and stays locked until it has its seal.
            fd = os.dup(appender.fd)
        self._queued[appender] = appender
        return self._worker.submit(partial(self._seal, appender, appender.path, fd, appender))

    def add(self, path: Path) -> Future[None]:
        """Seals a file that is closed, unless it has a seal by its turn."""
        ticket = object()
        with file_errors(path):
            self._queued[ticket] = path.stat().st_size
        return self._worker.submit(partial(self._seal, ticket, path, None, None))

    def close(self, abandon: bool = False) -> None:
        """Returns at once. The files that it has are sealed all the same, unless `abandon`."""
        if abandon:
            self._abandoned.set()
        self._worker.submit(self._reader.close)
        self._worker.submit(self._buffers.clear)
        self._worker.close()

    def _seal(self, ticket: object, path: Path, fd: int | None, source: Appender | None) -> None:
        try:
            fd = disk.open_alone(path) if fd is None else fd
            with file_errors(path):
                if source or not any(os.pread(fd, SEAL.stop, 0)[SEAL]):
                    disk.bypass_cache(fd)
                    digest = self._digest(path, fd, source)
                    disk.bypass_cache(fd, False)
                    os.pwrite(fd, digest, SEAL.start)
                    os.fdatasync(fd)
        finally:
            del self._queued[ticket]
            self._hashed = 0
            if fd is not None:
                os.close(fd)

    def _digest(self, path: Path, fd: int, source: Appender | None) -> bytes:
        digest, buffers = hashlib.sha256(), itertools.cycle(self._buffers)
        data = self._read(path, fd, source, next(buffers))
        while data:
            ahead = self._reader.submit(partial(self._read, path, fd, source, next(buffers)))
            digest.update(data)
            data = ahead.result()
        return digest.digest()

    def _read(self, path: Path, fd: int, source: Appender | None, buffer: memoryview) -> memoryview:
        """The next part of the file, once that is there. Empty at its end."""
        while not self._abandoned.is_set():
            complete = source is None or source.closed.done()
            size = source.written if source else os.fstat(fd).st_size
            if source:
                source.check()
            if step := min(READ_BYTES, size - self._hashed) // ALIGNMENT * ALIGNMENT:
                self._yield()
                if os.preadv(fd, [buffer[:step]], self._hashed) < step:
                    raise StorageError(f"{path} is shorter than what was written")
                self._hashed += step
                return buffer[:step]
            if source and not complete:
                wait([source.closed], IDLE_SECONDS)
            elif size > self._hashed:
                raise StorageError(f"{path} was not closed, and cannot be sealed")
            else:
                return buffer[:0]
        raise UnavailableError(f"{path} has no seal yet")

    def _yield(self) -> None:
        for _ in range(MOST_YIELDS):
            if not disk.busy() or self._abandoned.wait(YIELD_SECONDS):
                return


def _give_up_priority() -> None:
    """A recorder may run in real time. This thread must not."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
