"""All that a replay plays, lap after lap: samples, triggers and ticks, on one axis of time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sensorloop.batch import SEQUENCE, SIZE, TIME, Batch, new_rows
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.v1.replay_pb2 import ReplayJob
from sensorloop_replay import arrival
from sensorloop_replay.cues import ELAPSED, POSITION, Cues
from sensorloop_replay.progress import Places
from sensorloop_replay.timeline import MAX_SILENCE_NS, Timeline

TICK = np.dtype([("position_ns", "<i8")])
DEFAULT_CLOCK_HZ, MAX_CLOCK_HZ = 100.0, 10_000.0
TICKS_AT_ONCE = 4096


class Page(NamedTuple):
    """The next cues, at least one, and all of one lap."""

    lap: int
    cues: Cues
    skipped_ns: int = 0
    """Silence that was left out, before or between them."""


def clock_channel(job: ReplayJob, timeline: Timeline) -> Channel | None:
    if not (job.clock_hz == 0 or 0.001 <= job.clock_hz <= MAX_CLOCK_HZ):
        raise InvalidError(f"clock_hz is from 0.001 to {MAX_CLOCK_HZ:g}, not {job.clock_hz:g}")
    if not job.clock_channel:
        return None
    rate_hz = job.clock_hz or DEFAULT_CLOCK_HZ
    return Channel(job.clock_channel, "struct", clock=timeline.clock, rate_hz=rate_hz, dtype=TICK)


class Score:
    def __init__(
        self,
        timeline: Timeline,
        channels: Sequence[Channel],
        triggers: Cues,
        clock: Channel | None,
        laps: int | None,
    ) -> None:
        """`triggers` are those of one lap, by position. Without `laps` it never ends."""
        self._timeline, self._channels, self._triggers = timeline, channels, triggers
        self._clock, self._laps = clock, laps
        self.names = {channel.name for channel in channels}
        """Of its recorded channels."""

    def pages(
        self, lap: int, start_ns: int | None, elapsed_ns: int, places: Places
    ) -> Iterator[Page]:
        """From a position, or a lap's beginning, which is played at `elapsed_ns`."""
        pages = self._timed(lap, start_ns, elapsed_ns, places)
        return self._with_ticks(pages, self._clock, elapsed_ns) if self._clock else pages

    def _timed(
        self, first_lap: int, start_ns: int | None, elapsed_ns: int, places: Places
    ) -> Iterator[Page]:
        timeline = self._timeline
        if start_ns is None and (first_lap or not timeline.from_beginning):
            start_ns = timeline.start_ns
        position_ns = timeline.start_ns if start_ns is None else start_ns
        for lap in itertools.count(first_lap) if not self._laps else range(first_lap, self._laps):
            floor_ns, empty = timeline.start_ns if start_ns is None else start_ns, True
            chunks = arrival.read(timeline, self._channels, start_ns, places)
            for cues in self._with_triggers(chunks, floor_ns):
                positions = cues.rows[:, POSITION]
                early_ns = floor_ns - positions.item(0) if empty and start_ns is None else 0
                np.maximum(positions, floor_ns, out=positions)
                # Unsigned, since two times can be more than 2**63 apart.
                steps = np.diff(positions, prepend=position_ns).view(np.uint64)
                jumps = steps > MAX_SILENCE_NS
                skipped_ns = sum(steps[jumps].tolist()) + early_ns * (early_ns > MAX_SILENCE_NS)
                steps[jumps] = 0
                cues.rows[:, ELAPSED] = elapsed_ns + steps.cumsum(dtype=np.int64)
                position_ns, elapsed_ns = positions.item(-1), cues.rows.item(-1, ELAPSED)
                if lap:
                    self._advance(cues, lap)
                empty = False
                yield Page(lap, cues, skipped_ns)
            if lap + 1 == self._laps or (empty and lap > first_lap):
                return
            start_ns, places = timeline.start_ns, {}
            position_ns = min(position_ns - timeline.period_ns, start_ns)

    def _with_triggers(self, chunks: Iterable[Cues], start_ns: int) -> Iterator[Cues]:
        left = self._triggers[self._triggers.rows[:, POSITION] >= start_ns]
        for cues in chunks:
            if count := left.count_until(POSITION, cues.rows.item(-1, POSITION)):
                cues, left = Cues.merged([left[:count], cues], POSITION), left[count:]
            yield cues
        if left:
            yield left

    def _advance(self, cues: Cues, lap: int) -> None:
        """Makes times and sequence numbers go on from the lap before."""
        timeline, rows = self._timeline, cues.rows
        channels = [channel for channel, _ in cues.sources]
        for owner, channel in enumerate(channels):
            if channel.latched:
                start_ns = timeline.start_ns - timeline.shifts.get(channel.clock, 0)
                rows[(cues.owners == owner) & (rows[:, TIME] < start_ns), TIME] = start_ns
        steps = [timeline.sequence_steps.get(c.name, len(self._triggers)) for c in channels]
        rows[:, SEQUENCE] += lap * np.array(steps)[cues.owners]
        rows[:, TIME] += timeline.lap_ns(lap)

    def _with_ticks(self, pages: Iterable[Page], clock: Channel, start_ns: int) -> Iterator[Page]:
        period_ns = round(1e9 / clock.rate_hz)
        number = start_ns // period_ns + bool(start_ns)
        for lap, cues, skipped_ns in pages:
            while cues:
                stop = min(cues.rows.item(-1, ELAPSED) // period_ns + 1, number + TICKS_AT_ONCE)
                ticks = new_rows(max(0, stop - number))
                ticks[:, SEQUENCE] = np.arange(number, stop)
                ticks[:, ELAPSED] = ticks[:, SEQUENCE] * period_ns
                following = cues.rows[cues.rows[:, ELAPSED].searchsorted(ticks[:, ELAPSED])]
                positions = following[:, POSITION] - following[:, ELAPSED] + ticks[:, ELAPSED]
                ticks[:, POSITION], ticks[:, SIZE] = positions, TICK.itemsize
                ticks[:, TIME] = positions + self._timeline.lap_ns(lap)
                batch = Batch.packed(clock, ticks, memoryview(positions.astype("<i8").tobytes()))
                number = max(number, stop)
                count = cues.count_until(ELAPSED, number * period_ns, inclusive=False)
                yield Page(lap, Cues.merged([Cues.of([batch]), cues[:count]], ELAPSED), skipped_ns)
                cues, skipped_ns = cues[count:], 0
