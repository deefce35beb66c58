"""Writing a recording."""

import atexit
import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from sensorloop.batch import Batch
from sensorloop.channel import CLOCKS, Channel
from sensorloop.errors import ConflictError, Error, InvalidError, StorageError
from sensorloop.payload import as_time
from sensorloop.rec import annotations
from sensorloop.rec.annotations import Place
from sensorloop.rec.content import Content
from sensorloop.rec.file_builder import checked_sync_source
from sensorloop.rec.files import Files, Listener, Plan, prepare
from sensorloop.rec.format import Type
from sensorloop.rec.keys import checked_key
from sensorloop.rec.mapped import as_path
from sensorloop.rec.threads import Shield
from sensorloop.sender import Sender, Sink, UnlimitedSender

T = TypeVar("T")

FLUSH_SECONDS = 0.5
LEAST_FLUSH_SECONDS, MOST_FLUSH_SECONDS = 0.01, 1.0


class Writer(Sink):
    """Writes an ADAS-REC file, or a folder of segments. Any thread may call it.

    What was sent is on its way to the disk within `flush_seconds`, and there when `flush` returns.
    A file that is never closed can be read all the same. When the disk is full or fails, the
    recording ends there, and every later call raises the `StorageError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        seal: bool = True,
        *,
        overwrite: bool = False,
        append: bool = False,
        compress: bool = False,
        key: bytes | None = None,
        segment_bytes: float | None = None,
        segment_seconds: float | None = None,
        flush_seconds: float = FLUSH_SECONDS,
        min_free_bytes: int | None = None,
        sync_source: str = "internal",
        on_segment: Listener | None = None,
    ) -> None:
        """`seal` stores each file's SHA-256, and a `key` encrypts.

        With `segment_bytes` or `segment_seconds`, `path` is a folder, and `append` goes on after
        the segments that it has. `min_free_bytes` is by default 1 GB, or 5% of a smaller disk.
        """
        super().__init__()
        self.path = as_path(path)
        self._flush_seconds = _checked_interval(flush_seconds)
        checked_sync_source(sync_source)
        plan = Plan(
            seal, compress, checked_key(key), segment_bytes, segment_seconds, min_free_bytes
        )
        first, last = prepare(self.path, plan, overwrite, append)
        first = first._replace(sync_source=sync_source)
        # The program may be in another folder by the next segment.
        self._files = Files(self.path.absolute(), plan, first, on_segment)
        self._content = Content(self._files, plan.segmented, sync_source)
        self._segmented = plan.segmented
        self._shield, self._pid = Shield(), os.getpid()
        self._senders: dict[str, Sender] = {}
        self._error: Error | None = None
        self._ended = threading.Event()
        self._closed = False
        if last:
            # What is damaged there stays where it is.
            with suppress(Error):
                self._content.inherit(last)
        threading.Thread(target=self._keep_flushing, name="sensorloop-flush", daemon=True).start()
        atexit.register(self.close)

    @property
    def durable(self) -> int:
        """How many of the samples, from the first on, are on the disk."""
        self._files.outstanding()
        return self._files.durable

    @property
    def written_bytes(self) -> int:
        """What its files have been given."""
        return self._files.written_bytes

    @property
    def seal_backlog(self) -> int:
        """The bytes that are on the disk, and that the seal has yet to read."""
        return self._files.sealer.backlog if self._files.sealer else 0

    def channel(self, channel: str | Channel, **fields: Any) -> Sender:
        """Adds a channel, at any time, given by its name and the fields of `Channel`."""
        described = Channel.of(channel, **fields)

        def add() -> Sender:
            if (first := self._senders.get(described.name)) and not first.error:
                raise ConflictError(f"{self.path} already has a sender for {described.name}")
            if first:
                self.dispatch()
            self._content.track(described)
            sender = self._senders[described.name] = UnlimitedSender(described, self)
            return sender

        return self._do(add, dispatch=False)

    def mark(self, name: str, host_time_ns: int | None = None, **details: Any) -> None:
        """Notes an event, which by default is now. `details` are anything that JSON can hold."""
        self.place_mark(name, details, host_time_ns)

    def attach(self, name: str, content: bytes, media_type: str = annotations.ANY_CONTENT) -> None:
        """Stores a file with the samples, such as a DBC."""
        body = annotations.attachment_body(name, media_type, content)
        self._do(partial(self._content.attach, body))

    def tag(self, tags: Mapping[str, str | None]) -> None:
        """Sets tags, and removes those that are None."""
        self._do(partial(self._content.tag, tags))

    def relate_clock(self, clock: str, time_ns: int, host_ns: int) -> None:
        """Says, before the clock's first sample, that it read `time_ns` at the host's `host_ns`.

        Readers merge clocks by this. By default it is taken from that sample's publication.
        """
        if clock not in CLOCKS:
            raise InvalidError(f"unknown clock {clock!r}; choose from {', '.join(CLOCKS)}")
        reading = as_time("time_ns", time_ns), as_time("host_ns", host_ns)
        self._do(partial(self._content.relate_clock, clock, reading), dispatch=False)

    def flush(self) -> None:
        """Returns when all that was sent is on the disk."""
        self._do(self._content.flush)
        _await(self._files.outstanding())

    def close(self) -> None:
        """Writes the index and the seal."""
        if self._closed or os.getpid() != self._pid:
            return
        with self.lock:
            if not self._ended.is_set():
                self._shield.run(self._finish)
        wait(outstanding := self._files.outstanding(seals=True))
        self._closed = True
        atexit.unregister(self.close)
        self._shield.close()
        # A writer and its senders refer to each other, and so can outlive their use by hours.
        self._files.current.out.free_buffers()
        if isinstance(self._error, StorageError):
            raise copy.copy(self._error)
        _await(outstanding)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # What follows is for recorders, which store what others have sent.

    def declare(self, channels: Iterable[Channel]) -> None:
        """Describes channels ahead of their samples, so that one that stays silent shows."""
        self._do(lambda: [self._content.track(channel) for channel in channels])

    def write(self, batches: Sequence[Batch]) -> None:
        """Stores batches that arrived together, with their own sequence numbers and times."""
        self._do(partial(self._store, [batch.repacked() for batch in batches]))

    def carry(self, batch: Batch, number: int) -> None:
        """Repeats samples, perhaps none, that the segment before has from position `number` on.

        It comes before the channel's new samples, which then follow those without a break.
        """
        self._do(partial(self._content.carry, batch.repacked(), number))

    def next_number(self, channel: str) -> int:
        """The position that the channel's next sample will have."""
        return self._do(partial(self._content.next_position, channel))

    def gap(self, channel: Channel, count: int) -> None:
        """Notes that `count` samples were lost after the channel's last one."""
        self._do(partial(self._content.gap, channel, count))

    def interruption(self) -> None:
        """Notes that samples may have been lost by now, of which nobody knows the number."""
        self._do(partial(self._content.gap, None, 0))

    def place_mark(
        self,
        name: str,
        details: Mapping[str, Any],
        host_time_ns: int | None = None,
        place: Place | None = None,
    ) -> None:
        """As `mark`. A `place` is a clock, and what that read at the event."""
        at = time.time_ns() if host_time_ns is None else as_time("host_time_ns", host_time_ns)

        def store() -> None:
            where = place or (self._content.place(at) if host_time_ns is None else None)
            self._content.annotate(Type.MARK, at, annotations.mark_body(name, details, where))

        self._do(store)

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Stores something about the recording itself, which stays readable without a key."""
        body = annotations.note_body(kind, fields)
        self._do(partial(self._content.annotate, Type.NOTE, time.time_ns(), body))

    def claim_sync(self, source: str) -> None:
        """Sets the `sync_source` of the segments to come."""
        self._content.sync_source = checked_sync_source(source)

    def rotate(self) -> None:
        """Goes on in a new segment."""
        if not self._segmented:
            raise InvalidError(f"{self.path} is one file, and has no segments")
        self._do(self._content.rotate)

    def dispatch(self, batches: Sequence[tuple[Sender, Batch]] = ()) -> None:
        self._guarded(partial(super().dispatch, batches))

    def emit(self, group: list[tuple[Sender, Batch]]) -> None:
        batches = [batch for _, batch in group]
        group.clear()
        self._store(batches)

    def _store(self, batches: Sequence[Batch]) -> None:
        if batches := [batch for batch in batches if len(batch.rows)]:
            try:
                self._content.store(batches, may_rotate=not self._error)
            except Error as error:
                # Their sends may have returned long ago, so whatever costs samples is the end.
                raise StorageError(str(error)) from error
            if self.eager:
                # The first sample goes out at once, so that the file opens from then on.
                self.eager = False
                self._content.flush()

    def _do(self, work: Callable[[], T], dispatch: bool = True) -> T:
        with self.lock:
            if self._error:
                raise copy.copy(self._error)
            if dispatch and self.waiting:
                self.dispatch()
            return self._guarded(work)

    def _guarded(self, work: Callable[[], T]) -> T:
        """Runs `work` whole, and ends the recording if the disk refuses it."""

        def run() -> T:
            try:
                return work()
            except StorageError as error:
                self._end(error)
                raise

        return self._shield.run(run)

    def _finish(self) -> None:
        with suppress(StorageError):
            self._refuse(InvalidError(f"{self.path} is closed"))
            self.dispatch()
        self._end(None)

    def _refuse(self, error: Error) -> None:
        self._error = error
        for sender in self._senders.values():
            sender.fail(error)

    def _end(self, cause: StorageError | None) -> None:
        if not self._ended.is_set():
            self._ended.set()
            if cause:
                self._refuse(cause)
            # A disk that has failed says so again to whoever waits for the file.
            with suppress(StorageError):
                self._content.finish(str(cause or ""))

    def _keep_flushing(self) -> None:
        def flush() -> None:
            _await([done for done in self._files.outstanding(seals=True) if done.done()])
            self._content.flush()

        with suppress(Error):
            while not self._ended.wait(self._flush_seconds):
                self._do(flush)


def _checked_interval(seconds: float) -> float:
    if isinstance(seconds, int | float) and LEAST_FLUSH_SECONDS <= seconds <= MOST_FLUSH_SECONDS:
        return seconds
    bounds = f"{LEAST_FLUSH_SECONDS} to {MOST_FLUSH_SECONDS:g}"
    raise InvalidError(f"flush_seconds is from {bounds}, not {seconds!r:.60}")


def _await(work: Iterable[Future[None]]) -> None:
    for done in work:
        if error := done.exception():
            raise copy.copy(error)
