"""Where things are in a recording: its beginning, the range that is played, and its marks."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from sensorloop.batch import MISSED, SEQUENCE, TIME, Ints
from sensorloop.channel import Channel, matches
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.rec.format import Type
from sensorloop.rec.recording import Recording
from sensorloop.rec.selection import LATEST_NS
from sensorloop.v1.replay_pb2 import ReplayJob
from sensorloop_replay.cues import Cues

# A longer silence on all channels is taken for a jump of the clock, and is not waited out.
MAX_SILENCE_NS = 60 * 10**9
# From a lap's last sample to the next lap's first: the busiest channel's period, up to this.
MAX_LAP_PAUSE_NS = 10**9


class Axis:
    """The time of a drive, recorded or simulated, as far as faults need it."""

    def __init__(self, zero_ns: int, last_ns: int, shifts: dict[str, int]) -> None:
        self.zero_ns, self.last_ns, self.shifts = zero_ns, last_ns, shifts

    def seconds(self, position_ns: int) -> float:
        return (position_ns - self.zero_ns) / 1e9

    def moment(self, message: Any, name: str) -> int | None:
        """The position in a message's field NAME_ns or NAME_s, if it has either."""
        if message.HasField(f"{name}_s"):
            return after(self.zero_ns, getattr(message, f"{name}_s"), f"{name}_s")
        return int(getattr(message, f"{name}_ns")) if message.HasField(f"{name}_ns") else None


