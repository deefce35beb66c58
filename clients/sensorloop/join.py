"""Joining channels by measurement time."""

import bisect
from collections import deque
from collections.abc import Sequence
from numbers import Real
from operator import attrgetter
from typing import NamedTuple

from sensorloop.channel import Channel, checked_name, matches
from sensorloop.errors import InvalidError, LimitError
from sensorloop.sample import Sample
from sensorloop.sender import ROW_BYTES

# What is kept of each other channel while the lead is silent or behind.
MAX_HISTORY_BYTES = 256 << 20

_time = attrgetter("time_ns")


class Joined(NamedTuple):
    """A sample of the lead channel, and what each other channel last measured by then."""

    lead: Sample
    others: dict[str, Sample | None]
    """By channel name; None where nothing was measured within the maximum age."""


class Joiner:
    """Takes samples in the order in which they come, and pairs them by `time_ns`.

    A lead sample is `settled` once no better partner can come; `pop` pairs it in any case.
    """

    def __init__(self, lead: str, others: str | Sequence[str], max_age_ns: int) -> None:
        names = [others] if isinstance(others, str) else list(others)
        self.names = [lead, *names]
        for name in self.names:
            checked_name(name)  # A pattern would leave open what to wait for.
        if not names or matches(lead, names):
            raise InvalidError(f"{lead} has to be joined with one or more other channels")
        if not (isinstance(max_age_ns, int | float | Real) and max_age_ns >= 0):
            raise InvalidError(f"max_age_ns is a number from 0 up, not {max_age_ns!r}")
        self.leads: deque[Sample] = deque()
        self._lead = lead
        self._max_age_ns = max_age_ns
        self._histories: dict[str, deque[Sample]] = {name: deque() for name in names}
        self._history_bytes = dict.fromkeys(names, 0)
        self._dropped_ns: dict[str, int] = {}
        self._paired: deque[Joined] = deque()
        self._last: dict[str, tuple[Channel, int]] = {}
        self._in_old_run: set[str] = set()
        self._first: Channel | None = None

    def check_clock(self, channel: Channel) -> None:
        first = self._first = self._first or channel
        if channel.clock != first.clock:
            raise InvalidError(
                f"cannot join {first.name} on the {first.clock} clock with {channel.name} on "
                f"the {channel.clock} clock"
            )

    def add(self, sample: Sample) -> None:
        self.check_clock(sample.info)
        name = sample.channel
        if self._begins_anew(sample):
            self._start_run(name)
        if name == self._lead:
            self.leads.append(sample)
            return
        history = self._histories[name]
        if history and sample.time_ns < history[-1].time_ns:
            bisect.insort(history, sample, key=_time)
        else:
            history.append(sample)
        self._history_bytes[name] += len(sample.payload) + ROW_BYTES
        while self._history_bytes[name] > MAX_HISTORY_BYTES:
            self._dropped_ns[name] = history[0].time_ns
            self._forget_oldest(name)

    @property
    def waiting(self) -> int:
        """How many times `pop` can be called."""
        return len(self._paired) + len(self.leads)

    def settled(self) -> bool:
        """Whether every other channel has reached the time of the oldest lead sample."""
        if self._paired or not self.leads:
            return bool(self._paired)
        return all(
            history and (history[-1].time_ns >= self.leads[0].time_ns or history[-1].info.latched)
            for history in self._histories.values()
        )

    def pop(self) -> Joined:
        return self._paired.popleft() if self._paired else self._pair(self.leads.popleft())

    def _pair(self, lead: Sample) -> Joined:
        others: dict[str, Sample | None] = {}
        for name, history in self._histories.items():
            # The maximum age is also how far the lead's time may step back.
            horizon = lead.time_ns - self._max_age_ns
            while len(history) > 1 and history[1].time_ns <= horizon:
                self._forget_oldest(name)
            index = bisect.bisect_right(history, lead.time_ns, key=_time)
            if not index and self._dropped_ns.get(name, horizon - 1) >= horizon:
                raise LimitError(
                    f"{self._lead} is more than {MAX_HISTORY_BYTES >> 20} MiB behind {name}, "
                    "which is as much as a join keeps"
                )
            newest = history[index - 1] if index else None
            others[name] = newest if newest and newest.time_ns >= horizon else None
        return Joined(lead, others)

    def _begins_anew(self, sample: Sample) -> bool:
        """Whether its time has gone back as it does for a new replay, or a simulator's reset."""
        last = self._last.get(sample.channel)
        self._last[sample.channel] = sample.info, sample.time_ns
        if last is None:
            return False
        step_back = last[1] - sample.time_ns
        return step_back > self._max_age_ns or (step_back > 0 and sample.info is not last[0])

    def _start_run(self, name: str) -> None:
        """The first channel to begin anew ends the old run for all; the others only follow."""
        if name in self._in_old_run:
            self._in_old_run.remove(name)
            stale = [name]
        else:
            self._in_old_run = set(self.names) - {name}
            stale = [
                n for n, h in self._histories.items() if n == name or not (h and h[-1].info.latched)
            ]
        if name == self._lead or self._lead in self._in_old_run:
            while self.leads:
                self._paired.append(self._pair(self.leads.popleft()))
        for other in self._histories.keys() & stale:
            self._histories[other].clear()
            self._history_bytes[other] = 0
            self._dropped_ns.pop(other, None)

    def _forget_oldest(self, name: str) -> None:
        self._history_bytes[name] -= len(self._histories[name].popleft().payload) + ROW_BYTES
