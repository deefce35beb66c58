"""When each recorded sample is due."""

import numpy as np

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError

MIN_RATE, MAX_RATE = 0.1, 10.0
# A longer silence on all channels is taken for a jump of the clock, and is not waited out.
MAX_SILENCE_NS = 60 * 10**9


class ReplayClock:
    """Due times are sums from one origin, so that errors of waking up never add up."""

    def __init__(self, rate: float, start_ns: int | None) -> None:
        if not MIN_RATE <= rate <= MAX_RATE:
            raise InvalidError(f"the rate is from {MIN_RATE:g} to {MAX_RATE:g}, not {rate:g}")
        self.origin_ns = 0
        """The monotonic time at which the replay's first moment is due."""
        self.skipped_ns = 0
        self._rate = rate
        self._recorded_ns = start_ns
        self._elapsed_ns = 0
        self._last_offset_ns = -1

    def offsets(self, times_ns: Ints) -> Ints:
        """For the next recorded times, in order: how long after the origin each is due.

        What is before the start is due at once. No two are equal, so they also fix the order.
        """
        if self._recorded_ns is None:
            self._recorded_ns = int(times_ns[0])
        times_ns = np.maximum(times_ns, self._recorded_ns)
        # Unsigned, since two times can be more than 2**63 apart.
        steps = np.diff(times_ns, prepend=self._recorded_ns).view(np.uint64)
        jumps = steps > MAX_SILENCE_NS
        self.skipped_ns += sum(steps[jumps].tolist())
        elapsed = self._elapsed_ns + np.cumsum(np.where(jumps, 0, steps), dtype=np.int64)
        self._recorded_ns, self._elapsed_ns = int(times_ns[-1]), int(elapsed[-1])
        counts = np.arange(len(elapsed))
        floors = np.maximum(
            (elapsed / self._rate).astype(np.int64) - counts, self._last_offset_ns + 1
        )
        offsets: Ints = np.maximum.accumulate(floors) + counts
        self._last_offset_ns = int(offsets[-1])
        return offsets
