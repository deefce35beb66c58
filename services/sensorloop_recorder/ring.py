"""A recording that keeps only its recent past, in short segments, and saves that at an event.

Saving gives the segments a second name in a new recording, so it copies nothing, and what it has
saved is safe from the moment of the event.
"""

import itertools
import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from sensorloop.drafts import sync_folder
from sensorloop.errors import ConflictError, InvalidError, StorageError, file_errors
from sensorloop.rec.mapped import numbered_segments
from sensorloop.rec.seal import Sealer
from sensorloop.v1.recorder_pb2 import RecordJob
from sensorloop_recorder.library import RING_LABEL, Library

log = logging.getLogger(__name__)

MAX_SECONDS = 86_400
MAX_NAME_LENGTH = 100
# A segment is a tenth of the ring, within these bounds.
LEAST_SEGMENT_SECONDS, MOST_SEGMENT_SECONDS = 0.2, 60.0


def segment_seconds(ring: RecordJob.Ring) -> float:
    if not (0 < ring.before_seconds <= MAX_SECONDS and 0 <= ring.after_seconds <= MAX_SECONDS):
        raise InvalidError(
            f"a ring's before_seconds is above 0, its after_seconds at least 0, and each at most "
            f"{MAX_SECONDS}, not {ring.before_seconds:g} and {ring.after_seconds:g}"
        )
    return min(max(ring.before_seconds / 10, LEAST_SEGMENT_SECONDS), MOST_SEGMENT_SECONDS)


@dataclass
class _Segment:
    path: Path
    closed: Future[None]
    ended_at: float = math.inf


@dataclass
class _Event:
    folder: Path
    ends_at: float
    unsealed: list[_Segment] = field(default_factory=list)


class Ring:
    """Thread-safe. The writer calls `add` with its lock held, so nothing here calls the writer."""

    def __init__(
        self, folder: Path, settings: RecordJob.Ring, library: Library, sealer: Sealer
    ) -> None:
        if len(folder.name) > MAX_NAME_LENGTH:
            raise InvalidError(f"a ring's name has at most {MAX_NAME_LENGTH} characters")
        earlier = numbered_segments(folder)
        if earlier and not (folder / RING_LABEL).exists():
            raise ConflictError(
                f"there is a recording {folder.name!r} already, which is no ring; "
                "give the ring another name"
            )
        _check_links(folder)
        self._name, self._settings = folder.name, settings
        self._library, self._sealer = library, sealer
        self._lock = threading.Lock()
        self._event: _Event | None = None
        self._closing: list[_Event] = []
        self.saved: deque[str] = deque(maxlen=2)
        """The names of its latest events."""
        self._seals: list[Future[None]] = []
        closed: Future[None] = Future()
        closed.set_result(None)
        now = time.monotonic()
        self._segments = deque(_Segment(path, closed, now) for path in earlier)

    @property
    def saving(self) -> set[str]:
        """The names of the recordings that it has yet to complete."""
        with self._lock:
            return {event.folder.name for event in (self._event, *self._closing) if event}

    @property
    def due(self) -> bool:
        """Whether the present event has had its time."""
        return bool((event := self._event) and time.monotonic() >= event.ends_at)

    def add(self, path: Path, closed: Future[None]) -> None:
        with self._lock:
            if self._segments:
                self._segments[-1].ended_at = min(self._segments[-1].ended_at, time.monotonic())
            else:
                with file_errors(path.parent):
                    path.with_name(RING_LABEL).touch()
            segment = _Segment(path, closed)
            if self._event:
                _link(self._event, [segment])
            self._segments.append(segment)

    def save(self) -> str:
        """Begins an event, or extends the present one. Returns the name of its recording."""
        with self._lock:
            if not self._event:
                event = _Event(self._new_folder(), 0)
                _link(event, list(self._segments))
                self._event = event
                self.saved.append(event.folder.name)
            self._event.ends_at = time.monotonic() + self._settings.after_seconds
            return self._event.folder.name

    def end_event(self, unless_after: float = math.inf) -> bool:
        """Saves no further segment, unless the event has been extended. Returns whether so."""
        with self._lock:
            if not self._event or self._event.ends_at > unless_after:
                return False
            self._closing.append(self._event)
            self._event = None
            return True

    def tidy(self) -> None:
        """Drops the segments that have become too old, and has the saved ones sealed."""
        oldest = time.monotonic() - self._settings.before_seconds
        with self._lock:
            expired = []
            while self._segments and self._segments[0].ended_at < oldest:
                expired.append(self._segments.popleft().path)
            self._seals = [seal for seal in self._seals if not seal.done()]
            for event in filter(None, (self._event, *self._closing)):
                while event.unsealed and event.unsealed[0].closed.done():
                    segment = event.unsealed.pop(0)
                    self._seal(event.folder / segment.path.name, segment)
            self._closing = [event for event in self._closing if event.unsealed]
        for path in expired:
            with file_errors(path):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        """For when the writer is closed. What the ring holds stays, as a recording of its name."""
        self.end_event()
        self.tidy()
        for segment in self._segments:
            self._seal(segment.path, segment)
        wait(self._seals)

    def _seal(self, path: Path, segment: _Segment) -> None:
        if not segment.closed.exception():
            self._seals.append(seal := self._sealer.add(path))
            seal.add_done_callback(_report)

    def _new_folder(self) -> Path:
        name = f"{self._name}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        for number in itertools.count(1):
            with suppress(ConflictError):
                return self._library.create(name if number == 1 else f"{name}-{number}")
        raise AssertionError


def _report(seal: Future[None]) -> None:
    if error := seal.exception():
        log.warning("no seal until the next start: %s", error)


def _link(event: _Event, segments: list[_Segment]) -> None:
    try:
        for segment in segments:
            (event.folder / segment.path.name).hardlink_to(segment.path)
        sync_folder(event.folder)
    except OSError as error:
        raise StorageError(f"{event.folder}: cannot save there: {error.strerror}") from None
    event.unsealed += segments


def _check_links(folder: Path) -> None:
    """Now, and not when the event has come."""
    first, second = folder / ".probe", folder / ".probe-link"
    try:
        first.touch()
        second.unlink(missing_ok=True)
        second.hardlink_to(first)
    except OSError as error:
        raise StorageError(f"a ring needs hard links, and {folder} has none: {error}") from None
    finally:
        for path in first, second:
            path.unlink(missing_ok=True)
