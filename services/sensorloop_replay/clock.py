"""The one clock of a replay: when each moment of it is due."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError

MIN_RATE, MAX_RATE = 0.1, 10.0
# Further behind than this, all channels slow down together instead of catching up in a burst.
MAX_LATE_NS = 100_000_000


def checked_rate(rate: float) -> float:
    if not (MIN_RATE <= rate <= MAX_RATE or rate == math.inf):
        raise InvalidError(
            f"the rate is from {MIN_RATE:g} to {MAX_RATE:g}, or unlimited, not {rate:g}"
        )
    return rate


class ReplayClock:
    """Turns elapsed recorded time into the host's monotonic time, and owns rate and pause.

    Every due time is computed from one anchor, so errors of waking up never add up. The anchor
    moves only at a change, and never to before what has been sent ahead. It starts paused.
    """

    def __init__(
        self, rate: float, lead_ns: int, now: Callable[[], int] = time.monotonic_ns
    ) -> None:
        """`lead_ns` is how long before its due time a sample has to be sent."""
        self.rate = checked_rate(rate)
        self.lead_ns, self.now = lead_ns, now
        self.paused = True
        self.slowed_ns = 0
        self.sent_ns = 0
        """The elapsed time of the last sample that was sent."""
        self.last_due_ns = 0
        self._awaited_ns = 0
        # The anchor: one moment as elapsed time, as the host's, and as elapsed time over the rate.
        self._elapsed_ns = self._host_ns = self._scaled_ns = 0

    @property
    def timed(self) -> bool:
        return not self.paused and self.rate != math.inf

    def pause(self) -> None:
        self.settle()
        self.paused = True

    def resume(self) -> None:
        if self.paused:
            self.settle()
            self.paused = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Time stands meanwhile."""
        paused = self.paused
        self.pause()
        try:
            yield
        finally:
            if not paused:
                self.resume()

    def set_rate(self, rate: float) -> None:
        checked_rate(rate)
        self.settle()
        self.rate = rate

    def go_on_from(self, elapsed_ns: int, scaled_ns: int) -> None:
        """Takes over from the clock of a run before a restart."""
        self.sent_ns, self._elapsed_ns, self._scaled_ns = elapsed_ns, elapsed_ns, scaled_ns

    def settle(self) -> int:
        """Anchors at the first moment that can still be changed, and gives its elapsed time."""
        host_ns = max(self.now() + self.lead_ns, self.last_due_ns)
        elapsed_ns = max(self.sent_ns, self._elapsed_ns)
        if self.timed:
            # It passes no sample that is about to be sent, which a lower rate would make late.
            limit_ns = self._awaited_ns if self._awaited_ns > elapsed_ns else math.inf
            elapsed_ns = int(max(self.sent_ns, min(self.elapsed_at(host_ns), limit_ns)))
        self._scaled_ns += round((elapsed_ns - self._elapsed_ns) / self._pace)
        self._elapsed_ns, self._host_ns = elapsed_ns, host_ns
        return elapsed_ns

    def elapsed_at(self, host_ns: int) -> int:
        return self._elapsed_ns + math.floor((host_ns - self._host_ns) * self._pace)

    def wait_ns(self, elapsed_ns: int) -> int:
        """How long until that moment has to be sent. If it is long past, the replay slips."""
        self._awaited_ns = elapsed_ns
        ahead_ns = self._host_ns + self._since_anchor(elapsed_ns) - self.now()
        if ahead_ns < -MAX_LATE_NS:
            self._host_ns -= ahead_ns
            self.slowed_ns -= ahead_ns
        return ahead_ns - self.lead_ns

    def host_times(self, elapsed_ns: Ints) -> Ints:
        """When those moments are due. Unless it is `timed` that is now, a nanosecond apart."""
        if not self.timed:
            return max(self.now(), self.last_due_ns + 1) + np.arange(len(elapsed_ns))
        return self._host_ns + self._all_since_anchor(elapsed_ns)

    def scaled(self, elapsed_ns: Ints) -> Ints:
        """Each stretch of elapsed time over its rate. An unlimited rate counts as 1."""
        return self._scaled_ns + self._all_since_anchor(elapsed_ns)

    def commit(self, elapsed_ns: Ints) -> Ints:
        """The due times of the next samples. No two are equal, so they also fix the order."""
        counts = np.arange(len(elapsed_ns))
        floors = np.maximum(self.host_times(elapsed_ns) - counts, self.last_due_ns + 1)
        due_ns: Ints = np.maximum.accumulate(floors) + counts
        self.sent_ns, self.last_due_ns = max(self.sent_ns, elapsed_ns.item(-1)), due_ns.item(-1)
        return due_ns

    @property
    def _pace(self) -> float:
        return 1.0 if self.rate == math.inf else self.rate

    def _since_anchor(self, elapsed_ns: int) -> int:
        return int((elapsed_ns - self._elapsed_ns) / self._pace)

    def _all_since_anchor(self, elapsed_ns: Ints) -> Ints:
        return ((elapsed_ns - self._elapsed_ns) / self._pace).astype(np.int64)
