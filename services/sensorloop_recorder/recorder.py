"""All recordings of one service: those that are being written, and those that are finished."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorloop.errors import (
    ConflictError,
    Error,
    InvalidError,
    LimitError,
    NotFoundError,
    UnavailableError,
    file_errors,
)
from sensorloop.rec.seal import Sealer
from sensorloop.rec.space import spare_bytes
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop_recorder import annotating, host_clock, retention
from sensorloop_recorder.library import Library, close_unfinished
from sensorloop_recorder.session import Facilities, Session
from sensorloop_runtime.config import RecorderConfig, RetentionConfig

log = logging.getLogger(__name__)

MAX_SESSIONS = 256
RETENTION_SECONDS = 2.0


class Recorder:
    """Thread-safe. One name is worked on by one party at a time."""

    def __init__(self, data_folder: Path, config: RecorderConfig) -> None:
        self._config = config
        self.library = Library(data_folder)
        self._sealer = Sealer()
        self._host_clock = host_clock.HostClockMonitor(config.clock_limits)
        self._host_clock.poll()
        self._shared = Facilities(config, self.library, self._sealer, self._host_clock)
        self._changed = threading.Condition()
        self._sessions: dict[str, Session] = {}
        self._claimed: set[str] = set()
        self._claims = 0
        self._stopping = threading.Event()
        self.changed_at = time.monotonic()
        """When a recording last began, ended, went or was added to."""
        self.crashed: set[str] = set()
        """The recordings that the last process of this service left unfinished."""
        for path in self.library.tidy():
            self.crashed.add(path.parent.name)
            self._seal(path)
        self._repeat(host_clock.POLL_SECONDS, self._host_clock.poll)

    def begin_retention(self) -> None:
        """For when the jobs have been resumed, whose recordings until then look finished."""
        if self._config.retention != RetentionConfig():
            self._repeat(RETENTION_SECONDS, self.retain)

    def retain(self) -> None:
        """Deletes the recordings that break a limit of the retention."""
        # XFS and btrfs show freed space only later, and so it is counted here.
        expected, _ = self._space()
        recordings: list[pb.RecordingInfo] = []
        ends: list[int] = []
        known_claims, surveyed_at = -1, 0.0

        def choose() -> tuple[str, str] | None:
            """Reads the folder again only if another party may have changed it."""
            nonlocal known_claims, surveyed_at
            if self._claims != known_claims or time.monotonic() - surveyed_at > RETENTION_SECONDS:
                known_claims = self._claims
                # Opening one that is being written would read its last blocks back from the disk.
                recordings[:] = self.library.briefs(unopened=self._active())
                ends[:] = [self.library.written_ns(recording.name) for recording in recordings]
                surveyed_at = time.monotonic()
            limits, free = self._config.retention, max(self._space()[0], expected)
            return retention.next_to_go(recordings, ends, limits, time.time_ns(), free)

        while not self.stopping and (choice := choose()):
            # It may be marked at this very moment.
            if self.delete(choice[0], still=lambda: choose() == choice):
                place = next(n for n, info in enumerate(recordings) if info.name == choice[0])
                expected += recordings.pop(place).size
                del ends[place]
                known_claims += 1
                log.info("retention took %s: %s", *choice)

    def open(self, name: str, settings: pb.RecordJob, resume: bool = False) -> Session:
        """Whoever opens a session has to `finish` it."""
        with self._claim(name):
            if self._stopping.is_set():
                raise UnavailableError("the recorder service is stopping")
            if len(self._sessions) >= MAX_SESSIONS:
                raise LimitError(f"{MAX_SESSIONS} recordings are being written, the limit")
            known = resume and name in self.library.names()
            folder = self.library.folder(name) if known else self.library.create(name)
            try:
                session = self._sessions[name] = Session(folder, settings, self._shared)
            except BaseException:
                with suppress(OSError):
                    folder.rmdir()
                raise
            return session

    def finish(self, session: Session) -> None:
        try:
            session.close()
        except Error:
            # What reached the disk is closed now, if the disk lets it be, or at the next start.
            for name in session.name, *(session.ring.saved if session.ring else ()):
                with suppress(Error):
                    for path in close_unfinished(self.library.folder(name)):
                        self._seal(path).exception()
            raise
        finally:
            with self._changed:
                del self._sessions[session.name]
                self.changed_at = time.monotonic()
                self._changed.notify_all()

    def list(self) -> list[pb.RecordingInfo]:
        active, found = self._active(), self.library.briefs()
        for info in found:
            _set_active(info, info.name in active)
        return found

    def describe(self, name: str) -> pb.RecordingInfo:
        if session := self._sessions.get(name):
            with suppress(Error):
                session.writer.flush()
        info = self.library.describe(name)
        _set_active(info, name in self._active())
        return info

    def delete(self, name: str, still: Callable[[], bool] = lambda: True) -> bool:
        """Returns `still`, which is asked when nobody else can change the recording any more."""
        with self._claim(name):
            self._refuse_if_active(name)
            if not still():
                return False
            discarded = self.library.discard(name)
        self.library.purge(discarded)
        return True

    def annotate(self, name: str, added: pb.Annotations) -> str:
        """Returns when they are on the disk, with the name of the recording that keeps them."""
        if (session := self._sessions.get(name)) and not session.closing.is_set():
            keeper = session.annotate(added)
            session.writer.flush()
            self.changed_at = time.monotonic()
            return keeper
        with self._claim(name):
            self._refuse_if_active(name)
            if not added.ByteSize():
                raise InvalidError("there is no mark, tag or attachment to add")
            annotating.amend(self.library.folder(name), added)
        return name

    def flush(self, name: str) -> int:
        if not (session := self._sessions.get(name)):
            raise NotFoundError(f"no recording {name!r:.200} is being written")
        session.catch_up()
        session.writer.flush()
        return session.writer.durable

    def status(self) -> pb.GetRecorderStatusResponse:
        sessions = sorted(self._sessions.copy().items())
        free, floor = self._space()
        return pb.GetRecorderStatusResponse(
            free_bytes=free,
            floor_bytes=floor,
            flush_seconds=self._config.flush_seconds,
            seal_backlog_bytes=self._sealer.backlog
            + sum(s.writer.seal_backlog for _, s in sessions),
            host_clock=self._host_clock.state,
            recordings=[
                pb.GetRecorderStatusResponse.Active(
                    name=name,
                    durable_samples=session.writer.durable,
                    samples=session.samples,
                    written_bytes=session.writer.written_bytes,
                    clocks=session.clocks.health(),
                )
                for name, session in sessions
            ],
        )

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def close(self) -> None:
        """Waits for the sessions. Seals that are left over from a crash wait for the next start."""
        self._stopping.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._sessions and not self._claimed)
        self._sealer.close(abandon=True)

    @contextmanager
    def _claim(self, name: str) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: name not in self._claimed)
            self._claimed.add(name)
        try:
            yield
        finally:
            with self._changed:
                self._claimed.remove(name)
                self._claims += 1
                self.changed_at = time.monotonic()
                self._changed.notify_all()

    def _active(self) -> set[str]:
        sessions = self._sessions.copy()
        return set(sessions).union(*(s.ring.saving for s in sessions.values() if s.ring))

    def _refuse_if_active(self, name: str) -> None:
        if name in self._active():
            raise ConflictError(f"the recording {name!r} is still being written")

    def _space(self) -> tuple[int, int]:
        with file_errors(self.library.root):
            spare, floor = spare_bytes(self.library.root, self._config.min_free_bytes)
        return spare + floor, floor

    def _seal(self, path: Path) -> Future[None]:
        def report(seal: Future[None]) -> None:
            if error := seal.exception():
                log.warning("no seal: %s", error)
            else:
                log.info("%s was unfinished, and is sealed now", path)

        seal = self._sealer.add(path)
        seal.add_done_callback(report)
        return seal

    def _repeat(self, seconds: float, work: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopping.wait(seconds):
                try:
                    work()
                except Error as error:
                    log.error("%s", error)

        threading.Thread(target=run, name="sensorloop-upkeep", daemon=True).start()


def _set_active(info: pb.RecordingInfo, active: bool) -> None:
    info.active = active
    if active and not info.size:
        # Its first flush is still to come.
        info.problem = ""
