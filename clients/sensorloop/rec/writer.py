"""Writing a recording."""

import atexit
import copy
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from sensorloop.batch import ARRIVAL, COLUMNS, PUBLISH, TIME, Batch, interleave
from sensorloop.channel import CLOCKS, Channel
from sensorloop.errors import ConflictError, Error, InvalidError, StorageError, file_errors
from sensorloop.payload import as_time
from sensorloop.rec import annotations
from sensorloop.rec.disk import Appender
from sensorloop.rec.file_builder import FileBuilder
from sensorloop.rec.format import MAX_BLOCK_SAMPLES, NO_CHANNEL, SYNC_SOURCES, Type
from sensorloop.rec.seal import Sealer
from sensorloop.rec.shield import Shield
from sensorloop.sender import BATCH_BYTES, LARGE_BYTES, Sender, Sink

T = TypeVar("T")

FLUSH_SECONDS = 0.5


@dataclass
class _Track:
    """A channel in the file, and its small samples that are being gathered into one block."""

    channel: Channel
    number: int
    rows: bytearray = field(default_factory=bytearray)
    payloads: bytearray = field(default_factory=bytearray)
    last_time_ns: int = 0


class _FileSender(Sender):
    def wait_for_credit(self) -> None:
        if self.error:
            raise copy.copy(self.error)


