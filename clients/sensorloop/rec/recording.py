"""Reading a recording."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from typing import Any, Self
from weakref import ref

import numpy as np

from sensorloop.batch import FLAGS, MISSED, Batch
from sensorloop.channel import Channel, as_patterns, has_wildcard, matches
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.join import Joined, Joiner
from sensorloop.layouts import holds_frames
from sensorloop.messages.dbc import with_dbcs
from sensorloop.rec import annotations, index, parts
from sensorloop.rec.annotations import Attachment, Mark
from sensorloop.rec.clocks import first_readings
from sensorloop.rec.format import NO_CHANNEL, Header, Type
from sensorloop.rec.keys import checked_key
from sensorloop.rec.mapped import as_path, segment_paths
from sensorloop.rec.merge import Group, merge
from sensorloop.rec.parts import Part
from sensorloop.rec.samples_block import POSITION
from sensorloop.rec.segment import Segment
from sensorloop.rec.selection import LATEST_NS, Selection
from sensorloop.sample import Flag, Sample, Unpacker


@dataclass
class ChannelSummary:
    channel: Channel
    count: int = 0
    payload_bytes: int = 0
    missed: int = 0
    start_ns: int | None = None
    end_ns: int | None = None


class Recording:
    """A file, or a folder of segments, as it was when it was opened.

    Payloads are views of the mapped file, and stay valid after `close`. Each block's checksum is
    tested as it is read: damage raises `DamagedError`, and never gives a wrong payload.
    """

    def __init__(self, path: str | os.PathLike[str], key: bytes | None = None) -> None:
        """`key` opens an encrypted recording. By default, `load_key` is asked when it is needed."""
        self.path = as_path(path)
        self.segments: list[Segment] = []
        self.channels: dict[str, Channel] = {}
        """By name. A channel whose publisher changed has its first description here."""
        self._described: dict[int, tuple[Channel, Channel]] = {}
        mapped: deque[ref[Segment]] = deque()
        key, (*earlier, last) = checked_key(key), segment_paths(self.path)
        for file in earlier:
            # A ring may have dropped it by now.
            with suppress(NotFoundError):
                self._add(Segment(file, key, mapped), key)
        self._add(Segment(last, key, mapped), key)
        if earlier and len(parts.by_recording(self.segments)) > 1:
            self._relate_parts(key, mapped)
        self.readings = first_readings((s.clocks, s.latched_clocks) for s in self.segments)
        self.offsets = {clock: host_ns - at for clock, (at, host_ns) in self.readings.items()}
        """What to add to a time on each clock to get the host's. The first is the timeline's."""

    @property
    def timeline(self) -> str | None:
        """The clock that the recording met first, onto which the others are merged."""
        return next(iter(self.offsets), None)

    @cached_property
    def parts(self) -> list[Part]:
        """For a folder that several hosts have recorded: each one's part, be it there or not."""
        return [part for part, _ in parts.related(self._open_segments() * self.path.is_dir())]

    @property
    def missing_parts(self) -> list[str]:
        """The hosts whose parts are not in the folder."""
        return [part.host for part in self.parts if not part.present]

    @property
    def headers(self) -> list[Header]:
        return [segment.header for segment in self._open_segments() if segment.header]

    def span(self) -> tuple[int, int] | None:
        """The first and the last time on the timeline, less what is latched or leads up to it."""
        zero = self.offsets.get(self.timeline or "", 0)
        totals = [total for total in self.summary(carried=False) if total.count]
        times = [
            time_ns + self.offsets.get(total.channel.clock, zero) - zero
            for total in [t for t in totals if not t.channel.latched] or totals
            for time_ns in (total.start_ns or 0, total.end_ns or 0)
        ]
        return (min(times), max(times)) if times else None

    def summary(self, carried: bool = True) -> list[ChannelSummary]:
        """Counts and time spans, from the index alone.

        Without `carried`, less the samples from before its start with which a cut or a ring begins.
        """
        totals = {name: ChannelSummary(channel) for name, channel in self.channels.items()}
        for segment in self._open_segments():
            columns = ["type", "channel", "count", "payload_bytes", "min_time_ns", "max_time_ns"]
            rows = segment.select(segment.summary, lambda e: e["channel"] != NO_CHANNEL)
            rows = rows if carried else rows[~index.carried(rows)]
            for kind, number, count, size, low, high in rows[columns].tolist():
                if kind == Type.GAP:
                    totals[segment.channels[number].name].missed += count
                elif kind == Type.SAMPLES:
                    total = totals[segment.channels[number].name]
                    total.count += count
                    total.payload_bytes += size
                    total.start_ns = low if total.start_ns is None else min(total.start_ns, low)
                    total.end_ns = high if total.end_ns is None else max(total.end_ns, high)
        return list(totals.values())

    @cached_property
    def marks(self) -> list[Mark]:
        """The events, in time order."""
        marks = (
            mark
            for segment in self._open_segments()
            for mark in segment.annotations(Type.MARK, partial(self._mark, segment))
        )
        return sorted(marks, key=lambda mark: mark.time_ns)

    @cached_property
    def attachments(self) -> list[Attachment]:
        """In the order in which they were attached."""
        segments, parse = self._open_segments(), annotations.parse_attachment
        # After a missing segment, the next one's repeats are read too.
        return list(
            dict.fromkeys(a for s in segments for a in s.annotations(Type.ATTACHMENT, parse))
        )

    def described(self, channel: Channel) -> Channel:
        """One of its channels as its samples have it: CAN with the attached DBCs as its schema."""
        if channel.dtype is None:
            return channel
        if id(channel) not in self._described:
            attachments = self.attachments if holds_frames(channel) else ()
            self._described[id(channel)] = channel, with_dbcs(channel, attachments, self.channels)
        return self._described[id(channel)][1]

    @cached_property
    def tags(self) -> dict[str, str]:
        runs = parts.by_recording(self._open_segments())
        if len(runs) < 2 or not self.parts:
            return annotations.tags_in(self.notes(annotations.TAGS))
        tags = (item for run in runs for item in parts.tags_of(run).items())
        return {name: value for name, value in tags if not parts.is_own_tag(name)}

    def notes(self, kind: str) -> Iterator[dict[str, Any]]:
        """What was noted about the recording itself, such as `clock_health`, newest first."""
        return chain.from_iterable(s.notes(kind) for s in reversed(self._open_segments()))

    def count(self, kind: Type) -> int:
        """How many marks or attachments there are, which takes no key."""
        found = (s.select(s.summary, lambda e: e["type"] == kind) for s in self._open_segments())
        return sum(int(rows["count"].sum()) for rows in found)

    def interruptions(self) -> list[int]:
        """The host times by which samples may have been lost, in numbers that nobody knows.

        Among them is the start of each segment whose predecessor is missing or has no end, and the
        recording's own start for each host's part that is missing.
        """
        found = (
            segment.entries(lambda e: (e["type"] == Type.GAP) & (e["channel"] == NO_CHANNEL))
            for segment in self._open_segments()
        )
        times = [time_ns for entries in found for time_ns in entries["min_time_ns"].tolist()]
        begun = [(segment.header, segment.closed) for segment in self.segments if segment.header]
        for (last, closed), (header, _) in pairwise(begun):
            if header.recording_id == last.recording_id and not (closed and header.follows(last)):
                times.append(header.start_time_ns)
        return sorted(times + [begun[0][0].start_time_ns for _ in self.missing_parts])

    def samples(
        self,
        *patterns: str | Iterable[str],
        start_ns: int | None = None,
        end_ns: int | None = None,
        latched: bool = True,
    ) -> Iterator[Sample]:
        """The samples of the channels that match, in time order, from `start_ns` until `end_ns`.

        The end is left out. With `latched`, a latched channel starts with the sample that was in
        force at the start. Clocks are merged by their stored offsets; the bounds are then on the
        clock, of those selected, that the recording met first.
        """
        unpacker = Unpacker()

        def unpack(group: Group) -> Iterator[Sample]:
            batches = [Batch(self.described(c), rows, data) for c, rows, data in group.batches]
            samples = unpacker.merged(batches, group.order)
            if start_ns is None or not (early := np.count_nonzero(group.times_ns < start_ns)):
                return samples
            # Video is read from its keyframe on, which may be before the start.
            return chain(
                (s for s in islice(samples, int(early)) if s.info.encoding not in VIDEO), samples
            )

        groups = self.groups(*patterns, start_ns=start_ns, end_ns=end_ns, latched=latched)
        return chain.from_iterable(map(unpack, groups))

    def join(
        self,
        lead: str,
        others: str | Sequence[str],
        *,
        max_age_ns: int,
        start_ns: int | None = None,
        end_ns: int | None = None,
    ) -> Iterator[Joined]:
        """For each sample of `lead`, the newest one of each other channel that is not later."""
        joiner = Joiner(lead, others, max_age_ns)
        for name in joiner.names:
            if name not in self.channels:
                raise NotFoundError(f"{self.path} has no channel {name}")
            joiner.check_clock(self.channels[name])
        lookback = None if start_ns is None else start_ns - max_age_ns
        samples = self.samples(joiner.names, start_ns=lookback, end_ns=end_ns)

        def joined() -> Iterator[Joined]:
            for sample in samples:
                while joiner.leads and joiner.leads[0].time_ns < sample.time_ns:
                    yield joiner.pop()
                if start_ns is None or sample.channel != lead or sample.time_ns >= start_ns:
                    joiner.add(sample)
            while joiner.leads:
                yield joiner.pop()

        return joined()

    def groups(
        self,
        *patterns: str | Iterable[str],
        start_ns: int | None = None,
        end_ns: int | None = None,
        latched: bool = False,
    ) -> Iterator[Group]:
        """As `samples`, but as batches, and with what leads up to `start_ns`.

        That is video since its last keyframe, and with `latched` a latched channel's last sample.
        """
        selection = self.select(*patterns, start_ns=start_ns, end_ns=end_ns, latched=latched)
        return _with_breaks(merge(selection.unread()))

    def select(
        self,
        *patterns: str | Iterable[str],
        start_ns: int | None = None,
        end_ns: int | None = None,
        latched: bool = False,
        clock: str | None = None,
    ) -> Selection:
        """What `groups` reads. The bounds are on `clock`, if one is named."""
        segments, channels = self._open_segments(), self._matching(as_patterns(patterns))
        clocks = [name for name in self.offsets if any(c.clock == name for c in channels)]
        shifts = {name: self.offsets[name] - self.offsets[clock or clocks[0]] for name in clocks}
        if any(abs(shift) > LATEST_NS for shift in shifts.values()):
            raise InvalidError(f"{self.path}: its clocks are too far apart to be merged")
        by_channel = {channel: shifts.get(channel.clock, 0) for channel in channels}
        return Selection(segments, by_channel, start_ns, end_ns, latched)

    def close(self) -> None:
        """Lets go of the files; each is unmapped when its last payload has gone too."""
        self.segments = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_segments(self) -> list[Segment]:
        if not self.segments:
            raise InvalidError(f"{self.path} is closed")
        return self.segments

    @cached_property
    def _descriptions(self) -> dict[str, list[tuple[int, Channel]]]:
        """Each channel's, numbered in the order in which the recording has them."""
        found: dict[str, list[tuple[int, Channel]]] = {}
        distinct = {id(c): c for segment in self.segments for c in segment.channels.values()}
        for number, channel in enumerate(distinct.values()):
            found.setdefault(channel.name, []).append((number, channel))
        return found

    def _matching(self, patterns: list[str]) -> list[Channel]:
        """A plain name is looked up, so that reading every channel in turn is not quadratic."""
        known, names = self._descriptions, set(patterns)
        if wild := list(filter(has_wildcard, patterns)):
            names.update(name for name in known if matches(name, wild))
        return [channel for _, channel in sorted(e for name in names for e in known.get(name, ()))]

    def _add(self, segment: Segment, key: bytes | None) -> None:
        if header := segment.header:
            segment.continues = bool(self.segments) and header.follows(self.segments[-1].header)
            if key and header.encrypted:
                segment.opener.check_key()
        self.segments.append(segment)
        for number, channel in segment.channels.items():
            # Equal descriptions become one object, which is how decoders know their channel.
            first = self.channels.setdefault(channel.name, channel)
            if first is channel or first == channel:
                segment.channels[number] = first

    def _relate_parts(self, key: bytes | None, mapped: deque[ref[Segment]]) -> None:
        related = parts.related(self.segments)
        self.parts = [part for part, _ in related]
        moved = {s.path: p for p, run in related for s in run if p.offset_ns or p.shift_ns}
        segments, self.segments = self.segments, []
        for segment in segments:
            part = moved.get(segment.path)
            self._add(parts.Moved(part, segment.path, key, mapped) if part else segment, key)

    def _mark(self, segment: Segment, body: memoryview, host_ns: int) -> Mark:
        name, details, place = annotations.parse_mark(body)
        if isinstance(segment, parts.Moved):
            host_ns -= segment.part.offset_ns
            if place and place[0] == parts.INTERNAL:
                place = place[0], place[1] + segment.part.shift_ns
        timeline = self.timeline or ""
        related = segment.clocks.keys() - segment.latched_clocks
        if not (place and place[0] in self.offsets) and timeline in related:
            # Its own segment's reading has had the least time to drift.
            time_ns, then_ns = segment.clocks[timeline]
            place = timeline, time_ns + host_ns - then_ns
        at = place[1] + self.offsets[place[0]] if place and place[0] in self.offsets else host_ns
        return Mark(name, host_ns, at - self.offsets.get(timeline, 0), details)


def _with_breaks(groups: Iterator[Group]) -> Iterator[Group]:
    """Marks a gap wherever a video packet does not follow the packet that it was coded after.

    That happens after a crash or damage, and where a simulator's time began anew.
    """
    positions: dict[str, int] = {}

    def mark(batch: Batch) -> None:
        rows, name = batch.rows, batch.channel.name
        steps = np.diff(rows[:, POSITION], prepend=positions.get(name, rows[0, POSITION] - 1))
        positions[name] = rows.item(-1, POSITION)
        broken = (steps != 1) & (rows[:, FLAGS] & Flag.KEYFRAME == 0) & (rows[:, MISSED] == 0)
        rows[broken, MISSED] = 1

    for group in groups:
        for batch in group.batches:
            if batch.channel.encoding in VIDEO:
                mark(batch)
            batch.rows[:, POSITION] = 0
        yield group
