"""A subscription that pairs the samples of a lead channel with those of others."""

import math
import time
from collections import deque

from sensorloop.bus.link import TICK_SECONDS
from sensorloop.bus.subscription import Source, Subscription
from sensorloop.join import Joined, Joiner
from sensorloop.sample import Sample


class Join(Source[Joined]):
    """Each sample of a lead channel with its partners, which get `wait` seconds to arrive."""

    def __init__(self, samples: Subscription, joiner: Joiner, wait: float) -> None:
        super().__init__(samples.receiver)
        self._samples, self._joiner, self._wait = samples, joiner, wait
        self._expiries: deque[float] = deque()
        self._last: Sample | None = None
        for channel in self.receiver.channels():
            joiner.check_clock(channel)

    def close(self) -> None:
        super().close()
        self._samples.close()

    def _fill(self, deadline: float) -> None:
        joiner, expiries = self._joiner, self._expiries
        while not joiner.settled():
            if expiries and self._waited_ns(joiner.leads[0]) > self._wait * 1e9:
                break
            limit = min(deadline, expiries[0] if expiries else math.inf)
            arrived = self._samples.wait(None if limit == math.inf else limit - time.monotonic())
            if arrived and (sample := next(self._samples, None)):
                joiner.add(sample)
                self._last = sample
                if joiner.waiting > len(expiries):
                    expiries.append(time.monotonic() + self._wait)
            elif self.receiver.closed.is_set() or limit == deadline:
                return
            elif self.receiver.lockstep:
                expiries[0] = time.monotonic() + max(self._wait, TICK_SECONDS)
            else:
                break
        expiries.popleft()
        self._ready.put([joiner.pop()], 1)

    def _waited_ns(self, lead: Sample) -> int:
        """A slow caller never finds the queue empty, so the samples' own stamps end its waits.

        In lockstep nothing else does: the result must not depend on anybody's speed.
        """
        last = self._last or lead
        if self.receiver.lockstep:
            return last.time_ns - lead.time_ns
        return last.publish_ns - lead.publish_ns