class Writer(Sink):
    """Writes one ADAS-REC file. Any thread may call it.

    What was sent is on its way to the disk within half a second, and there when `flush` returns.
    A file that is never closed can be read all the same.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        seal: bool = True,
        *,
        overwrite: bool = False,
        sync_source: str = "internal",
        recording_id: bytes = b"",
        segment: int = 0,
    ) -> None:
        """`seal` stores the file's SHA-256 at the close. The last two make it part of a folder."""
        super().__init__()
        if sync_source not in SYNC_SOURCES:
            raise InvalidError(
                f"sync_source is one of {', '.join(SYNC_SOURCES)}, not {sync_source!r}"
            )
        self.path = Path(path)
        if overwrite:
            # Never truncated: a reader may have it mapped.
            with file_errors(path):
                self.path.unlink(missing_ok=True)
        self._out = Appender(self.path)
        self._shield, self._pid = Shield(), os.getpid()
        self._sealer = Sealer(self._out) if seal else None
        self._file = FileBuilder(self._out, SYNC_SOURCES.index(sync_source), recording_id, segment)
        self._senders: dict[str, Sender] = {}
        self._tracks: dict[str, _Track] = {}
        self._arrivals = 0
        self._latched_clocks: dict[str, tuple[int, int]] = {}
        self._error: Error | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._keep_flushing, name="sensorloop-flush", daemon=True).start()
        atexit.register(self.close)

    def channel(self, channel: str | Channel, **fields: Any) -> Sender:
        """Adds a channel, at any time, given by its name and the fields of `Channel`."""
        channel = Channel.of(channel, **fields)
        with self.lock:
            self._check()
            if (first := self._senders.get(channel.name)) and not first.error:
                raise ConflictError(f"{self.path} already has a sender for {channel.name}")
            if first:
                self.dispatch()
            self._shield.run(partial(self._track, channel))
            sender = self._senders[channel.name] = _FileSender(channel, self, credit=1 << 62)
            return sender

    def write(self, batches: Sequence[Batch]) -> None:
        """Stores batches that arrived together, with their own sequence numbers and times."""

        def store() -> None:
            self.dispatch()
            self._store(batches)

        self._do(store)

    def gap(self, channel: Channel, count: int) -> None:
        """Notes that `count` samples were lost after the channel's last one."""

        def note() -> None:
            self.dispatch()
            track = self._track(channel)
            self._file.gap(track.number, count, track.last_time_ns)

        self._do(note)

    def interruption(self) -> None:
        """Notes that samples may have been lost by now, of which nobody knows the number."""
        self._do(lambda: self._file.gap(NO_CHANNEL, 0, time.time_ns()))

    def mark(self, name: str, host_time_ns: int | None = None, **details: Any) -> None:
        """Notes an event, which by default is now. `details` are anything that JSON can hold."""
        at = time.time_ns() if host_time_ns is None else as_time("host_time_ns", host_time_ns)
        body = annotations.mark_body(name, details, None)
        self._do(lambda: self._file.annotation(Type.MARK, at, body))

    def attach(
        self, name: str, content: bytes, media_type: str = "application/octet-stream"
    ) -> None:
        """Stores a file with the samples, such as a DBC."""
        body = annotations.attachment_body(name, media_type, content)
        self._do(lambda: self._file.annotation(Type.ATTACHMENT, time.time_ns(), body))

    def relate_clock(self, clock: str, time_ns: int, host_ns: int) -> None:
        """Says, before the clock's first sample, that it read `time_ns` at the host's `host_ns`.

        Readers merge clocks by this. By default it is taken from that sample's publication.
        """
        if clock not in CLOCKS:
            raise InvalidError(f"unknown clock {clock!r}; choose from {', '.join(CLOCKS)}")
        readings = as_time("time_ns", time_ns), as_time("host_ns", host_ns)
        self._do(lambda: self._file.relate_clock(clock, *readings))

    def flush(self) -> None:
        """Returns when all that was sent is on the disk."""
        self._do(self._flush).wait()
        self._out.check()

    def close(self) -> None:
        """Writes the index and the seal."""
        with self.lock:
            if not self._closed.is_set() and os.getpid() == self._pid:
                try:
                    self._shield.run(self._finish)
                finally:
                    if self._closed.is_set():
                        self._shield.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def dispatch(self, batches: Sequence[tuple[Sender, Batch]] = ()) -> None:
        self._shield.run(partial(super().dispatch, batches))

    def emit(self, group: list[tuple[Sender, Batch]]) -> None:
        batches = [batch for _, batch in group]
        group.clear()
        self._store(batches)

    def _do(self, work: Callable[[], T]) -> T:
        with self.lock:
            self._check()
            return self._shield.run(work)

    def _flush(self) -> threading.Event:
        self._write_all()
        return self._file.flush()

    def _finish(self) -> None:
        with ExitStack() as resources:
            self._closed.set()
            atexit.unregister(self.close)
            resources.callback(self._fail, InvalidError(f"{self.path} is closed"))
            resources.callback(self._out.close)
            if self._sealer:
                resources.callback(self._sealer.close)
            self._check()
            self._write_all()
            for clock, readings in self._latched_clocks.items():
                self._file.relate_clock(clock, *readings)
            self._file.finish().wait()
            self._out.check()
            if self._sealer:
                self._sealer.seal()

    def _store(self, batches: Sequence[Batch]) -> None:
        if not (batches := [batch for batch in batches if len(batch.rows)]):
            return
        arrivals = np.arange(sum(len(batch.rows) for batch in batches)) + self._arrivals
        self._arrivals += len(arrivals)
        if len(batches) > 1:
            arrivals[interleave(batches)] = arrivals.copy()
        tracks = [self._track(batch.channel) for batch in batches]
        start = 0
        for track, batch in zip(tracks, batches, strict=True):
            batch.rows[:, ARRIVAL] = arrivals[start : start + len(batch.rows)]
            start += len(batch.rows)
            readings = batch.rows.item(TIME), batch.rows.item(PUBLISH)
            if track.channel.latched:
                # It may be from long before, so it relates only a clock that has nothing else.
                self._latched_clocks.setdefault(track.channel.clock, readings)
            else:
                self._file.relate_clock(track.channel.clock, *readings)
            self._add(track, batch)
        if self.eager:
            # The first sample goes out at once, so that the file opens from then on.
            self.eager = False
            self._flush()

    def _add(self, track: _Track, batch: Batch) -> None:
        payloads = batch.payloads()
        track.last_time_ns = batch.rows.item(-1, TIME)
        if len(payloads) + batch.rows.nbytes < LARGE_BYTES:
            track.rows += batch.rows.tobytes()
            track.payloads += payloads
            if len(track.rows) + len(track.payloads) >= BATCH_BYTES:
                self._write_gathered(track)
            return
        self._write_gathered(track)
        for start in range(0, len(batch.rows), MAX_BLOCK_SAMPLES):
            part = batch.take(slice(start, start + MAX_BLOCK_SAMPLES))
            self._file.samples(track.number, part.rows, part.payloads())

    def _track(self, channel: Channel) -> _Track:
        track = self._tracks.get(channel.name)
        if track is None or (track.channel is not channel and track.channel != channel):
            if track:
                self._write_gathered(track)
            track = self._tracks[channel.name] = _Track(channel, self._file.add_channel(channel))
        track.channel = channel
        return track

    def _write_gathered(self, track: _Track) -> None:
        if track.rows:
            rows = np.frombuffer(track.rows, np.int64).reshape(-1, COLUMNS)
            payloads, track.rows, track.payloads = track.payloads, bytearray(), bytearray()
            self._file.samples(track.number, rows, memoryview(payloads))

    def _write_all(self) -> None:
        self.dispatch()
        for track in self._tracks.values():
            self._write_gathered(track)

    def _check(self) -> None:
        if self._error:
            raise copy.copy(self._error)

    def _fail(self, error: Error) -> None:
        self._error = self._error or error
        for sender in self._senders.values():
            sender.fail(error)

    def _keep_flushing(self) -> None:
        try:
            while not self._closed.wait(FLUSH_SECONDS):
                self.flush()
        except StorageError as error:
            with self.lock:
                self._fail(error)
        except Error:
            return
