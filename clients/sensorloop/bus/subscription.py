"""Subscriptions as users iterate over them: every sample, the latest ones, or joined ones."""

import bisect
import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from operator import attrgetter
from typing import Generic, Self, TypeVar

from sensorloop.batch import DUE, Batch, interleave
from sensorloop.bus.receiver import Receiver
from sensorloop.errors import UnavailableError, WaitError
from sensorloop.join import Joined, Joiner
from sensorloop.sample import Sample, Unpacker
from sensorloop.sender import cost

T = TypeVar("T")

# A socket wakes its reader to the millisecond and a sleep to about 0.1 ms, so the last stretch
# before a due time is slept and the very last is spun.
SLEEP_NS = 2_000_000
SPIN_NS = 150_000
# How much is read ahead to put samples that are already late into due order.
SORT_AHEAD_BYTES = 32 << 20
POLL_SECONDS = 1.0

_due = attrgetter("due_ns")


class Source(ABC, Generic[T]):
    """An iterator for one thread. It ends when it is closed, which any thread may do."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._ready: deque[T] = deque()

    @property
    def missed(self) -> Counter[str]:
        """How many samples are known to be lost, by channel."""
        return self.receiver.missed

    @property
    def ready(self) -> bool:
        """Whether the next item is there to be taken without any wait."""
        return bool(self._ready)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds for the next item, and leaves it there."""
        if not self._ready:
            self._fill(math.inf if timeout is None else time.monotonic() + timeout)
        return bool(self._ready)

    def receive(self, timeout: float | None = None) -> T:
        """The next item; `WaitError` if none comes within `timeout` seconds."""
        if self.wait(timeout) and (item := next(self, None)) is not None:
            return item
        if self.receiver.closed.is_set():
            raise UnavailableError("the subscription is closed")
        raise WaitError(f"no sample came within {timeout:g} s")

    def close(self) -> None:
        """Ends the subscription. Samples that were taken stay intact."""
        self.receiver.close()
        self._ready.clear()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._ready:
            self._fill(math.inf)
        elif time.monotonic() > self.receiver.report_at:
            self.receiver.report()
        try:
            return self._ready.popleft()
        except IndexError:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _fill(self, deadline: float) -> None:
        """Returns with something in `_ready`, at the deadline, or when closed."""

    def _receive(self, deadline: float) -> list[Batch] | None:
        return self.receiver.receive(None if deadline == math.inf else deadline - time.monotonic())


class Subscription(Source[Sample]):
    """The samples of the channels that match, each at its due time if it has one."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._unpacker = Unpacker()
        self._early: list[Sample] = []

    def close(self) -> None:
        super().close()
        self._early = []

    def _fill(self, deadline: float) -> None:
        while not self._ready and not self.receiver.closed.is_set():
            due_ns = self._early[0].due_ns if self._early else math.inf
            if due_ns - time.monotonic_ns() > SLEEP_NS:
                batches = self._receive(min(deadline, (due_ns - SLEEP_NS / 2 - 500_000) / 1e9))
                if batches:
                    self._accept(batches)
                elif batches is None and time.monotonic() >= deadline:
                    return
                continue
            self._read_ahead()
            if not self._ready and (early := self._early):
                until = min(early[0].due_ns, deadline * 1e9)
                if (left := until - time.monotonic_ns() - SPIN_NS) > 0:
                    time.sleep(left / 1e9)
                while time.monotonic_ns() < until:
                    pass
                self._release()
                if time.monotonic() >= deadline:
                    return

    def _read_ahead(self) -> None:
        size = 0
        while size < SORT_AHEAD_BYTES and (batches := self.receiver.receive(0)) is not None:
            size += sum(map(cost, batches))
            if batches:
                self._accept(batches)

    def _accept(self, batches: list[Batch]) -> None:
        samples = self._unpacker.merged(batches, interleave(batches) if len(batches) > 1 else None)
        # The bus keeps each channel's due times from falling, so a batch's last one tells.
        if not any(batch.rows.item(-1, DUE) for batch in batches):
            self._release()
            self._ready.extend(samples)
            return
        if not all(batch.rows.item(0, DUE) for batch in batches):
            self._release()
        self._early += samples
        self._early.sort(key=_due)

    def _release(self) -> None:
        if early := self._early:
            count = bisect.bisect_right(early, time.monotonic_ns(), key=_due)
            self._ready.extend(early[:count])
            del early[:count]


class LatestSubscription(Subscription):
    """Gives the newest sample that the bus has when it is asked for, channel after channel."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._newest: dict[str, Sample] = {}

    def close(self) -> None:
        super().close()
        self._newest = {}

    def _fill(self, deadline: float) -> None:
        receiver, newest = self.receiver, self._newest
        receiver.poll()
        answered_by = time.monotonic() + POLL_SECONDS
        while receiver.polls or not newest:
            limit = answered_by if newest else max(deadline, answered_by * bool(receiver.polls))
            if (batches := self._receive(limit)) is None:
                break
            for sample in self._unpacker.merged(batches, None):
                if replaced := newest.get(sample.channel):
                    sample = sample._replace(missed=sample.missed + replaced.missed + 1)
                    receiver.missed[sample.channel] += 1
                newest[sample.channel] = sample
        if newest and not receiver.closed.is_set():
            self._ready.append(newest.pop(next(iter(newest))))


class Join(Source[Joined]):
    """Each sample of a lead channel with its partners, which get `wait` seconds to arrive."""

    def __init__(self, samples: Subscription, joiner: Joiner, wait: float) -> None:
        super().__init__(samples.receiver)
        self._samples, self._joiner, self._wait = samples, joiner, wait
        self._expiries: deque[float] = deque()
        self._last_publish_ns = 0
        for channel in self.receiver.channels():
            joiner.check_clock(channel)

    def close(self) -> None:
        super().close()
        self._samples.close()

    def _fill(self, deadline: float) -> None:
        joiner, expiries = self._joiner, self._expiries
        while not joiner.settled():
            # A slow caller never finds the queue empty; the publishers' stamps end its waits.
            if expiries and self._last_publish_ns - joiner.leads[0].publish_ns > self._wait * 1e9:
                break
            limit = min(deadline, expiries[0] if expiries else math.inf)
            arrived = self._samples.wait(None if limit == math.inf else limit - time.monotonic())
            if arrived and (sample := next(self._samples, None)):
                joiner.add(sample)
                self._last_publish_ns = sample.publish_ns
                if len(joiner.leads) > len(expiries):
                    expiries.append(time.monotonic() + self._wait)
            elif self.receiver.closed.is_set() or limit == deadline:
                return
            else:
                break
        expiries.popleft()
        self._ready.append(joiner.pop())
