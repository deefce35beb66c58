"""The folder of recordings. A name reaches nothing outside it."""

import logging
import secrets
import shutil
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from sensorloop.drafts import sync_folder
from sensorloop.errors import ConflictError, Error, InvalidError, NotFoundError, file_errors
from sensorloop.job import checked_job_name
from sensorloop.rec.crash import close_after_crash, has_seal
from sensorloop.rec.describe import describe
from sensorloop.rec.disk import remove_if_empty
from sensorloop.rec.mapped import numbered_segments, segment_paths
from sensorloop.rec.recording import Recording
from sensorloop.services import gathered_folder, recording_folder
from sensorloop.v1 import recorder_pb2 as pb

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
# An empty file of this name says that a ring has written the folder's segments, and may drop them.
RING_LABEL = "ring"
# No recording's name starts so.
_DISCARDED = ".discarded-"


class Library:
    """Thread-safe."""

    def __init__(self, data_folder: Path) -> None:
        self._data_folder = data_folder
        self.root = recording_folder(data_folder, "")
        with file_errors(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
        self._briefs: dict[str, tuple[object, pb.RecordingInfo]] = {}

    def names(self) -> list[str]:
        with file_errors(self.root):
            folders = [path for path in self.root.iterdir() if not path.is_symlink()]
            return sorted(path.name for path in folders if path.is_dir() and _is_name(path.name))

    def create(self, name: str) -> Path:
        folder = self.root / checked_job_name(name, "recording")
        try:
            with file_errors(folder):
                folder.mkdir()
                sync_folder(self.root)
        except ConflictError:
            raise ConflictError(f"there is a recording {name!r} already, in {folder}") from None
        return folder

    def folder(self, name: str) -> Path:
        folder = self.root / checked_job_name(name, "recording")
        with file_errors(folder):
            if not folder.is_dir():
                raise NotFoundError(f"there is no recording {name!r}")
            if any(path.is_symlink() for path in (folder, *folder.glob("*.rec"))):
                raise InvalidError(f"{name} has a symbolic link, and those are not followed")
        return folder

    def describe(self, name: str) -> pb.RecordingInfo:
        with Recording(self.folder(name)) as recording:
            return describe(recording)

    def briefs(self, unopened: Container[str] = ()) -> list[pb.RecordingInfo]:
        """All recordings without details, oldest first. Only those that changed are opened.

        Of those that are to stay `unopened`, only the size is told.
        """
        briefs = {}
        for name in self.names():
            # It may be deleted, or a ring may drop a segment, while it is looked at.
            with suppress(OSError):
                briefs[name] = self._brief(name, name not in unopened)
        self._briefs = briefs
        found = [pb.RecordingInfo.FromString(b.SerializeToString()) for _, b in briefs.values()]
        return sorted(found, key=lambda info: (info.start_time_ns, info.name))

    def forget(self) -> None:
        """Has every recording opened again."""
        self._briefs = {}

    def written_ns(self, name: str) -> int:
        """When a file of the recording was last written."""
        with suppress(OSError, ValueError):
            return max(path.lstat().st_mtime_ns for path in (self.root / name).glob("*.rec"))
        return time.time_ns()

    def chunks(self, name: str) -> Iterator[pb.DownloadRecordingResponse]:
        """The files as far as they go now."""
        with file_errors(name), self._held(self.folder(name)) as folder:
            sizes = {path: path.stat().st_size for path in segment_paths(folder)}
            chunk = partial(pb.DownloadRecordingResponse, total_bytes=sum(sizes.values()))
            for path, left in sizes.items():
                with file_errors(path), path.open("rb", buffering=0) as file:
                    while data := file.read(min(left, CHUNK_BYTES)):
                        left -= len(data)
                        yield chunk(file=path.name, data=data)

    def discard(self, name: str) -> Path:
        """Takes a recording out of the library at one stroke. `purge` then frees its space."""
        discarded = self.root / f"{_DISCARDED}{secrets.token_hex(8)}"
        gathered = gathered_folder(self._data_folder, checked_job_name(name, "recording"))
        shutil.rmtree(gathered, ignore_errors=True)
        with file_errors(name):
            return self.folder(name).rename(discarded)

    def purge(self, discarded: Path) -> None:
        with file_errors(discarded):
            shutil.rmtree(discarded)

    def tidy(self) -> Iterator[Path]:
        """Finishes what a crash has left, and gives the files that now lack only their seal."""
        for discarded in self.root.glob(f"{_DISCARDED}*"):
            shutil.rmtree(discarded, ignore_errors=True)
        for name in self.names():
            with suppress(Error):
                yield from close_unfinished(self.folder(name))

    @contextmanager
    def _held(self, folder: Path) -> Iterator[Path]:
        """A folder of the same segments, from which no ring drops any."""
        if not (folder / RING_LABEL).exists():
            yield folder
            return
        paths = segment_paths(folder)
        with tempfile.TemporaryDirectory(prefix=_DISCARDED, dir=self.root) as links:
            with suppress(FileNotFoundError):
                for path in reversed(paths):
                    Path(links, path.name).hardlink_to(path)
            yield Path(links)

    def _brief(self, name: str, opened: bool) -> tuple[object, pb.RecordingInfo]:
        folder = self.root / name
        stats = [path.lstat() for path in sorted(folder.glob("*.rec"))]
        state = [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
        # A seal changes no size, and may come within one tick of the file system's clock.
        if (known := self._briefs.get(name)) and known[0] == state and known[1].sealed:
            return known
        size, started_ns = sum(stat.st_size for stat in stats), folder.stat().st_mtime_ns
        info = pb.RecordingInfo(name=name, start_time_ns=started_ns, size=size, segments=len(stats))
        if opened:
            try:
                with Recording(self.folder(name)) as recording:
                    info = describe(recording, details=False)
            except Error as error:
                info.problem = str(error)
        return state, info


def close_unfinished(folder: Path) -> Iterator[Path]:
    """Closes each segment that has no seal and no writer, and gives it."""
    for path in numbered_segments(folder):
        try:
            with file_errors(path):
                if not (has_seal(path) or remove_if_empty(path)):
                    close_after_crash(path)
                    yield path
        except ConflictError:
            continue
        except Error as error:
            log.error("cannot be sealed: %s", error)


def _is_name(name: str) -> bool:
    with suppress(InvalidError):
        return bool(checked_job_name(name))
    return False
