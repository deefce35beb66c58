"""Appending to a file at the disk's speed: large aligned writes, on a thread of their own."""

import errno
import fcntl
import mmap
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from sensorloop.drafts import sync_folder
from sensorloop.errors import ConflictError, Error, StorageError, file_errors
from sensorloop.rec.format import ALIGNMENT
from sensorloop.rec.space import Reservation
from sensorloop.rec.threads import Worker

BUFFER_BYTES = 8 << 20
BUFFERS = 6
_COPY_WITHOUT_GIL_BYTES = 64 << 10

# An item for each buffer of this process that has yet to be written.
_unwritten: list[None] = []
os.register_at_fork(after_in_child=_unwritten.clear)


def busy() -> bool:
    """Whether any writer of this process has to wait for the disk."""
    return len(_unwritten) > 1


def bypass_cache(fd: int, direct: bool = True) -> bool:
    """Turns direct I/O on or off. False where the file system has none."""
    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def aligned_buffer(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # The kernel pins a buffer for each write, page by page.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def open_alone(path: Path, flags: int = 0) -> int:
    """A descriptor to read and write, with the lock that says that someone is at work on a file."""
    with file_errors(path):
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise ConflictError(f"{path} is being written") from None
    except OSError:
        # Some network file systems have no locks.
        pass
    return fd


def remove_if_empty(path: Path) -> bool:
    """For a file whose writer died before its first flush."""
    with file_errors(path):
        if path.stat().st_size:
            return False
        os.close(open_alone(path))
        path.unlink()
        return True


class Buffers(queue.LifoQueue[memoryview]):
    """All the memory between a writer and the disk. A slow writer keeps using the same one.

    Writing payloads from where they lie would spare a copy, but their small, scattered pages halve
    the disk's speed.
    """

    def __init__(self) -> None:
        super().__init__()
        for _ in range(BUFFERS):
            self.put(aligned_buffer(BUFFER_BYTES))


class Appender:
    """One thread at a time appends; it waits when all buffers are full, and never for a sync.

    After an error nothing more is written, so the file stays a prefix of what was appended.
    """

    def __init__(
        self, path: Path, buffers: Buffers, floor: int | None = None, fd: int | None = None
    ) -> None:
        """Makes a new file, or takes over the `fd` of one whose length is aligned."""
        self.path = path
        self.fd = open_alone(path, os.O_CREAT | os.O_EXCL) if fd is None else fd
        with file_errors(path):
            self.direct = bypass_cache(self.fd)
            self.size = os.fstat(self.fd).st_size
        """The bytes appended."""
        self.written = self._synced = self.size
        """The bytes that the file has."""
        self.error: StorageError | None = None
        self.closed: Future[None] = Future()
        """Done when all is on the disk and the descriptor is closed."""
        self._space = Reservation(path, self.fd, floor)
        self._free = buffers
        self._buffer: memoryview | None = None
        self._filled = 0
        self._named = False
        self._writes, self._syncs = Worker("write"), Worker("sync")

    def reserve(self, size: int) -> None:
        """Raises unless there is room for `size` more bytes."""
        self._space.extend_to(self.size + size)

    def append(self, data: bytes | memoryview) -> None:
        end = self._filled + len(data)
        if self._buffer and end < BUFFER_BYTES and len(data) < _COPY_WITHOUT_GIL_BYTES:
            self._buffer[self._filled : end] = data
            self._filled, self.size = end, self.size + len(data)
            return
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            self._buffer = self._buffer or self._free.get()
            size = min(len(rest), BUFFER_BYTES - self._filled)
            np.frombuffer(self._buffer, np.uint8, size, self._filled)[:] = rest[:size]
            rest = rest[size:]
            self._filled += size
            self.size += size
            if self._filled == BUFFER_BYTES:
                self._hand_over()

    def sync(self) -> Future[None]:
        """Done when all that was appended is on the disk. `size` must be aligned."""
        assert self.size % ALIGNMENT == 0
        return self._when_written(partial(self._sync, self.size), Future())

    def close(self) -> Future[None]:
        """Returns at once. Whatever lies past the last aligned size is dropped."""
        self._filled -= self._filled % ALIGNMENT
        self._when_written(self._close, self.closed)
        self._writes.submit(self._syncs.close)
        self._writes.close()
        return self.closed

    def free_buffers(self) -> None:
        """For when this file, and each other that shares them, has been closed."""
        self._free.queue.clear()

    def check(self) -> None:
        if self.error:
            raise StorageError(str(self.error))

    def _hand_over(self) -> None:
        if self._buffer:
            _unwritten.append(None)
            self._writes.submit(partial(self._write, self._buffer, self._filled))
            self._buffer, self._filled = None, 0

    def _when_written(self, work: Callable[[], None], done: Future[None]) -> Future[None]:
        def run() -> None:
            self._attempt(work)
            if self.error:
                done.set_exception(self.error)
            else:
                done.set_result(None)

        self._hand_over()
        self._writes.submit(partial(self._syncs.submit, run))
        return done

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            with file_errors(self.path):
                work()
        except Error as error:
            self.error = self.error or StorageError(str(error))

    def _write(self, buffer: memoryview, size: int) -> None:
        def write() -> None:
            data = buffer[:size]
            while data and not self.error:
                count = os.pwrite(self.fd, data, self.written)
                data = data[count:]
                self.written += count

        self._attempt(write)
        _unwritten.pop()
        self._free.put(buffer)

    def _sync(self, size: int) -> None:
        # After a slow sync, one more serves all that have queued up. One that follows a failed
        # sync would succeed, though the data is lost.
        if size > self._synced and not self.error:
            written = self.written
            os.fdatasync(self.fd)
            if not self._named:
                sync_folder(self.path.parent)
            self._synced, self._named = written, True

    def _close(self) -> None:
        try:
            self._sync(self.written)
            with suppress(OSError):
                self._space.release()
        finally:
            os.close(self.fd)
