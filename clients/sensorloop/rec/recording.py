"""Reading a recording."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from sensorloop.batch import ARRIVAL, FLAGS, MISSED, TIME, Batch
from sensorloop.channel import Channel, as_patterns, matches
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.join import Joined, Joiner
from sensorloop.rec.annotations import Attachment, Mark, parse_attachment, parse_mark
from sensorloop.rec.format import NO_CHANNEL, BlockFlag, Type
from sensorloop.rec.index import Entries
from sensorloop.rec.mapped import segment_paths
from sensorloop.rec.merge import Group, Run, merge
from sensorloop.rec.samples_block import POSITION
from sensorloop.rec.segment import Segment
from sensorloop.sample import Flag, Sample, Unpacker

EARLIEST_NS, LATEST_NS = -(1 << 63), (1 << 63) - 1
# Arrival counts within a file. This puts a later segment's samples after an earlier one's.
_SEGMENT_SHIFT = 44
# Positions count within one channel id of one file. This keeps all others apart.
_TRACK_SHIFT = 32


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
        """`key` opens an encrypted recording. By default it is taken from the environment."""
        self.path = Path(path)
        self.segments = [Segment(file) for file in segment_paths(self.path)]
        self._offsets: dict[str, int] = {}
        self.channels: dict[str, Channel] = {}
        """By name. A channel whose publisher changed has its first description here."""
        for segment in self.segments:
            self._offsets |= {
                c: o for c, o in segment.clock_offsets.items() if c not in self._offsets
            }
            for number, channel in segment.channels.items():
                # Equal descriptions become one object, which is how decoders know their channel.
                if self.channels.setdefault(channel.name, channel) == channel:
                    segment.channels[number] = self.channels[channel.name]

    def summary(self) -> list[ChannelSummary]:
        """Counts and time spans, from the index alone."""
        totals = {name: ChannelSummary(channel) for name, channel in self.channels.items()}
        for segment in self._open_segments():
            columns = ["type", "channel", "count", "payload_bytes", "min_time_ns", "max_time_ns"]
            for kind, number, count, size, low, high in segment.summary[columns].tolist():
                if number == NO_CHANNEL:
                    continue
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
        offset = next(iter(self._offsets.values()), 0)

        def parse(body: memoryview, host_ns: int) -> Mark:
            name, details, _ = parse_mark(body)
            return Mark(name, host_ns, host_ns - offset, details)

        marks = (m for s in self._open_segments() for m in s.annotations(Type.MARK, parse))
        return sorted(marks, key=lambda mark: mark.time_ns)

    @cached_property
    def attachments(self) -> list[Attachment]:
        """In the order in which they were attached."""
        segments = self._open_segments()
        return [a for s in segments for a in s.annotations(Type.ATTACHMENT, parse_attachment)]

    def interruptions(self) -> list[int]:
        """The host times by which samples may have been lost, in numbers that nobody knows."""
        found = (
            segment.entries(lambda e: (e["type"] == Type.GAP) & (e["channel"] == NO_CHANNEL))
            for segment in self._open_segments()
        )
        return [time_ns for entries in found for time_ns in entries["min_time_ns"].tolist()]

    def samples(
        self,
        *patterns: str | Iterable[str],
        start_ns: int | None = None,
        end_ns: int | None = None,
    ) -> Iterator[Sample]:
        """The samples of the channels that match, in time order, from `start_ns` until `end_ns`.

        The end is left out. Clocks are merged by their stored offsets; the bounds are then on
        the clock, of those selected, that the recording met first.
        """
        unpacker = Unpacker()

        def unpack(group: Group) -> Iterator[Sample]:
            samples = unpacker.merged(group.batches, group.order)
            # Video is read from its keyframe on, which may be before the start.
            early = 0 if start_ns is None else np.count_nonzero(group.times_ns < start_ns)
            return islice(samples, int(early), None) if early else samples

        groups = self.groups(*patterns, start_ns=start_ns, end_ns=end_ns)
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
        wanted = as_patterns(patterns)
        start_ns, end_ns = _bound("start_ns", start_ns), _bound("end_ns", end_ns)
        segments = self._open_segments()
        chosen = [
            {n: c for n, c in s.channels.items() if matches(c.name, wanted)} for s in segments
        ]
        channels = {channel for part in chosen for channel in part.values()}
        clocks = [clock for clock in self._offsets if any(c.clock == clock for c in channels)]
        shifts = {clock: self._offsets[clock] - self._offsets[clocks[0]] for clock in clocks}
        if any(abs(shift) > LATEST_NS for shift in shifts.values()):
            raise InvalidError(f"{self.path}: its clocks are too far apart to be merged")
        spans = {}
        for channel in channels:
            shift = shifts.get(channel.clock, 0)
            first = EARLIEST_NS if start_ns is None else _clamped(start_ns - shift)
            last = LATEST_NS if end_ns is None else _clamped(end_ns - shift - 1)
            if start_ns is not None and (
                channel.encoding in VIDEO or (latched and channel.latched)
            ):
                first = self._lead_in(channel, first)
            spans[channel] = first, last, shift

        blocks = []
        for place, (segment, part) in enumerate(zip(segments, chosen, strict=True)):
            limits = {number: spans[channel] for number, channel in part.items()}
            columns = ["min_time_ns", "min_arrival", "offset", "channel"]
            for time_ns, arrival, offset, number in _within(segment, limits)[columns].tolist():
                span = limits[number]
                key = time_ns + span[2], arrival + (place << _SEGMENT_SHIFT)
                blocks.append((key, place, offset, number, span))
        blocks.sort()

        def load(index: int) -> Run:
            _, place, offset, number, (first, last, shift) = blocks[index]
            batch = segments[place].batch(offset)
            batch.rows[:, ARRIVAL] += place << _SEGMENT_SHIFT
            batch.rows[:, POSITION] += (place << 16 | number) << _TRACK_SHIFT
            if start_ns is not None or end_ns is not None:
                times = batch.rows[:, TIME]
                batch = batch.take((first <= times) & (times <= last))
            return Run.sorted(batch, shift)

        return _with_breaks(merge([key for key, *_ in blocks], load))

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

    def _lead_in(self, channel: Channel, start_ns: int) -> int:
        """The time of the last keyframe, or latched sample, that is not after `start_ns`."""
        flag = BlockFlag.KEYFRAME if channel.encoding in VIDEO else 0
        blocks = []
        for segment in self.segments:
            numbers = [number for number, c in segment.channels.items() if c == channel]
            limits = dict.fromkeys(numbers, (EARLIEST_NS, start_ns, 0))
            entries = _within(segment, limits)
            entries = entries[entries["flags"] & flag == flag]
            blocks += [(t, o, segment) for t, o in entries[["min_time_ns", "offset"]].tolist()]
        for _, offset, segment in sorted(blocks, key=lambda block: block[0], reverse=True):
            rows = segment.batch(offset).rows
            if flag:
                rows = rows[rows[:, FLAGS] & Flag.KEYFRAME != 0]
            if len(times := rows[rows[:, TIME] <= start_ns, TIME]):
                return int(times.max())
        return start_ns


def _bound(name: str, time_ns: float | None) -> int | None:
    """A bound may be written as 1e9, or be infinite."""
    if time_ns is None:
        return None
    if not isinstance(time_ns, int | float | np.integer) or math.isnan(time_ns):
        raise InvalidError(f"{name} is a number of nanoseconds, not {time_ns!r:.60}")
    return math.ceil(min(max(time_ns, -1e20), 1e20)) if isinstance(time_ns, float) else int(time_ns)


def _clamped(time_ns: int) -> int:
    return min(max(time_ns, EARLIEST_NS), LATEST_NS)


def _within(segment: Segment, limits: dict[int, tuple[int, int, int]]) -> Entries:
    """The SAMPLES blocks that reach into their channel's span of time."""
    size = max(segment.channels, default=0) + 1
    chosen, firsts, lasts = np.zeros(size, bool), np.zeros(size, np.int64), np.zeros(size, np.int64)
    for number, (first, last, _) in limits.items():
        chosen[number], firsts[number], lasts[number] = True, first, last

    def wanted(entries: Entries) -> np.typing.NDArray[np.bool_]:
        described = entries["channel"] < size
        numbers = np.where(described, entries["channel"], 0)
        overlaps = (entries["max_time_ns"] >= firsts[numbers]) & (
            entries["min_time_ns"] <= lasts[numbers]
        )
        mask: np.typing.NDArray[np.bool_] = (entries["type"] == Type.SAMPLES) & described
        return mask & chosen[numbers] & overlaps

    return segment.entries(wanted)


def _with_breaks(groups: Iterator[Group]) -> Iterator[Group]:
    """Marks a gap wherever a video packet does not follow the packet that it was coded after.

    That happens after a crash, and where a simulator's time began anew during the recording.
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
