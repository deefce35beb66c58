"""Which blocks hold some channels' samples in a span of time, found by reading little index."""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sensorloop.batch import ARRIVAL, FLAGS, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError
from sensorloop.rec.format import NO_CHANNEL, BlockFlag, Type
from sensorloop.rec.index import Entries, Mask
from sensorloop.rec.merge import Key, Run, Unread
from sensorloop.rec.segment import Filter, Segment
from sensorloop.sample import Flag

EARLIEST_NS, LATEST_NS = -(1 << 63), (1 << 63) - 1
# Arrival counts within a file. This puts a later segment's samples after an earlier one's.
_SEGMENT_SHIFT = 44
_KEY_FIELDS = ["min_time_ns", "min_arrival", "offset", "channel"]


class Span(NamedTuple):
    """The times that are wanted of one channel, on its own clock. Both ends are included."""

    first: int
    last: int
    start: int
    """What lies before this only leads up to it."""
    shift_ns: int
    """What moves its clock onto the merged timeline."""

    def clip(self, batch: Batch) -> Batch:
        if (self.first, self.last) == (EARLIEST_NS, LATEST_NS):
            return batch
        times = batch.rows[:, TIME]
        return batch.take((self.first <= times) & (times <= self.last))


class Selection:
    """Channels from `start_ns` until before `end_ns`, and what leads up to the start.

    That is video since its last keyframe, and with `latched` a latched channel's last sample.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        shifts: Mapping[Channel, int],
        start_ns: float | None,
        end_ns: float | None,
        latched: bool,
    ) -> None:
        self.segments = segments
        self.spans: dict[Channel, Span] = {}
        start_ns, end_ns = as_bound("start_ns", start_ns), as_bound("end_ns", end_ns)
        for channel, shift in shifts.items():
            first = start = EARLIEST_NS if start_ns is None else clamped(start_ns - shift)
            last = LATEST_NS if end_ns is None else clamped(end_ns - shift - 1)
            led_in = channel.encoding in VIDEO or (latched and channel.latched)
            if start_ns is not None and led_in:
                first = self._lead_in(channel, start)
            self.spans[channel] = Span(first, last, start, shift)

    def filter(self, segment: Segment, kind: Type = Type.SAMPLES) -> Filter:
        """For the blocks of `segment` that reach into their channel's span."""
        return _overlapping(segment, self.spans, kind)

    def unread(self) -> Iterator[Unread]:
        """The blocks by their first samples. An index block is read when its turn may have come."""
        # Of equal keys an index block comes first, since it may list a block that has that key.
        heap: list[tuple[Key, bool, int, int, Span | None]] = []
        filters = [self.filter(segment) for segment in self.segments]

        def keyed(place: int, entries: Entries) -> Iterator[tuple[Key, int, Span]]:
            channels = self.segments[place].channels
            for time_ns, arrival, offset, number in entries[_KEY_FIELDS].tolist():
                if span := self.spans.get(channels[number]):
                    key = time_ns + span.shift_ns, arrival + (place << _SEGMENT_SHIFT)
                    yield key, offset, span

        for place, segment in enumerate(self.segments):
            rows = keyed(place, segment.select(segment.summary, filters[place]))
            for offset, group in itertools.groupby(rows, lambda row: row[1]):
                heap.append((min([row[0] for row in group]), False, place, offset, None))
        heapq.heapify(heap)
        expanded = set()
        while heap:
            key, _, place, offset, span = heapq.heappop(heap)
            if span:
                yield Unread(key, partial(self._load, place, offset, span))
            elif (place, offset) not in expanded:
                expanded.add((place, offset))
                entries = self.segments[place].entries_at(offset, filters[place])
                for key, offset, span in keyed(place, entries):
                    heapq.heappush(heap, (key, True, place, offset, span))

    def _load(self, place: int, offset: int, span: Span) -> Run:
        batch = self.segments[place].batch(offset)
        if place:
            batch.rows[:, ARRIVAL] += place << _SEGMENT_SHIFT
        return Run.sorted(span.clip(batch), span.shift_ns)

    def _lead_in(self, channel: Channel, start_ns: int) -> int:
        """The time of the last keyframe, or latched sample, that is not after `start_ns`."""
        video = channel.encoding in VIDEO
        before = {channel: Span(EARLIEST_NS, start_ns, EARLIEST_NS, 0)}

        def newest_first(entries: Entries) -> list[tuple[int, int]]:
            entries = entries[entries["flags"] & BlockFlag.KEYFRAME != 0] if video else entries
            return sorted(entries[["min_time_ns", "offset"]].tolist(), reverse=True)

        filters = [_overlapping(segment, before, Type.SAMPLES) for segment in self.segments]
        indexes = [
            (time_ns, place, offset)
            for place, segment in enumerate(self.segments)
            for time_ns, offset in newest_first(segment.select(segment.summary, filters[place]))
        ]
        for _, place, at in sorted(indexes, reverse=True):
            segment = self.segments[place]
            for _, offset in newest_first(segment.entries_at(at, filters[place])):
                rows = segment.batch(offset).rows
                if video:
                    rows = rows[rows[:, FLAGS] & Flag.KEYFRAME != 0]
                if len(times := rows[rows[:, TIME] <= start_ns, TIME]):
                    return int(times.max())
        return start_ns


def as_bound(name: str, time_ns: float | None) -> int | None:
    """A bound may be written as 1e9, or be infinite."""
    if time_ns is None:
        return None
    if not isinstance(time_ns, int | float | np.integer) or math.isnan(time_ns):
        raise InvalidError(f"{name} is a number of nanoseconds, not {time_ns!r:.60}")
    return math.ceil(min(max(time_ns, -1e20), 1e20)) if isinstance(time_ns, float) else int(time_ns)


def clamped(time_ns: int) -> int:
    return min(max(time_ns, EARLIEST_NS), LATEST_NS)


def _overlapping(segment: Segment, spans: Mapping[Channel, Span], kind: Type) -> Filter:
    # One place more than there are channels, for the ids that are none of them.
    size = min(max(segment.channels, default=0) + 1, NO_CHANNEL)
    chosen = np.zeros(size + 1, bool)
    firsts, lasts = np.zeros((2, size + 1), np.int64)
    for name in segment.numbers.keys() & {channel.name for channel in spans}:
        for number in segment.numbers[name]:
            if number < size and (span := spans.get(segment.channels[number])):
                chosen[number], firsts[number], lasts[number] = True, span.first, span.last

    def wanted(entries: Entries) -> Mask:
        numbers = np.minimum(entries["channel"], size)
        mask: Mask = (entries["type"] == kind) & chosen[numbers]
        mask &= entries["max_time_ns"] >= firsts[numbers]
        mask &= entries["min_time_ns"] <= lasts[numbers]
        return mask

    return wanted
