"""A FUSE folder with a file for each channel, whose read() blocks until the next sample is due."""

import ctypes
import ctypes.util
import errno
import itertools
import os
import stat
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sensorloop.bus.connection import Connection
from sensorloop.bus.subscription import Subscription
from sensorloop.channel import as_patterns, matches
from sensorloop.errors import Error, InvalidError
from sensorloop.extras import extra

PREFIX = "adas"
# How soon a blocked read notices a signal, or the end of its channel.
CHECK_SECONDS = 0.1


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
                if self.samples.wait(CHECK_SECONDS if blocking else 0):
                    self._rest = next(self.samples).payload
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


def mount(
    loop: Connection, folder: Path, patterns: Sequence[str], ready: Callable[[], None]
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP, or until the folder is unmounted."""
    if not ctypes.util.find_library("fuse3"):
        raise Error("a folder of devices needs libfuse 3: on Debian, apt install fuse3")
    with extra("devices", "a folder of devices"):
        import mfusepy  # type: ignore[import-untyped]
    if not folder.is_dir() or any(folder.iterdir()):
        raise InvalidError(f"{folder} has to be an empty folder")
    operations = _Operations(loop, as_patterns(patterns), ready)
    try:
        mfusepy.FUSE(
            operations,
            str(folder.absolute()),
            raw_fi=True,
            foreground=True,
            ro=True,
            auto_unmount=True,
            fsname="sensorloop",
        )
    except RuntimeError:
        raise Error(f"cannot mount {folder}; is /dev/fuse there, and open to this user?") from None
