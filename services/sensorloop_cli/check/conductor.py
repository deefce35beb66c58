"""Playing cues in lockstep, and noting when in the drive each answer came."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import numpy as np

from sensorloop.batch import DUE, PUBLISH, SIZE, Batch
from sensorloop.bus.connection import Connection
from sensorloop.bus.publisher import Publisher
from sensorloop.bus.wire import MAX_QUEUE_BYTES
from sensorloop.channel import Channel
from sensorloop.errors import Error, UnavailableError
from sensorloop_replay.cues import ELAPSED, Cues
from sensorloop_replay.selection import as_published

# What the bus is given at a time.
MOST_STEPS, MOST_BYTES = 1024, 8 << 20
LISTEN_SECONDS, LAST_WORDS_SECONDS = 0.02, 1.0

Listener = Callable[[Batch, bool], None]
"""Gets what the bus has delivered, and whether that is of the drive."""


class Conductor:
    """It listens to the whole bus without taking part, and so sees each step and then its outputs.

    What a listener gets has the time of its step as its time of publication. A participant's own
    speed therefore never shows: an answer is given in the instant of the sample that set it off.
    """

    def __init__(
        self,
        loop: Connection,
        names: Mapping[str, str],
        zero_ns: int,
        watch: Callable[[float], None],
    ) -> None:
        """`names` has the drive's channels as they are called on the bus, and `zero_ns` the host
        time for an elapsed time of 0. `watch` hears for how many seconds a step has been waiting.
        """
        self.listeners: list[Listener] = []
        self.elapsed_ns = self.steps = 0
        self._loop, self._names, self._zero_ns, self._watch = loop, names, zero_ns, watch
        self._publishers: dict[str, tuple[Channel, Publisher]] = {}
        self._coming: deque[int] = deque()
        self._last_ns = 0
        self._stepped_at = 0.0

    def begin(self, channels: Iterable[Channel]) -> None:
        for channel in channels:
            if self._name(channel) not in self._publishers:
                self._open(channel)
        self._loop.begin_lockstep()
        self._receiver = self._loop.batches("*", queue_bytes=MAX_QUEUE_BYTES)

    def outputs(self) -> list[Channel]:
        """The channels that others have opened, with samples or without."""
        return [c for c in self._receiver.channels() if c.name not in self._publishers]

    def play(self, cues: Cues) -> None:
        """Returns when the participants have finished with them."""
        while cues:
            head = cues[:MOST_STEPS]
            closed = head.on([not self._is_open(channel) for channel, _ in cues.sources])
            if closed[0]:
                self.catch_up()
                self._open(cues.sources[cues.owners.item(0)][0])
                continue
            count = np.append(closed | (head.rows[:, SIZE].cumsum() > MOST_BYTES), True).argmax()
            self._send(head[: max(count, 1)])
            cues = cues[max(count, 1) :]

    def catch_up(self) -> None:
        """Returns when the listeners have all that has been played, and all answers to it."""
        self._receiver.poll()
        self._stepped_at = time.monotonic()
        while self._receiver.polls:
            self._listen(LISTEN_SECONDS)
            self._watch(time.monotonic() - self._stepped_at)
        if self._coming or self._receiver.interrupted:
            raise UnavailableError("the bus has lost samples")

    def hear_out(self) -> None:
        """After a failure: gives the listeners what led up to it."""
        self._watch = self._give_up
        with suppress(Error):
            if self._last_ns:
                self.catch_up()

    def close(self) -> None:
        """Leaves without waiting for a participant that hangs."""
        with suppress(Error):
            self._loop.end_lockstep()

    @staticmethod
    def _give_up(waited: float) -> None:
        if waited > LAST_WORDS_SECONDS:
            raise UnavailableError("the bus does not answer")

    def _send(self, cues: Cues) -> None:
        rows = cues.rows
        self._coming += rows[:, ELAPSED].tolist()
        # The bus orders steps by these, so no two are equal.
        places = np.arange(len(rows))
        times = np.maximum(rows[:, ELAPSED] + self._zero_ns - places, self._last_ns + 1)
        rows[:, PUBLISH], rows[:, DUE] = np.maximum.accumulate(times) + places, 0
        self._last_ns = rows.item(-1, PUBLISH)
        self._loop.send_batches(
            (publisher, batch._replace(channel=publisher.channel))
            for batch in cues.batches()
            for _, publisher in [self._publishers[self._name(batch.channel)]]
        )
        self._stepped_at = time.monotonic()
        while not self._loop.settle(LISTEN_SECONDS):
            self._listen(0)
            self._watch(time.monotonic() - self._stepped_at)
        self._listen(0)

    def _listen(self, patience: float) -> None:
        until = time.monotonic() + LISTEN_SECONDS
        while (batches := self._receiver.receive(patience)) is not None:
            for batch in batches:
                if ours := batch.channel.name in self._publishers:
                    elapsed = [self._coming.popleft() for _ in batch.rows]
                    batch.rows[:, PUBLISH] = np.add(elapsed, self._zero_ns)
                    self.elapsed_ns, self._stepped_at = elapsed[-1], time.monotonic()
                    self.steps += len(elapsed)
                else:
                    batch.rows[:, PUBLISH] = self.elapsed_ns + self._zero_ns
                for listener in self.listeners:
                    listener(batch, ours)
            # An algorithm that answers itself without end must not keep the watch from its turn.
            if time.monotonic() > until and self._stepped_at < until - LISTEN_SECONDS:
                return
            patience = 0

    def _name(self, channel: Channel) -> str:
        return self._names.get(channel.name, channel.name)

    def _is_open(self, channel: Channel) -> bool:
        current, _ = self._publishers.get(self._name(channel), (None, None))
        return current is channel or current == channel

    def _open(self, channel: Channel) -> None:
        published = as_published(channel, self._names)
        _, old = self._publishers.get(published.name, (None, None))
        self._publishers[published.name] = channel, self._loop.publisher(published, replacing=old)