class Timeline(Axis):
    """Positions are times on the first clock that the recording met, of the replayed ones."""

    def __init__(self, recording: Recording, channels: Sequence[Channel], job: ReplayJob) -> None:
        self.recording = recording
        offsets = recording.offsets
        clocks = {channel.clock for channel in channels}
        self.clock = next((clock for clock in offsets if clock in clocks), channels[0].clock)
        self.shifts = {c: offset - offsets.get(self.clock, 0) for c, offset in offsets.items()}
        """What moves each clock's times onto the timeline."""
        if any(abs(shift) > LATEST_NS for shift in self.shifts.values()):
            raise InvalidError(f"{recording.path}: its clocks are too far apart to be merged")
        self._summaries = {s.channel.name: s for s in recording.summary() if s.count}
        self._spans = {
            name: ((s.start_ns or 0) + shift, (s.end_ns or 0) + shift)
            for name, s in self._summaries.items()
            for shift in [self.shifts.get(s.channel.clock, 0)]
        }
        # Less the samples from before its start with which a cut or a ring begins.
        self._own = {s.channel.name: s for s in recording.summary(carried=False) if s.count}
        self._played = [c for c in channels if c.name in self._spans]
        self.zero_ns = self._beginning(list(recording.channels.values()))
        """What seconds count from. It does not depend on the channels that are chosen."""
        self.last_ns = max((self._spans[c.name][1] for c in self._played), default=self.zero_ns)
        self.last_ns = max(self.last_ns, first_ns := self._beginning(self._played))
        start_ns, end_ns = self.moment(job, "start"), self.moment(job, "end")
        self.from_beginning = start_ns is None
        self.start_ns = first_ns if start_ns is None else start_ns
        self.end_ns = min(self.last_ns + self._lap_pause_ns(), LATEST_NS)
        """The end of a lap, which is left out."""
        self.is_cut = end_ns is not None and end_ns <= self.last_ns
        if end_ns is not None and self.is_cut:
            self.end_ns = end_ns
        if self.start_ns > self.last_ns or self.start_ns >= self.end_ns:
            raise InvalidError(
                f"there is nothing to play from {self.seconds(self.start_ns):g} s to "
                f"{self.seconds(self.end_ns):g} s; the last sample is at "
                f"{self.seconds(self.last_ns):g} s"
            )

    def marks(self, pattern: str) -> list[tuple[int, str]]:
        """The positions and names of the marks that match. One beyond the samples is moved in."""
        shift = next(iter(self.shifts.values()), 0)
        found = [
            (min(max(mark.time_ns + shift, self.zero_ns), self.last_ns), name)
            for mark in self.recording.marks
            if matches(name := mark.name, [pattern])
        ]
        if not found:
            names = ", ".join(sorted({mark.name for mark in self.recording.marks})[:20]) or "none"
            raise NotFoundError(f"the recording has no mark {pattern!r}; it has {names}")
        return found

    @cached_property
    def period_ns(self) -> int:
        """What each lap adds to all times. Video begins at a keyframe, perhaps before the start."""
        first_ns = self.start_ns
        for channel in self._played:
            if channel.encoding in VIDEO and not channel.latched:
                shift = self.shifts[channel.clock]
                times = self._rows_from(channel.name, self.start_ns - shift)[:1, TIME]
                first_ns = min([first_ns, *(times + shift).tolist()])
        return self.end_ns - first_ns

    def lap_ns(self, lap: int) -> int:
        """What has been added to all times in that lap."""
        return lap and lap * self.period_ns

    @cached_property
    def sequence_steps(self) -> dict[str, int]:
        """What each lap adds to each channel's sequence numbers."""
        steps = {}
        for name in {channel.name for channel in self._played}:
            summary = self._summaries[name]
            first = self._rows_from(name, None)[:, SEQUENCE].min()
            last = self._last_rows(name)[:, SEQUENCE].max()
            steps[name] = max(summary.count, int(last) - int(first) + 1)
        return steps

    def trailing_gap(self, name: str) -> int:
        """How many samples were lost after the channel's last one."""
        summary = self._summaries.get(name)
        if not summary or not summary.missed or self.is_cut:
            return 0
        total = 0
        for segment in self.recording.segments:
            gaps = segment.entries(lambda entries: entries["type"] == Type.GAP)
            numbers = [number for number, c in segment.channels.items() if c.name == name]
            last = np.isin(gaps["channel"], numbers) & (gaps["max_time_ns"] == summary.end_ns)
            total += int(gaps["count"][last].sum())
        return max(0, total - int(self._last_rows(name)[:, MISSED].sum()))

    @cached_property
    def interleaved(self) -> bool:
        """False for a file that was written channel after channel, whose order says nothing."""
        segment, *others = self.recording.segments
        rows = segment.summary[segment.summary["type"] == Type.SAMPLES]
        by_channel = (rows[rows["channel"] == number] for number in np.unique(rows["channel"]))
        spans = sorted((own["min_arrival"].min(), own["count"].sum()) for own in by_channel)
        return bool(others) or any(b < a + count for (a, count), (b, _) in pairwise(spans))

    def _beginning(self, channels: Sequence[Channel]) -> int:
        """Neither a latched sample counts, which can be old, nor one that is stamped 0 in error."""
        own = [self._own[channel.name] for channel in channels if channel.name in self._own]
        carried = [self._summaries[c.name] for c in channels if c.name in self._summaries]
        firsts = []
        for summary in [s for s in own if not s.channel.latched] or own or carried:
            channel = summary.channel
            first_ns = (summary.start_ns or 0) + self.shifts.get(channel.clock, 0)
            if summary.start_ns == 0 and (summary.end_ns or 0) > MAX_SILENCE_NS * summary.count:
                times = self._rows_from(channel.name, 1)[:, TIME]
                first_ns += int(times[times > 0][:1].sum())
            firsts.append(first_ns)
        return min(firsts, default=0)

    def _lap_pause_ns(self) -> int:
        periods = [
            (end_ns - start_ns) // (count - 1)
            for channel in self._played
            for start_ns, end_ns in [self._spans[channel.name]]
            if end_ns > start_ns and (count := self._summaries[channel.name].count) > 1
        ]
        return max(1, min([MAX_LAP_PAUSE_NS, *periods]))

    def _rows_from(self, name: str, start_ns: int | None) -> Ints:
        """The first few samples of a channel, from a time on its own clock."""
        group = next(self.recording.groups(name, start_ns=start_ns), None)
        return Cues.of(group.batches if group else []).rows

    def _last_rows(self, name: str) -> Ints:
        end_ns = self._summaries[name].end_ns
        groups = self.recording.groups(name, start_ns=end_ns)
        rows = Cues.of([batch for group in groups for batch in group.batches]).rows
        return rows[np.flatnonzero(rows[:, TIME] == end_ns)]


def after(position_ns: int, seconds: float, name: str) -> int:
    """The position so many seconds later, as far as positions go."""
    if not math.isfinite(seconds):
        raise InvalidError(f"{name} is a number of seconds, not {seconds}")
    later_ns = position_ns + round(min(max(seconds, -1e11), 1e11) * 1e9)
    return min(max(later_ns, -LATEST_NS), LATEST_NS)
