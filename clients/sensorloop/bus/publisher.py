"""The publisher of one channel."""

import secrets
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from sensorloop.batch import Batch
from sensorloop.bus.wire import WINDOW_BYTES, Position
from sensorloop.channel import Channel
from sensorloop.sender import LARGE_BYTES, Sender, cost

if TYPE_CHECKING:
    from sensorloop.bus.outbox import Outbox


class Publisher(Sender):
    """Publishes one channel; `Connection.publisher` makes it.

    It keeps what it has sent until the bus acknowledges it, to send it again after a reconnect.
    """

    def __init__(
        self, channel: Channel, outbox: "Outbox", stream: int, live: bool, start: Position | None
    ) -> None:
        super().__init__(channel, outbox, WINDOW_BYTES)
        self._outbox = outbox
        self.stream = stream
        self.live = live
        self.epoch, self.counter = start or (secrets.randbits(64) | 1, 0)
        self.accepted = False
        self.blocked_by = ""
        self.progress_at = 0.0
        """When the bus last said something of this stream."""
        # Slots that were lent ahead, how many more were asked for, and how often they came late.
        self.slots: list[memoryview] = []
        self.asked = self.waits = 0
        self._unacknowledged: deque[tuple[int, Batch]] = deque()
        self._latched: tuple[int, Batch] | None = None

    def flush(self) -> None:
        """Returns when the bus has all that was sent."""
        self._outbox.flush(self)

    def close(self, unlatch: bool = False) -> None:
        """Flushes, waits for subscribers that are full and still at work, and gives the channel up.

        A latched sample stays on the bus unless `unlatch`.
        """
        self._outbox.close_publisher(self, unlatch)

    def skip(self, count: int) -> None:
        """Tells subscribers of `count` lost samples, where no later sample is there to do so."""
        self._outbox.skip(self, count)

    def allocate(self, size: int) -> memoryview:
        slot = self._outbox.borrow(self, size) if size >= LARGE_BYTES else None
        return super().allocate(size) if slot is None else slot[:size]

    def stage(self, data: memoryview) -> memoryview:
        slot = self._outbox.borrow(self, len(data)) if len(data) >= LARGE_BYTES else None
        if slot is None:
            return memoryview(bytes(data))
        # NumPy copies without the GIL, so cameras on other threads go on meanwhile.
        slot = slot[: len(data)]
        np.frombuffer(slot, np.uint8)[:] = np.frombuffer(data, np.uint8)
        return slot

    def wait_for_credit(self) -> None:
        self._outbox.wait_for_credit(self)

    def keep(self, group: list[tuple[Sender, Batch]]) -> tuple["Publisher", int, Batch]:
        """Takes its batch from the head of `group`, and counts it."""
        first, batch = self.counter, group[0][1]
        after = first + len(batch.rows)
        if self.channel.latched:
            self._latched = after - 1, Batch.concatenate([batch.take(slice(-1, None))])
        # No call comes between these, so an interrupt finds the batch in one place or the other.
        del group[0]
        self.counter = after
        self._unacknowledged.append((first, batch))
        return self, first, batch

    @property
    def settled(self) -> bool:
        """Whether all that was sent has found room."""
        return not self._unacknowledged

    def acknowledge(self, counter: int) -> None:
        """Forgets the batches that start below `counter`."""
        while self._unacknowledged and self._unacknowledged[0][0] < counter:
            _, batch = self._unacknowledged.popleft()
            if not self.error:
                self.credit += cost(batch)

    def drop_oldest(self) -> None:
        self.acknowledge(self._unacknowledged[0][0] + 1)

    def unacknowledged(self) -> Iterator[tuple[int, Batch]]:
        """What a new bus has to be sent, with counters."""
        if self._unacknowledged:
            yield from self._unacknowledged
        elif self._latched:
            yield self._latched
