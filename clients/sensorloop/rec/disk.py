"""Appending to a file at the disk's speed: large aligned writes, on a thread of their own."""

import errno
import fcntl
import mmap
import os
import queue
import threading
from pathlib import Path

import numpy as np

from sensorloop.errors import Error, file_errors
from sensorloop.rec.format import ALIGNMENT

BUFFER_BYTES = 8 << 20
BUFFERS = 6
_COPY_WITHOUT_GIL_BYTES = 64 << 10


def bypass_cache(fd: int) -> None:
    """Turns direct I/O on, where the file system has it."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise


def aligned_buffer(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return memoryview(memory)


class Appender:
    """A new file. One thread at a time appends; it waits when all buffers are full.

    After an error nothing more is written, so the file stays a prefix of what was appended.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """The bytes appended."""
        self.written = 0
        """The bytes that the file has."""
        self.error: Error | None = None
        with file_errors(path):
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            bypass_cache(self._fd)
        # Last in, first out: a slow writer keeps using the same few pages.
        self._free: queue.LifoQueue[memoryview] = queue.LifoQueue()
        for _ in range(BUFFERS):
            self._free.put(aligned_buffer(BUFFER_BYTES))
        self._buffer, self._filled = self._free.get(), 0
        self._work: queue.SimpleQueue[tuple[memoryview, int, threading.Event | None] | None]
        self._work = queue.SimpleQueue()
        self._named = False
        self._thread = threading.Thread(target=self._run, name="sensorloop-disk", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        """Whether buffers are waiting for the disk."""
        return not self._work.empty()

    def append(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            size = min(len(rest), BUFFER_BYTES - self._filled)
            target = self._buffer[self._filled : self._filled + size]
            if size < _COPY_WITHOUT_GIL_BYTES:
                target[:] = rest[:size]
            else:
                np.frombuffer(target, np.uint8)[:] = np.frombuffer(rest, np.uint8, size)
            rest = rest[size:]
            self._filled += size
            self.size += size
            if self._filled == BUFFER_BYTES:
                self._hand_over(None)

    def sync(self) -> threading.Event:
        """An event that is set when all is on the disk, or `error` is. `size` must be aligned."""
        assert self.size % ALIGNMENT == 0
        done = threading.Event()
        self._hand_over(done)
        return done

    def check(self) -> None:
        if self.error:
            raise self.error

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()
        os.close(self._fd)
        del self._free, self._buffer

    def _hand_over(self, synced: threading.Event | None) -> None:
        self._work.put((self._buffer, self._filled, synced))
        self._buffer, self._filled = self._free.get(), 0

    def _run(self) -> None:
        while work := self._work.get():
            buffer, size, synced = work
            try:
                with file_errors(self.path):
                    if not self.error:
                        self._write(buffer[:size], synced is not None)
            except Error as error:
                self.error = error
            self._free.put(buffer)
            if synced:
                synced.set()

    def _write(self, data: memoryview, sync: bool) -> None:
        while data:
            size = os.pwrite(self._fd, data, self.written)
            data = data[size:]
            self.written += size
        if sync:
            os.fdatasync(self._fd)
        if sync and not self._named:
            # The file's name has to survive a loss of power too.
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            self._named = True
