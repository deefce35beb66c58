"""Subscriptions as users iterate over them: every sample, or the latest ones."""

import bisect
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from operator import length_hint
from typing import Generic, Self, TypeVar

from sensorloop.batch import DUE, Batch, interleave
from sensorloop.bus.receiver import Receiver
from sensorloop.encodings import VIDEO
from sensorloop.errors import UnavailableError, WaitError
from sensorloop.sample import Sample, Unpacker
from sensorloop.sender import cost

T = TypeVar("T")

# A socket wakes its reader to the millisecond and a sleep to about 0.1 ms, so the last stretch
# before a due time is slept and the very last is spun.
SLEEP_NS = 2_000_000
SPIN_NS = 100_000
# Unpacking a response would make the next sample late. So it is done where that is this far off,
# unless there has been no such pause for long.
QUIET_NS, UNREAD_NS = 800_000, 10_000_000
# How much is read ahead to put samples that are already late into due order.
SORT_AHEAD_BYTES = 32 << 20
POLL_SECONDS, POLL_STEP_SECONDS = 1.0, 0.001
# In seconds; the operating system cannot time a longer wait.
FOREVER = 2e6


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
        """The channels that may have lost more, with a bus or with the link to another host."""
        return self.receiver.interrupted

    @property
    def hosts(self) -> dict[str, str]:
        """The host that each channel comes from; empty for this one."""
        return self.receiver.hosts

    @property
    def ready(self) -> bool:
        """Whether the next item is there, and due within a millisecond or two."""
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
        self.receiver.sign_off()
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
        # What has come early, in due order: the times, and for each the iterator that makes the
        # sample. Samples that waited as objects would set off the garbage collector's long pauses.
        self._dues: list[int] = []
        self._makers: list[Iterator[Sample]] = []
        self._floors: dict[str, int] = {}
        self._read_at_ns = 0
        # How much later the caller got the last sample than it would have from a perfect player.
        self._lag_ns = 0
        # A sample that was due between these is late by no fault of a caller that polls.
        self._subscribed_ns = self._asked_in_vain_ns = time.monotonic_ns()

    @property
    def ended(self) -> bool:
        """Whether there have been publishers, all have gone, and their samples have been taken."""
        closed = self.receiver.closed
        if self._has_run_dry() and not closed.is_set():
            # Another publisher may have come since, as when a second replay has been started.
            self.receiver.poll()
            deadline = time.monotonic() + POLL_SECONDS
            while self.receiver.polls and self._has_run_dry() and time.monotonic() < deadline:
                self.wait(POLL_STEP_SECONDS)
        return closed.is_set() or self._has_run_dry()

    def close(self) -> None:
        super().close()
        self._dues, self._makers = [], []

    def _has_run_dry(self) -> bool:
        receiver = self.receiver
        left = self._dues or self.ready or receiver.published()
        return bool(receiver.channels()) and not left

    def _fill(self, deadline: float) -> None:
        asked_ns = time.monotonic_ns()
        while not self.receiver.closed.is_set():
            now_ns = time.monotonic_ns()
            due_ns = self._dues[0] if self._dues else math.inf
            if due_ns - now_ns > QUIET_NS:
                batches = self._receive(min(deadline, (due_ns - SLEEP_NS) / 1e9))
                if batches is not None:
                    if self._accept(batches):
                        return
                    continue
                self._read_at_ns = time.monotonic_ns()
            elif now_ns - self._read_at_ns > UNREAD_NS and self._read_ahead():
                return
            if due_ns - SPIN_NS > deadline * 1e9 and time.monotonic() >= deadline:
                self._lag_ns, self._asked_in_vain_ns = 0, int(max(now_ns, deadline * 1e9))
                return
            if due_ns - time.monotonic_ns() <= SLEEP_NS and self._release(asked_ns, deadline):
                return

    def _accept(self, batches: list[Batch]) -> bool:
        """Makes them ready, and says so, unless they have to wait their turn."""
        if not batches:
            return False
        if _timed(batches) or (self._dues and not self.receiver.lockstep):
            self._hold(batches)
            return False
        self._ready.put(self._samples(batches), sum([len(batch.rows) for batch in batches]))
        return True

    def _read_ahead(self) -> bool:
        size = 0
        while size < SORT_AHEAD_BYTES and (batches := self.receiver.receive(0)) is not None:
            size += sum(map(cost, batches))
            if self._accept(batches):
                return True
        self._read_at_ns = time.monotonic_ns()
        return False

    def _release(self, asked_ns: int, deadline: float) -> bool:
        """Sleeps until just before the next due time, if the deadline allows it.

        It makes ready all that follows closely, beforehand: nothing but a spin is left to do.
        """
        dues, makers = self._dues, self._makers
        if not dues:
            return False
        due_ns = dues[0]
        if due_ns - SPIN_NS > max(deadline * 1e9, time.monotonic_ns()):
            time.sleep(max(0, deadline - time.monotonic()))
            return False
        count = bisect.bisect_right(dues, max(due_ns, time.monotonic_ns()) + QUIET_NS)
        self._ready.put(self._on_time(dues[:count], map(next, makers[:count]), asked_ns), count)
        del dues[:count], makers[:count]
        if (left := due_ns - time.monotonic_ns() - SPIN_NS) > 0:
            time.sleep(left / 1e9)
        return True

    def _on_time(
        self, dues: list[int], samples: Iterator[Sample], asked_ns: int
    ) -> Iterator[Sample]:
        """Gives each sample at its due time, and notes its lateness, less the caller's own work."""
        now, lateness = time.monotonic_ns, self.receiver.lateness
        overdue_ns = self._asked_in_vain_ns - max(dues[0], self._subscribed_ns)
        self._lag_ns = max(self._lag_ns, overdue_ns)
        for due_ns, sample in zip(dues, samples, strict=False):
            now_ns = now()
            wanted_ns, asked_ns = max(due_ns, (asked_ns or now_ns) - self._lag_ns), 0
            note = lateness[sample.channel].append if sample.due_ns else bool
            if due_ns - now_ns > SPIN_NS:
                time.sleep((due_ns - now_ns - SPIN_NS) / 1e9)
            while now_ns < due_ns:
                now_ns = now()
            self._lag_ns = now_ns - wanted_ns
            note(self._lag_ns)
            yield sample

    def _samples(self, batches: list[Batch]) -> Iterator[Sample]:
        mixed = any(batch.channel is not batches[0].channel for batch in batches)
        return self._unpacker.merged(batches, interleave(batches) if mixed else None)

    def _hold(self, batches: list[Batch]) -> None:
        """Sorts samples in by their due time. One without is due now, and overtakes none."""
        floors, dues, makers = self._floors, [], []
        if all(b.rows.item(0, DUE) > floors.get(b.channel.name, 0) for b in batches):
            for batch in batches:
                dues += batch.rows[:, DUE].tolist()
                maker = self._unpacker.samples(batch)
                if batch.channel.encoding in VIDEO:
                    # Now, or the packets that the other branch makes would overtake these.
                    maker = iter(list(maker))
                makers += [maker] * len(batch.rows)
                floors[batch.channel.name] = dues[-1]
        else:
            now_ns = time.monotonic_ns()
            for sample in self._samples(batches):
                floors[sample.channel] = max(sample.due_ns or now_ns, floors.get(sample.channel, 0))
                dues.append(floors[sample.channel])
                makers.append(iter([sample]))
        first = bisect.bisect_right(self._dues, min(dues))
        dues, makers = self._dues[first:] + dues, self._makers[first:] + makers
        order = sorted(range(len(dues)), key=dues.__getitem__)
        self._dues[first:] = map(dues.__getitem__, order)
        self._makers[first:] = map(makers.__getitem__, order)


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

    def _has_run_dry(self) -> bool:
        return not self._newest and super()._has_run_dry()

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
