"""Holds one subscriber's samples until they are due."""

import asyncio
import bisect
import heapq
import itertools
import time
from collections.abc import Callable, Iterator

from sensorloop_bus.parcel import Parcel

# A subscriber that releases samples itself gets them from 15 to 25 ms early; any other gets them
# up to 1 ms late. Samples that are due within one step travel together.
EARLY_NS, EARLY_STEP_NS = 25_000_000, 10_000_000
STEP_NS = 1_000_000


class Timetable:
    def __init__(self, early: bool, release: Callable[[list[Parcel]], None]) -> None:
        self._lead_ns, self._step_ns = (EARLY_NS, EARLY_STEP_NS) if early else (0, STEP_NS)
        self._release = release
        self._held: list[tuple[int, int, Parcel]] = []
        self._order = itertools.count()
        # When each channel's last held parcel leaves; none after it may leave sooner.
        self._floors: dict[str, int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, parcels: list[Parcel]) -> None:
        if not self._held and not any(parcel.message.due_ns for parcel in parcels):
            self._release(parcels)
            return
        now_ns = time.monotonic_ns()
        for parcel in parcels:
            name = parcel.stream.channel.name
            for leaves_ns, piece in self._pieces(parcel, now_ns):
                leaves_ns = self._floors[name] = max(leaves_ns, self._floors.get(name, 0))
                heapq.heappush(self._held, (leaves_ns, next(self._order), piece))
        self._run(now_ns)

    def catch_up(self, now_ns: int) -> bool:
        """Lets go what is due, ahead of its timer. Returns whether it holds more."""
        if self._held and self._held[0][0] <= now_ns:
            self._run(now_ns)
        return bool(self._held)

    def flush(self) -> None:
        """Lets all go now."""
        self._run(max(self._floors.values(), default=0))

    def clear(self) -> None:
        self._held.clear()
        self._run(0)

    def _pieces(self, parcel: Parcel, now_ns: int) -> Iterator[tuple[int, Parcel]]:
        def leaves(due_ns: int) -> int:
            return max(now_ns, due_ns + -due_ns % self._step_ns - self._lead_ns)

        due = parcel.message.due_ns
        if not due or leaves(due[0]) == leaves(due[-1]):
            yield leaves(due[0] if due else 0), parcel
            return
        times, bounds, rising = [], [0], due[:]
        while bounds[-1] < len(rising):
            times.append(leaves(rising[bounds[-1]]))
            bounds.append(bisect.bisect_right(rising, times[-1], bounds[-1], key=leaves))
        yield from zip(times, parcel.parts(bounds), strict=True)

    def _run(self, now_ns: int | None = None) -> None:
        now_ns = time.monotonic_ns() if now_ns is None else now_ns
        ready = []
        while self._held and self._held[0][0] <= now_ns:
            ready.append(heapq.heappop(self._held)[2])
        if self._timer:
            self._timer.cancel()
        if self._held:
            # The loop's timers count whole milliseconds, and round.
            delay = max((self._held[0][0] - now_ns) / 1e9, 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay, self._run)
        else:
            self._timer = None
            self._floors.clear()
        if ready:
            self._release(ready)
