"""A FUSE folder with a file for each channel, whose read() blocks until the next sample is due."""

import ctypes
import ctypes.util
import errno
import itertools
import os
import shutil
import stat
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sensorloop.bus.connection import Connection
from sensorloop.bus.subscription import Subscription
from sensorloop.channel import as_patterns, matches
from sensorloop.errors import Error, InvalidError, file_errors
from sensorloop.extras import extra

PREFIX = "adas"
# How soon a blocked read notices a signal, or the end of its channel.
CHECK_SECONDS = 0.1
# How long readers get to close their files once they have been given the end.
CLOSE_SECONDS = 1.0
MAX_READERS, IDLE_THREADS = 1024, 10


def file_name(channel: str) -> str:
    """cam0 is adascam0, and front/image is adasfront%2Fimage."""
    return PREFIX + channel.replace("%", "%25").replace("/", "%2F")


class _Reader:
    """One open file. A read gives at most the rest of one sample."""

    def __init__(self, samples: Subscription, cancelled: Callable[[], bool]) -> None:
        self.samples, self._cancelled = samples, cancelled
        self._rest = memoryview(b"")
        self._lock = threading.Lock()

    def read(self, size: int, blocking: bool) -> bytes:
        with self._lock:
            # An empty payload would read as the end.
            while not self._rest:
                arrived = self.samples.wait(CHECK_SECONDS if blocking else 0)
                if arrived and (sample := next(self.samples, None)):
                    self._rest = sample.payload
                elif self.samples.ended:
                    return b""
                elif not blocking or self._cancelled():
                    raise OSError(errno.EINTR if blocking else errno.EAGAIN, "no sample yet")
            piece, self._rest = self._rest[:size], self._rest[size:]
            return bytes(piece)


class _Operations:
    """What libfuse calls, from several threads."""

    use_ns = True

    def __init__(
        self, loop: Connection, patterns: Sequence[str], ready: Callable[[], None]
    ) -> None:
        self._loop, self._patterns, self._ready = loop, patterns, ready
        self._readers: dict[int, _Reader] = {}
        self._handles = itertools.count(1)
        self._interrupted = ctypes.CDLL(ctypes.util.find_library("fuse3")).fuse_interrupted

    def init(self, path: str) -> None:
        self._ready()

    def getattr(self, path: str, handle: Any = None) -> dict[str, int]:
        if path != "/" and handle is None:
            self._channel(path)
        mode = stat.S_IFDIR | 0o500 if path == "/" else stat.S_IFREG | 0o400
        return {"st_mode": mode, "st_nlink": 1, "st_uid": os.getuid(), "st_gid": os.getgid()}

    def readdir(self, path: str, handle: Any) -> list[str]:
        return [".", "..", *sorted(self._files())]

    def open(self, path: str, file: Any) -> int:
        try:
            samples = self._loop.subscribe(self._channel(path))
        except Error as error:
            raise OSError(errno.EIO, str(error)) from None
        file.fh, file.direct_io, file.nonseekable = next(self._handles), 1, 1
        self._readers[file.fh] = _Reader(samples, self._interrupted)
        return 0

    def read(self, path: str, size: int, offset: int, file: Any) -> bytes:
        return self._readers[file.fh].read(size, blocking=not file.flags & os.O_NONBLOCK)

    def release(self, path: str, file: Any) -> int:
        self._readers.pop(file.fh).samples.close()
        return 0

    def end_reads(self) -> None:
        for reader in list(self._readers.values()):
            reader.samples.close()

    def _files(self) -> dict[str, str]:
        """A channel that is named in full has its file before it has a publisher."""
        named = [pattern for pattern in self._patterns if not set(pattern) & set("*?[")]
        try:
            present = [status.channel.name for status in self._loop.channels().channels]
        except Error as error:
            raise OSError(errno.EIO, str(error)) from None
        return {file_name(n): n for n in named + present if matches(n, self._patterns)}

    def _channel(self, path: str) -> str:
        if not (name := self._files().get(path[1:])):
            raise OSError(errno.ENOENT, "no such channel")
        return name


class Folder:
    """Mounted from entering to leaving."""

    def __init__(self, loop: Connection, path: Path, patterns: Sequence[str]) -> None:
        if not (ctypes.util.find_library("fuse3") and shutil.which("fusermount3")):
            raise Error("a folder of devices needs FUSE 3: on Debian, apt install fuse3")
        with extra("devices", "a folder of devices"):
            import mfusepy  # type: ignore[import-untyped]
        with file_errors(path):
            if any(path.iterdir()):
                raise InvalidError(f"{path} has to be an empty folder")
        self.path = path.absolute()
        self._mounted = threading.Event()
        self._operations = _Operations(loop, as_patterns(patterns), self._mounted.set)
        self._thread = threading.Thread(target=self._serve, args=(mfusepy,), daemon=True)

    def wait(self) -> None:
        """Until somebody else unmounts it."""
        self._thread.join()

    def __enter__(self) -> Self:
        self._thread.start()
        while not self._mounted.wait(CHECK_SECONDS):
            if not self._thread.is_alive():
                raise Error(f"cannot mount {self.path}; is /dev/fuse open to this user?")
        return self

    def __exit__(self, *_: object) -> None:
        self._operations.end_reads()
        subprocess.run(["fusermount3", "-u", "-z", "-q", "--", self.path], check=False)
        self._thread.join(CLOSE_SECONDS)

    def _serve(self, mfusepy: Any) -> None:
        options = {
            "foreground": True,
            "ro": True,
            "max_idle_threads": IDLE_THREADS,
            "fsname": "sensorloop",
        }
        if mfusepy.fuse_version_minor >= 12:
            # Each blocked read has a thread, and from this version on there are ten by default.
            options["max_threads"] = MAX_READERS
        with suppress(RuntimeError):
            mfusepy.FUSE(self._operations, str(self.path), raw_fi=True, **options)
