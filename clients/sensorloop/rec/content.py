"""What a writer was given, on its way into blocks, and what each new segment repeats of it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from sensorloop.batch import ARRIVAL, PUBLISH, TIME, Batch, interleave
from sensorloop.channel import Channel
from sensorloop.errors import Error
from sensorloop.rec import annotations
from sensorloop.rec.annotations import Place
from sensorloop.rec.clocks import Reading
from sensorloop.rec.files import Files
from sensorloop.rec.format import Type
from sensorloop.rec.segment import Segment
from sensorloop.rec.track import Track


class Content:
    """Not thread-safe. A method that finds no room on the disk raises before it stores anything."""

    def __init__(self, files: Files, segmented: bool, sync_source: str) -> None:
        self._files, self._segmented = files, segmented
        self.sync_source = sync_source
        self.count = 0
        """The samples so far."""
        self.tags: dict[str, str] = {}
        self._tracks: dict[str, Track] = {}
        self._waiting_bytes = 0
        self._arrivals = self._count_at_rotation = 0
        # The latest of each clock, in the order in which they were met.
        self._readings: dict[str, Reading] = {}
        self._declared_clocks: set[str] = set()
        self._latched_readings: dict[str, Reading] = {}
        self._attachments: list[tuple[int, bytes]] = []
        self._attached_bytes = 0
        # The latched samples that an earlier writer has left in force.
        self._inherited: dict[str, Batch] = {}

    def inherit(self, last: Segment) -> None:
        """Goes on from an earlier writer's last segment."""
        self.tags = annotations.tags_in(last.notes(annotations.TAGS))
        # What was encrypted is not repeated in the clear.
        if self._files.current.header.encrypted or not (last.header and last.header.encrypted):
            with suppress(Error):
                attached = last.annotations(Type.ATTACHMENT, lambda body, at: (at, bytes(body)))
                self._attachments = list(attached)
                self._inherited = {batch.channel.name: batch for batch in last.latched()}
        self._attached_bytes = sum(len(body) for _, body in self._attachments)
        self._repeat_annotations()

    def track(self, channel: Channel) -> Track:
        track = self._tracks.get(channel.name)
        if track is None or (track.channel is not channel and track.channel != channel):
            if track:
                track.write_waiting(self._files.current)
            self._files.current.number(channel)
            track = self._tracks[channel.name] = Track(channel, self._segmented)
        track.channel = channel
        return track

    def store(self, batches: Sequence[Batch], may_rotate: bool = True) -> None:
        """Stores packed batches that arrived together. None is empty, and their rows are ours."""
        size = self._waiting_bytes + sum([len(b.data) + b.rows.nbytes for b in batches])
        if may_rotate and self.count > self._count_at_rotation and self._files.full(size):
            self.rotate()
        file = self._files.current
        file.out.reserve(size)
        self._give_arrivals(batches)
        for batch in batches:
            # Before anything is written, so that the header has them all.
            if batch.channel.name not in self._tracks:
                self.track(batch.channel)
        for batch in batches:
            self._read_clock(batch)
            track, new = self.track(batch.channel), batch
            if self._inherited and (earlier := self._inherited.pop(batch.channel.name, None)):
                new = track.go_on_from(earlier, batch, file)
            if len(new.rows):
                self._waiting_bytes += track.add(new, file)
            self.count += len(batch.rows)

    def carry(self, batch: Batch, position: int) -> None:
        """Goes on from an earlier writer's samples, of which the packed `batch` repeats some."""
        file = self._files.current
        file.out.reserve(self._waiting_bytes + len(batch.data) + batch.rows.nbytes)
        self._inherited.pop(batch.channel.name, None)
        if len(batch.rows):
            self._give_arrivals([batch])
            self._read_clock(batch)
        self.track(batch.channel).carry(batch, position, file)

    def next_position(self, name: str) -> int:
        return self._tracks[name].next_position

    def gap(self, channel: Channel | None, count: int) -> None:
        time_ns = self.track(channel).last_time_ns if channel else time.time_ns()
        self._files.current.gap(channel, count, time_ns)

    def relate_clock(self, clock: str, reading: Reading) -> None:
        if clock not in self._readings:
            self._declared_clocks.add(clock)
            self._readings[clock] = reading
            self._files.current.relate_clock(clock, reading)

    def place(self, host_ns: int) -> Place | None:
        """Where the latest samples put a moment that is about now."""
        for clock, (time_ns, publish_ns) in self._readings.items():
            if clock not in self._declared_clocks:
                # A simulation may run at any speed, or stand still.
                return clock, time_ns + (host_ns - publish_ns) * (clock != "simulation")
            break
        return None

    def annotate(self, kind: Type, host_ns: int, body: bytes) -> None:
        self._files.current.out.reserve(self._waiting_bytes + len(body))
        self._files.current.annotation(kind, host_ns, body)

    def attach(self, body: bytes) -> None:
        size = annotations.checked_total(self._attached_bytes + len(body))
        self.annotate(Type.ATTACHMENT, now := time.time_ns(), body)
        self._attached_bytes = size
        if self._segmented:
            self._attachments.append((now, body))

    def tag(self, changes: Mapping[str, str | None]) -> None:
        tags = annotations.changed_tags(self.tags, changes)
        self.annotate(Type.NOTE, time.time_ns(), annotations.tags_body(tags))
        self.tags = tags

    def flush(self) -> None:
        self._write_waiting()
        self._files.flush(self.count)

    def rotate(self) -> None:
        self._complete()
        self._files.rotate(self.sync_source, self.count)
        self._arrivals, self._count_at_rotation = 0, self.count
        file, tracks = self._files.current, self._tracks.values()
        for track in tracks:
            file.number(track.channel)
        for clock, reading in self._readings.items():
            file.relate_clock(clock, reading)
        carried = [batch for track in tracks for batch in track.carried()]
        file.out.reserve(self._attached_bytes + sum(len(b.data) + b.rows.nbytes for b in carried))
        self._repeat_annotations()
        for batch in carried:
            self._give_arrivals([batch])
            file.samples(batch, carried=True)
        # If a crash left this file empty, the one before would pass for the recording's proper end.
        self.flush()

    def finish(self, reason: str) -> None:
        """Closes the last file, as well as the disk allows. A `reason` says why that is early."""
        try:
            self._complete()
            if reason:
                body = annotations.note_body(annotations.ENDING, {"reason": reason})
                self._files.current.annotation(Type.NOTE, time.time_ns(), body)
        finally:
            self._files.finish(self.count)

    def _complete(self) -> None:
        self._write_waiting()
        for clock, reading in self._latched_readings.items():
            self._files.current.relate_clock(clock, reading)

    def _write_waiting(self) -> None:
        for track in self._tracks.values():
            track.write_waiting(self._files.current)
        self._waiting_bytes = 0

    def _repeat_annotations(self) -> None:
        file = self._files.current
        if self.tags:
            file.annotation(Type.NOTE, time.time_ns(), annotations.tags_body(self.tags), True)
        for host_ns, body in self._attachments:
            file.annotation(Type.ATTACHMENT, host_ns, body, carried=True)

    def _give_arrivals(self, batches: Sequence[Batch]) -> None:
        first, self._arrivals = self._arrivals, self._arrivals + sum([len(b.rows) for b in batches])
        if self._arrivals == first + 1:
            batches[0].rows[0, ARRIVAL] = first
            return
        arrivals = np.arange(first, self._arrivals)
        if len(batches) > 1:
            arrivals[interleave(batches)] = arrivals.copy()
        start = 0
        for batch in batches:
            batch.rows[:, ARRIVAL] = arrivals[start : start + len(batch.rows)]
            start += len(batch.rows)

    def _read_clock(self, batch: Batch) -> None:
        clock, rows = batch.channel.clock, batch.rows
        if batch.channel.latched:
            # It may be from long before, so it relates only a clock that has nothing else.
            self._latched_readings.setdefault(clock, (rows.item(TIME), rows.item(PUBLISH)))
        elif clock not in self._declared_clocks:
            self._files.current.relate_clock(clock, (rows.item(TIME), rows.item(PUBLISH)))
            self._readings[clock] = rows.item(-1, TIME), rows.item(-1, PUBLISH)
