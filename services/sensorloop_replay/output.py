"""A replay's publishers."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from sensorloop.batch import DUE, MISSED, PUBLISH, SIZE, Batch
from sensorloop.bus.lateness import Lateness
from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel
from sensorloop.errors import Error
from sensorloop_replay.bookmarks import Bookmarks
from sensorloop_replay.cues import Cues
from sensorloop_replay.triggers import Triggers
from sensorloop_runtime.job_context import STOP_CHECK_SECONDS, JobContext

# After so long, the status names whom a step waits for.
STEP_NOTE_SECONDS = 1.0


class Output:
    """For the player's thread, which alone writes its counts."""

    def __init__(
        self,
        context: JobContext,
        published: Callable[[Channel], Channel],
        triggers: Triggers,
        bookmarks: Bookmarks,
        checkpoint: Callable[[], None],
    ) -> None:
        """`published` gives the description on the bus for one in the score.

        `checkpoint` saves the `bookmarks`, which has to come before the samples that they count.
        """
        self._bookmarks, self._checkpoint = bookmarks, checkpoint
        self.awaited = ""
        """Whom a step in lockstep has been waiting for."""
        self.lateness: defaultdict[str, Lateness] = defaultdict(Lateness)
        """With which samples reached the bus, by published name."""
        self._context, self._published, self._triggers = context, published, triggers
        self._lockstep = context.job.replay.lockstep
        # By the name in the score, with the description there.
        self._publishers: dict[str, tuple[Channel, Publisher]] = {}
        self._last_publish_ns = 0

    @property
    def names(self) -> list[str]:
        return [publisher.channel.name for _, publisher in list(self._publishers.values())]

    def open(self, channels: Iterable[Channel]) -> None:
        for channel in channels:
            if channel.name not in self._publishers:
                self._open(channel)

    def send(self, cues: Cues) -> None:
        # Without due times these keep the order, whatever the host's clock does.
        times = cues.rows[:, PUBLISH]
        times += max(0, self._last_publish_ns + 1 - times.item(0))
        self._last_publish_ns = times.item(-1)
        while cues:
            odd = [not self._is_open(channel) for channel, _ in cues.sources]
            count = int(np.append(cues.on(odd), True).argmax()) if any(odd) else len(cues)
            if count:
                self._publish(cues[:count].batches())
            if cues := cues[count:]:
                if self._lockstep:
                    self.await_steps()
                (batch,) = cues[:1].batches()
                if self._triggers.takes(batch):
                    cues = cues[1:]
                else:
                    self._reopen(batch.channel)

    def await_steps(self) -> None:
        loop, started = self._context.loop, time.monotonic()
        while not loop.settle(STOP_CHECK_SECONDS) and not self._context.stopping.is_set():
            if time.monotonic() - started > STEP_NOTE_SECONDS:
                slow = [s for s in loop.channels().subscribers if loop.client in s.awaited_by]
                self.awaited = ", ".join(s.start.client or "a subscriber" for s in slow)
                started = time.monotonic()
        self.awaited = ""

    def skip(self, losses: Mapping[str, int]) -> None:
        """Passes on losses that no sample follows."""
        lost = [
            (p, count) for name, (_, p) in self._publishers.items() if (count := losses.get(name))
        ]
        for publisher, count in lost:
            self._bookmarks.skip(publisher.channel.name, count)
        self._checkpoint()
        for publisher, count in lost:
            publisher.skip(count)
            self._context.outputs[publisher.channel.name].missed += count
        if self._lockstep and any(losses.values()):
            self.await_steps()

    def close(self) -> None:
        for _, publisher in self._publishers.values():
            # One that has failed has said so, and the bus has closed it.
            if publisher.error:
                with suppress(Error):
                    publisher.close()
            else:
                # Or the next replay's subscribers would start with this one's latched samples.
                publisher.close(unlatch=True)

    def _is_open(self, channel: Channel) -> bool:
        current, _ = self._publishers.get(channel.name, (None, None))
        return current is channel or current == channel

    def _publish(self, batches: list[Batch]) -> None:
        # Repeats go by themselves, since counters may be skipped between them and the rest.
        repeats, window = [], []
        for batch in batches:
            publisher = self._publishers[batch.channel.name][1]
            new = Batch(publisher.channel, batch.rows, batch.data)
            if 0 < (count := self._bookmarks.repeats(new)) < len(new.rows):
                repeats.append((publisher, new.take(slice(count)).repacked()))
                new = new.take(slice(count, None)).repacked()
            window.append((publisher, new))
        skips = [(publisher, self._bookmarks.add(batch)) for publisher, batch in repeats + window]
        self._checkpoint()
        try:
            if repeats:
                self._context.insist(partial(self._context.loop.send_batches, repeats))
            for publisher, count in skips:
                if count:
                    self._context.insist(partial(publisher.skip, count))
            self._context.insist(partial(self._context.loop.send_batches, window))
        except Error:
            self._bookmarks.close(withdraw=True)
            raise
        now_ns = time.monotonic_ns()
        for _, (channel, rows, _) in repeats + window:
            output = self._context.outputs[channel.name]
            output.samples += len(rows)
            output.payload_bytes += sum(rows[:, SIZE].tolist())
            output.missed += sum(rows[:, MISSED].tolist())
            if rows.item(0, DUE) > now_ns:
                self.lateness[channel.name].add_punctual(len(rows))
            elif rows.item(0, DUE):
                self.lateness[channel.name].add(np.maximum(now_ns - rows[:, DUE], 0).tolist())

    def _reopen(self, channel: Channel) -> None:
        """The recorded channel had another publisher here, with another description."""
        self._context.insist(partial(self._open, channel, self._publishers[channel.name][1]))

    def _open(self, channel: Channel, old: Publisher | None = None) -> None:
        published = self._published(channel)
        start = self._bookmarks.start(published)
        publisher = self._context.loop.publisher(published, start=start, replacing=old)
        self._bookmarks.opened(publisher)
        self._publishers[channel.name] = channel, publisher
