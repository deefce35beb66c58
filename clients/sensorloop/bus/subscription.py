"""Subscriptions as users iterate over them: every sample, the latest ones, or joined ones."""

import bisect
import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from operator import itemgetter, length_hint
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
# In seconds; the operating system cannot time a longer wait.
FOREVER = 2e6

_due = itemgetter(0)


class _Ready(Generic[T]):
    """The items that can be taken now. Iterating over `items` runs no Python for each."""

    def __init__(self) -> None:
        self.items: Iterator[T] = iter(())
        self._ticks: list[bool] = []
        self._left = iter(self._ticks)
        self._fills = 0

    def __len__(self) -> int:
        return length_hint(self._left)

    def put(self, items: Iterable[T], count: int) -> None:
        """Takes the place of items that are all used up."""
        self._ticks = [True] * count
        self._left = iter(self._ticks)
        self.items = compress(items, self._left)
        self._fills += 1

    def clear(self) -> None:
        self._ticks.clear()
        self.items = iter(())

    def progress(self) -> tuple[int, int]:
        return self._fills, len(self)


class Source(ABC, Generic[T]):
    """Gives items to one thread. Iteration ends when it is closed, which any thread may do."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._ready: _Ready[T] = _Ready()
        receiver.progress = self._ready.progress

    @property
    def missed(self) -> Counter[str]:
        """How many samples are known to be lost, by channel."""
        return self.receiver.missed

    @property
    def interrupted(self) -> set[str]:
        """The channels that may have lost more: their publisher did not outlast the last bus."""
        return self.receiver.interrupted

    @property
    def ready(self) -> bool:
        """Whether the next item is there to be taken without any wait."""
        return bool(self._ready)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds for the next item, and leaves it there."""
        ready = self._ready
        if not ready:
            ready.clear()
            self._fill(math.inf if timeout is None else time.monotonic() + timeout)
        return bool(ready) and not self.receiver.closed.is_set()

    def receive(self, timeout: float | None = None) -> T:
        """The next item; `WaitError` if none comes within `timeout` seconds."""
        if self.wait(timeout) and (item := next(self._ready.items, None)) is not None:
            if not self._ready:
                # What made the items still refers to their shared memory.
                self._ready.clear()
            return item
        if self.receiver.closed.is_set():
            raise UnavailableError("the subscription is closed")
        raise WaitError(f"no sample came within {timeout:g} s")

    def close(self) -> None:
        """Ends the subscription. Samples that were taken stay intact."""
        self.receiver.close()
        self._ready.clear()

    def __iter__(self) -> Iterator[T]:
        def runs() -> Iterator[Iterator[T]]:
            while self.wait():
                yield self._ready.items

        return chain.from_iterable(runs())

    def __next__(self) -> T:
        try:
            return self.receive()
        except UnavailableError:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _fill(self, deadline: float) -> None:
        """Returns with something in `_ready`, at the deadline, or when closed."""

    def _receive(self, deadline: float) -> list[Batch] | None:
        return self.receiver.receive(
            None if (left := deadline - time.monotonic()) > FOREVER else left
        )


class Subscription(Source[Sample]):
    """The samples of the channels that match, each at its due time if it has one."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._unpacker = Unpacker()
        self._early: list[tuple[int, Sample]] = []
        self._floors: dict[str, int] = {}

    def close(self) -> None:
        super().close()
        self._early = []

    def _fill(self, deadline: float) -> None:
        while not self.receiver.closed.is_set():
            due_ns = self._early[0][0] if self._early else math.inf
            if due_ns - time.monotonic_ns() > SLEEP_NS:
                batches = self._receive(min(deadline, (due_ns - SLEEP_NS * 0.75) / 1e9))
                if batches and not self._early and not _timed(batches):
                    count = sum([len(batch.rows) for batch in batches])
                    self._ready.put(self._samples(batches), count)
                    return
                if batches:
                    self._hold(batches)
                elif batches is None and time.monotonic() >= deadline:
                    return
                continue
            self._read_ahead()
            early = self._early
            until = min(early[0][0] if early else 0, deadline * 1e9)
            if (left := until - time.monotonic_ns() - SPIN_NS) > 0:
                time.sleep(left / 1e9)
            while time.monotonic_ns() < until:
                pass
            count = bisect.bisect_right(early, time.monotonic_ns(), key=_due)
            self._ready.put([sample for _, sample in early[:count]], count)
            del early[:count]
            return

    def _samples(self, batches: list[Batch]) -> Iterator[Sample]:
        mixed = any(batch.channel is not batches[0].channel for batch in batches)
        return self._unpacker.merged(batches, interleave(batches) if mixed else None)

    def _read_ahead(self) -> None:
        size = 0
        while size < SORT_AHEAD_BYTES and (batches := self.receiver.receive(0)) is not None:
            size += sum(map(cost, batches))
            if batches:
                self._hold(batches)

    def _hold(self, batches: list[Batch]) -> None:
        """Sorts samples in by their due time. One without is due now, and overtakes none."""
        now_ns, floors = time.monotonic_ns(), self._floors
        for sample in self._samples(batches):
            due_ns = max(sample.due_ns or now_ns, floors.get(sample.channel, 0))
            floors[sample.channel] = due_ns
            self._early.append((due_ns, sample))
        self._early.sort(key=_due)


def _timed(batches: list[Batch]) -> bool:
    # The bus keeps a channel's due times from falling, so a batch's last one tells.
    return any(batch.rows.item(-1, DUE) for batch in batches)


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
            self._ready.put([newest.pop(next(iter(newest)))], 1)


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
                if joiner.waiting > len(expiries):
                    expiries.append(time.monotonic() + self._wait)
            elif self.receiver.closed.is_set() or limit == deadline:
                return
            else:
                break
        expiries.popleft()
        self._ready.put([joiner.pop()], 1)
