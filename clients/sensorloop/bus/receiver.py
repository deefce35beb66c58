"""One subscription as batches: in order, without repeats, with every loss counted."""

import math
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sensorloop.batch import MISSED, Batch
from sensorloop.bus import wire
from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint, retry
from sensorloop.bus.lateness import Lateness
from sensorloop.bus.link import TICK_SECONDS, Link
from sensorloop.bus.wire import Position
from sensorloop.channel import Channel
from sensorloop.errors import UnavailableError, error_for
from sensorloop.sender import cost
from sensorloop.v1.bus_pb2 import SubscribeRequest, SubscribeResponse

# The bus hears of finished responses when they add up to this share of the queue, or at a tick.
REPORT_SHARE = 1 / 8
SIGN_OFF_SECONDS = 0.5


@dataclass
class _Progress:
    """How far one publisher's samples have come."""

    channel: Channel
    epoch: int
    counter: int
    # Lost, and not yet reported with a later sample.
    missed: int = 0


class Receiver:
    """One thread calls `receive`, any `close`. A thread of its own reports and reconnects."""

    _received: int
    _finished: int
    _reported: int
    _unreported_bytes: int

    def __init__(
        self,
        endpoint: Endpoint,
        start: SubscribeRequest.Start,
        flush: Callable[[], None],
        resume: Mapping[str, Position] | None,
    ) -> None:
        """`flush` returns when the bus has what the caller's connection has published.

        `resume` is how far an earlier subscription had come, by channel. What lies between counts
        as lost, and what the bus has kept from before comes again.
        """
        self.origins: list[Position] = []
        """Of the first sample of each batch that was received last."""
        self._resume = dict(resume or {})
        self.missed: Counter[str] = Counter()
        """How many samples have been lost, by channel."""
        self._doubted: set[tuple[str, int]] = set()
        self._passed_by: set[str] = set()
        self.hosts: dict[str, str] = {}
        """Where each channel's latest publisher is; empty for this host."""
        self.live: dict[str, bool] = {}
        """Whether each channel's latest publisher is one that cannot wait."""
        self.polls = 0
        """How many calls of `poll` still wait for their answer."""
        self.closed = threading.Event()
        self.progress: Callable[[], object] = bool
        """Changes for as long as the caller is at work on what it has received."""
        self.lockstep = False
        """Whether a run in lockstep waits for the caller to finish with what it receives."""
        self.lateness: defaultdict[str, list[int]] = defaultdict(list)
        """By channel. The caller appends how late it hands samples over, in ns."""
        self._endpoint, self._start, self._flush = endpoint, start, flush
        # A signal handler can close a subscription whose thread holds them.
        self._sending, self._summing = threading.RLock(), threading.RLock()
        self._positions: dict[str, _Progress] = {}
        self._next_links: queue.SimpleQueue[Link[SubscribeResponse] | None] = queue.SimpleQueue()
        self._link: Link[SubscribeResponse] | None = None
        self._reconnected = resume is not None
        self._signing_off: threading.Thread | None = None
        link = self._subscribe()
        room = min(start.queue_bytes, link.lease.pool_bytes / 4 if link.lease else math.inf)
        self._report_bytes = 0 if start.latest else room * REPORT_SHARE
        self._adopt(link)
        try:
            if not (response := link.receive(CALL_SECONDS)):
                raise UnavailableError(endpoint.unavailable)
            self._first = self._unpack(link, response)
        except BaseException:
            link.close()
            raise
        self._newest_link: Link[SubscribeResponse] | None = link
        threading.Thread(target=self._keep, name="sensorloop-subscribe", daemon=True).start()

    @property
    def interrupted(self) -> set[str]:
        """The channels that may have lost more in a break than `missed` says."""
        return {name for name, _ in self._doubted} | self._passed_by

    def published(self) -> set[str]:
        """The channels that have a publisher, by what has been received, or had one at a break."""
        return {p.channel.name for p in self._streams.values()} | {n for n, _ in self._doubted}

    def channels(self) -> list[Channel]:
        """The channels that have been announced."""
        return [position.channel for position in list(self._positions.values())]

    def positions(self, with_gaps: bool = False) -> dict[str, Position]:
        """How far each channel has been given out, and `with_gaps` the losses after that."""
        return self._resume | {
            name: Position(p.epoch, p.counter - (0 if with_gaps else p.missed))
            for name, p in self._positions.items()
        }

    def trailing_gaps(self) -> list[tuple[Channel, int]]:
        """The losses that no sample has followed yet."""
        return [(p.channel, p.missed) for p in self._positions.values() if p.missed]

    def receive(self, timeout: float | None) -> list[Batch] | None:
        """Batches that travelled together, perhaps none; None when nothing came in time.

        The call says that the caller has finished with all earlier batches.
        """
        if first := self._first:
            self._first = []
            return first
        self.origins = []
        if self.closed.is_set():
            return None
        if not (link := self._link):
            try:
                self._adopt(self._next_links.get(timeout=timeout and max(timeout, 0)))
            except queue.Empty:
                return None
            return []
        self._finish()
        urgent = self.lockstep or not self._reported or self._unreported_bytes >= self._report_bytes
        if urgent and self._finished > self._reported:
            self._unreported_bytes = 0
            self._report()
        try:
            response = link.receive(timeout)
            return None if response is None else self._unpack(link, response)
        except UnavailableError:
            link.close()
            if not self.closed.is_set():
                self._doubted |= {(p.channel.name, p.epoch) for p in self._streams.values()}
            self._link, self.polls, self._reconnected = None, 0, True
            self.lockstep = False
            return []

    def poll(self) -> None:
        """Once `polls` is 0 again, `receive` has given all that the bus had at this moment."""
        self._finish()
        self._report(poll=True)

    def sign_off(self) -> None:
        """Closes, once the bus has heard what a replay may be waiting to hear."""
        if (link := self._link) and (self.lockstep or self.lateness):
            self._finish()
            self.closed.set()
            self._report_lateness(last=True)
            link.wait_closed(SIGN_OFF_SECONDS)
        self.close()

    def abandon(self) -> None:
        """As `sign_off`, for a finaliser, which may run inside any lock and so must take none."""
        if not self.lockstep or self.closed.is_set():
            self.close()
            return
        thread = threading.Thread(target=self.sign_off, name="sensorloop-sign-off", daemon=True)
        thread.start()
        self._signing_off = thread

    def close(self) -> None:
        if (thread := self._signing_off) and thread is not threading.current_thread():
            thread.join(SIGN_OFF_SECONDS)
        self.closed.set()
        self._next_links.put(None)
        for link in self._link, self._newest_link:
            if link:
                link.close()
        self._link = self._newest_link = None
        self._first = []

    def _subscribe(self) -> Link[SubscribeResponse]:
        link = self._endpoint.subscribe()
        link.send(SubscribeRequest(start=self._start))
        return link

    def _adopt(self, link: Link[SubscribeResponse] | None) -> None:
        with self._sending:
            self._link = link
            self._streams: dict[int, _Progress] = {}
            self._received = self._finished = self._reported = self._unreported_bytes = 0

    def _finish(self) -> None:
        received = self._received
        # The first report says that the program is ready, with all that it has published so far.
        if (self.lockstep or not self._finished) and self._finished < received:
            self._flush()
        self._finished = received

    def _report(self, poll: bool = False, **fields: Any) -> None:
        with self._sending:
            if link := self._link:
                if poll:
                    self.polls += 1
                self._reported = self._finished
                link.send(SubscribeRequest(finished=self._reported, poll=poll, **fields))

    def _report_lateness(self, last: bool = False) -> None:
        with self._summing:
            histograms = {}
            for name, values in self.lateness.copy().items():
                if count := len(values):
                    histograms[name] = Lateness(values[:count]).to_proto()
                    del values[:count]
                    # Lets go of the GIL, or measuring would itself make samples late.
                    time.sleep(0)
            self._report(lateness=histograms, last=last)

    def _keep(self) -> None:
        """Subscribes again as soon as the bus is back, even while the caller is busy elsewhere."""
        progress = None
        while link := self._newest_link:
            while not link.wait_closed(TICK_SECONDS):
                before, progress = progress, self.progress()
                if progress != before or self._finished > self._reported:
                    self._report_lateness()
                if link.lease:
                    link.lease.flush()
            self._newest_link = link = None
            self._newest_link = link = retry(self._subscribe, self.closed)
            if link and self.closed.is_set():
                self.close()
            elif link:
                self._next_links.put(link)

    def _unpack(self, link: Link[SubscribeResponse], response: SubscribeResponse) -> list[Batch]:
        if response.HasField("failure"):
            self.closed.set()
            raise error_for(response.failure.code, response.failure.message)
        self._received += 1
        self.polls -= response.polled
        self.lockstep = response.lockstep
        for announcement in response.announcements:
            self._announce(announcement)
        self._reconnected = False
        batches = []
        for index, message in enumerate(response.batches):
            position = self._streams[message.stream]
            self._advance(position, message.counter)
            if message.end:
                del self._streams[message.stream]
                if message.cut:
                    self._doubted.add((position.channel.name, position.epoch))
            shared = link.lease and message.HasField("slot") and link.lease.view(message.slot)
            count = len(message.time_ns)
            if (repeats := position.counter - message.counter) >= count:
                continue
            data = shared or link.payloads.get(index) or memoryview(message.payload)
            batch = wire.to_batch(message, position.channel, data)
            self._unreported_bytes += cost(batch)
            if repeats:
                batch = batch.take(slice(repeats, None))
            if message.missed:
                self.missed[position.channel.name] += int(batch.rows[:, MISSED].sum())
            if position.missed:
                batch.rows[0, MISSED] += position.missed
            position.counter, position.missed = message.counter + count, 0
            batches.append(batch)
            self.origins.append(Position(position.epoch, message.counter + repeats))
        return batches

    def _announce(self, announcement: SubscribeResponse.Announcement) -> None:
        name = announcement.channel.name
        self._doubted.discard((name, announcement.epoch))
        self.live[name] = announcement.live
        known, self.hosts[name] = self._positions.get(name), announcement.host
        counted = self._reconnected or name in self._resume
        if announcement.interrupted and not (
            counted or (known and known.epoch == announcement.epoch)
        ):
            self._passed_by.add(name)
        if known is None or known.epoch != announcement.epoch:
            # A publisher that began while we were away began at 0.
            counter = 0 if self._reconnected else announcement.counter
            if before := self._resume.pop(name, None):
                same = before.epoch == announcement.epoch
                counter = min(before.counter, announcement.counter) if same else 0
            channel = Channel.from_proto(announcement.channel)
            known = _Progress(channel, announcement.epoch, counter, known.missed if known else 0)
        self._positions[name] = self._streams[announcement.stream] = known
        self._advance(known, announcement.counter)

    def _advance(self, position: _Progress, counter: int) -> None:
        if (lost := counter - position.counter) > 0:
            position.counter = counter
            position.missed += lost
            self.missed[position.channel.name] += lost
