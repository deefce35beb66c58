"""Each channel's clock against the host's, from its samples' times and their publication."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sensorloop.batch import PUBLISH, TIME, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.rhythm import GAP_PERIODS, regular_period_ns
from sensorloop.v1.recorder_pb2 import ChannelClock

SECOND_NS = 10**9
WINDOW_SECONDS = 60
LEAST_DRIFT_SECONDS = 6
# From so many of its last intervals comes the period of a channel that declares none.
PERIOD_INTERVALS = 64
MAX_WAITING_SAMPLES = 1 << 16
# Turns the median of absolute deviations into a standard deviation.
_MAD_TO_SIGMA = 1.4826


@dataclass
class _Second:
    """One second of the host's time. A delay is a publication's time less its sample's."""

    number: int
    publish_ns: int
    least_delay_ns: int
    squared_steps: float = 0.0
    steps: int = 0


class _Tracker:
    """Delays only ever add to an offset, so the least of each second is what follows the clock."""

    def __init__(self, channel: Channel, limit_ppm: float) -> None:
        self.channel, self._limit_ppm = channel, limit_ppm
        self.waiting: list[Ints] = []
        self._seconds: deque[_Second] = deque(maxlen=WINDOW_SECONDS)
        self._last_time: Ints = np.zeros(0, np.int64)
        self._last_delay: Ints = np.zeros(0, np.int64)
        self._intervals: Ints = np.zeros(0, np.int64)
        self.health = ChannelClock(channel=channel.name)

    def update(self) -> None:
        if not self.waiting:
            return
        times, published = np.concatenate(self.waiting).T
        self.waiting = []
        # A new message, since other threads may be reading the last one.
        health = ChannelClock()
        health.CopyFrom(self.health)
        self._count_gaps(health, times)
        # Of samples that were published together, all but the last have waited for that one.
        last = np.append(published[1:] != published[:-1], True)
        self._follow_delays(published[last], published[last] - times[last])
        self._judge(health)
        self.health = health

    def _count_gaps(self, health: ChannelClock, times: Ints) -> None:
        intervals = np.diff(np.concatenate([self._last_time, times]))
        self._last_time = times[-1:].copy()
        if not len(intervals):
            return
        self._intervals = np.concatenate([self._intervals, intervals])[-PERIOD_INTERVALS:].copy()
        health.longest_interval_ns = max(health.longest_interval_ns, int(intervals.max()))
        if period := self._period_ns():
            health.gaps += int(np.count_nonzero(intervals > GAP_PERIODS * period))

    def _period_ns(self) -> float:
        rate_hz = self.channel.rate_hz
        return SECOND_NS / rate_hz if rate_hz else regular_period_ns(self._intervals)

    def _follow_delays(self, published: Ints, delays: Ints) -> None:
        # From one delay to the next, drift does not show and jitter shows twice.
        steps = np.diff(np.concatenate([self._last_delay, delays])).astype(float)
        self._last_delay = delays[-1:].copy()
        numbers = published // SECOND_NS
        starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()][-WINDOW_SECONDS:]
        unstepped = len(delays) - len(steps)
        for start, stop in zip(starts, [*starts[1:], len(delays)], strict=True):
            least = start + int(delays[start:stop].argmin())
            second = _Second(int(numbers[start]), int(published[least]), int(delays[least]))
            if not self._seconds or self._seconds[-1].number != second.number:
                self._seconds.append(second)
            elif second.least_delay_ns < (known := self._seconds[-1]).least_delay_ns:
                known.publish_ns, known.least_delay_ns = second.publish_ns, second.least_delay_ns
            own = steps[max(start - unstepped, 0) : stop - unstepped]
            self._seconds[-1].squared_steps += float(np.square(own).sum())
            self._seconds[-1].steps += len(own)

    def _judge(self, health: ChannelClock) -> None:
        seconds = list(self._seconds)
        health.offset_ns = min(second.least_delay_ns for second in seconds[-2:])
        steps = sum(second.steps for second in seconds)
        health.jitter_ns = (
            sum(second.squared_steps for second in seconds) / (2 * steps or 1)
        ) ** 0.5
        # The last second is not over. Medians, so that a stall or a step of a clock is no drift.
        whole, lag = seconds[:-1], max(1, len(seconds) // 4)
        slopes = [
            (a.least_delay_ns - b.least_delay_ns) / (b.publish_ns - a.publish_ns) * 1e6
            for a, b in zip(whole, whole[lag:], strict=False)
            if b.publish_ns > a.publish_ns
        ]
        if len(slopes) >= LEAST_DRIFT_SECONDS - 1:
            health.drift_ppm = drift = float(np.median(slopes))
            doubt = _MAD_TO_SIGMA * float(np.median(np.abs(np.subtract(slopes, drift))))
            # A few slopes can agree by chance, so all the drift has to stand out of the jitter too.
            doubt = max(doubt, health.jitter_ns / (len(whole) * SECOND_NS) * 1e6)
            # A simulation's clock is not meant to keep the host's pace, and what is derived is
            # published when its job is done, which tells of the job and not of the clock.
            judged = self.channel.clock != "simulation" and not self.channel.source
            health.drifting |= judged and abs(drift) - 3 * doubt > self._limit_ppm


class ChannelClocks:
    """One thread adds and updates; any may ask for `health`."""

    def __init__(self, limit_ppm: float) -> None:
        self._limit_ppm = limit_ppm
        self._trackers: dict[str, _Tracker] = {}
        self._waiting = 0

    def add(self, batches: Sequence[Batch]) -> None:
        """Only takes note, as there are thousands of calls a second."""
        for channel, rows, _ in batches:
            if channel.latched or not len(rows):
                continue
            tracker = self._trackers.get(channel.name)
            if tracker is None or (tracker.channel is not channel and tracker.channel != channel):
                tracker = self._trackers[channel.name] = _Tracker(channel, self._limit_ppm)
            tracker.channel = channel
            tracker.waiting.append(rows[:, TIME : PUBLISH + 1])
            self._waiting += len(rows)
        if self._waiting > MAX_WAITING_SAMPLES:
            self.update()

    def update(self) -> None:
        self._waiting = 0
        for tracker in self._trackers.values():
            tracker.update()

    def health(self) -> list[ChannelClock]:
        return [tracker.health for _, tracker in sorted(self._trackers.copy().items())]
