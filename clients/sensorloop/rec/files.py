"""The files of one writer, one after the other, and how much of them is on the disk."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sensorloop.drafts import sync_folder
from sensorloop.errors import ConflictError, Error, InvalidError, StorageError, file_errors
from sensorloop.rec.disk import Appender, Buffers, open_alone, remove_if_empty
from sensorloop.rec.file_builder import FileBuilder, Identity
from sensorloop.rec.format import Neighbour
from sensorloop.rec.mapped import numbered_segments, rec_files, segment_path
from sensorloop.rec.seal import Sealer
from sensorloop.rec.segment import Segment

# Told of each new file, and given what is done when that has been closed.
Listener = Callable[[Path, Future[None]], None]


@dataclass(frozen=True)
class Plan:
    """`Writer` explains the fields."""

    seal: bool
    compress: bool
    key: bytes | None
    segment_bytes: float | None
    segment_seconds: float | None
    min_free_bytes: int | None

    def __post_init__(self) -> None:
        for name, least in ("segment_bytes", 1), ("segment_seconds", 0.001), ("min_free_bytes", 0):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= least):
                raise InvalidError(f"{name} is a number from {least} on, not {value!r:.60}")

    @property
    def segmented(self) -> bool:
        return bool(self.segment_bytes or self.segment_seconds)


def prepare(
    path: Path, plan: Plan, overwrite: bool, append: bool
) -> tuple[Identity, Segment | None]:
    """Makes way for a writer. Gives the place of its first file, and the segment before that."""
    with file_errors(path):
        if not plan.segmented:
            if append:
                raise InvalidError("append adds segments; give segment_bytes or segment_seconds")
            if overwrite:
                # Never truncated: a reader may have it mapped.
                path.unlink(missing_ok=True)
            return Identity(), None
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)
        earlier = numbered_segments(path)
        if not append:
            if set(rec_files(path)).difference(earlier if overwrite else ()):
                raise ConflictError(f"{path} holds a recording already")
            while earlier:
                earlier.pop().unlink()
    if earlier and remove_if_empty(earlier[-1]):
        earlier.pop()
    number = int(earlier[-1].stem) + 1 if earlier else 0
    for file in reversed(earlier):
        try:
            last = Segment(file, plan.key)
        except Error:
            continue
        if not last.closed:
            with suppress(StorageError):
                # Raises if its writer is still at work.
                os.close(open_alone(file))
        if last.header:
            return Identity(recording_id=last.header.recording_id, segment=number), last
    return Identity(segment=number), None


class Files:
    """Not thread-safe. A file is closed and sealed by other threads, which nobody waits for."""

    def __init__(self, path: Path, plan: Plan, first: Identity, listener: Listener | None) -> None:
        self._path, self._plan, self._listener = path, plan, listener
        self._buffers = Buffers()
        self.sealer = Sealer() if plan.seal else None
        self.durable = 0
        """The highest count whose `flush` is done, as are all before it."""
        self._syncs: deque[tuple[Future[None], int]] = deque()
        self._seals: deque[Future[None]] = deque()
        self._pruning = threading.Lock()
        self._earlier_bytes = 0
        try:
            self.current = self._open(first)
        except BaseException:
            if self.sealer:
                self.sealer.close()
            raise

    @property
    def written_bytes(self) -> int:
        return self._earlier_bytes + self.current.out.size

    def full(self, size: int) -> bool:
        """Whether `size` more bytes belong in the next segment."""
        plan = self._plan
        aged = time.monotonic() - self._opened >= (plan.segment_seconds or math.inf)
        return aged or self.current.out.size + size > (plan.segment_bytes or math.inf)

    def rotate(self, sync_source: str, count: int) -> None:
        """If this raises, the current file is still open."""
        last, header = self.current, self.current.header
        self.current = self._open(Identity(sync_source, header.recording_id, header.segment + 1))
        self._syncs.append((self._finish(last, Neighbour.NEXT), count))
        self._earlier_bytes += last.out.size

    def flush(self, count: int) -> None:
        self._syncs.append((self.current.flush(), count))

    def finish(self, count: int, abandon_seal: bool = False) -> None:
        self._syncs.append((self._finish(self.current, 0), count))
        if self.sealer:
            self.sealer.close(abandon_seal)

    def outstanding(self, seals: bool = False) -> list[Future[None]]:
        """What has yet to be done, or has failed. Any thread may ask."""
        with self._pruning:
            while self._syncs and _succeeded(self._syncs[0][0]):
                self.durable = self._syncs.popleft()[1]
            while self._seals and _succeeded(self._seals[0]):
                self._seals.popleft()
            return [done for done, _ in self._syncs.copy()] + list(self._seals.copy()) * seals

    def _finish(self, file: FileBuilder, neighbours: int) -> Future[None]:
        neighbours |= Neighbour.PREVIOUS if file.header.segment else 0
        # A listener, such as a ring, keeps only some of the segments.
        return file.finish(0 if self._listener else neighbours)

    def _open(self, identity: Identity) -> FileBuilder:
        plan = self._plan
        path = segment_path(self._path, identity.segment) if plan.segmented else self._path
        out = Appender(path, self._buffers, plan.min_free_bytes)
        try:
            out.reserve(0)
            if self._listener:
                self._listener(path, out.closed)
            if self.sealer:
                self._seals.append(self.sealer.follow(out))
        except BaseException:
            out.close()
            path.unlink(missing_ok=True)
            raise
        self._opened = time.monotonic()
        return FileBuilder(out, identity, plan.compress, plan.key)


def _succeeded(work: Future[None]) -> bool:
    return work.done() and not work.exception()
