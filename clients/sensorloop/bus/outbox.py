"""The one Publish call that all publishers of a connection share."""

import copy
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import cast

from sensorloop.batch import Batch
from sensorloop.bus import wire
from sensorloop.bus.endpoint import Endpoint, retry
from sensorloop.bus.link import TICK_SECONDS, Link
from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel
from sensorloop.errors import Error, InvalidError, UnavailableError, WaitError, error_for
from sensorloop.sender import LARGE_BYTES, Sender, Sink, cost
from sensorloop.v1.bus_pb2 import PublishRequest, PublishResponse
from sensorloop.v1.sample_pb2 import SampleBatch

# While the bus has this many requests to answer, samples gather for the next one. Once a request
# has shown that they come as a steady stream, they gather behind any.
REQUESTS_IN_FLIGHT = 4
STREAM_SAMPLES = 3
# A publisher keeps one more slot in hand for each time it had to wait, up to its window.
LEAST_SLOTS, MOST_SLOTS = 2, 16
SLOT_WAIT_SECONDS = 1.0
# After a restart of the bus, subscribers get this long to come back before publishers do.
RESUME_SECONDS = 0.5


class Outbox(Sink):
    """Sends from the caller's thread; a thread of its own reads answers and reconnects."""

    def __init__(self, endpoint: Endpoint, client: str, job: str, patience: float) -> None:
        super().__init__()
        self._endpoint, self._client, self._job, self._patience = endpoint, client, job, patience
        self._changed = threading.Condition(self.lock)
        self._closed = threading.Event()
        self._streams = itertools.count(1)
        self._publishers: dict[int, Publisher] = {}
        self._borrow: list[PublishRequest.Borrow] = []
        self._queued: list[tuple[Publisher, int, Batch]] = []
        self._sent = self._handled = 0
        self._in_flight = REQUESTS_IN_FLIGHT
        self._lockstep = False
        self._link: Link[PublishResponse] | None = endpoint.publish()
        threading.Thread(target=self._run, name="sensorloop-publish", daemon=True).start()

    def open(
        self, channel: Channel, live: bool, start: wire.Position | None, old: Publisher | None
    ) -> Publisher:
        with self.lock:
            replaced = self._retire(old) if old and old.stream in self._publishers else None
            publisher = Publisher(channel, self, next(self._streams), live, start)
            self._publishers[publisher.stream] = publisher
            self._send(PublishRequest(open=[self._opening(publisher, replaced)]))
            try:
                self._wait(publisher, lambda: publisher.accepted)
            except BaseException:
                self._drop(publisher, unlatch=False)
                raise
            return publisher

    def flush(self, publisher: Publisher) -> None:
        with self.lock:
            self._flush(publisher)

    def flush_all(self) -> None:
        """Returns when the bus has all that was sent, or has gone."""
        with self.lock:
            if self.waiting or self._queued:
                self.dispatch()
                self._send_queued()
            self._await_answers(None)

    def skip(self, publisher: Publisher, count: int) -> None:
        with self.lock:
            self._flush(publisher)
            publisher.counter += count
            batch = SampleBatch(stream=publisher.stream, counter=publisher.counter)
            self._send(PublishRequest(batches=[batch]))

    def begin_lockstep(self) -> None:
        with self.lock:
            if not self._link:
                raise UnavailableError(self._endpoint.unavailable)
            self._lockstep = True
            self._send(PublishRequest(lockstep=True))
            self._await_answers(self._patience)

    def end_lockstep(self) -> None:
        with self.lock:
            self._lockstep = False
            self._send(PublishRequest(lockstep=False))
            self._await_answers(self._patience)

    def settle(self, timeout: float) -> bool:
        """Whether all that was sent is acknowledged within `timeout` seconds."""
        with self.lock:
            publishers = self._publishers.values()
            settled = self._changed.wait_for(
                lambda: all(p.settled or p.error for p in publishers), timeout
            )
            if error := next((p.error for p in publishers if p.error), None):
                raise copy.copy(error)
            return settled

    def close_publisher(self, publisher: Publisher, unlatch: bool) -> None:
        with self.lock:
            if publisher.stream not in self._publishers:
                return
            try:
                self._drain(publisher)
            finally:
                self._drop(publisher, unlatch)
            # So that whoever hears of this close can take the channel at once.
            self._await_answers(self._patience)

    def close(self) -> None:
        """Closes every publisher, and raises if one of them could not deliver what it was given."""
        failure: Error | None = None
        try:
            for publisher in list(self._publishers.values()):
                try:
                    publisher.close()
                except Error as error:
                    failure = failure or error
                    if isinstance(error, UnavailableError):
                        self._patience = 0
        finally:
            with self.lock:
                self._closed.set()
                if self._link:
                    self._link.close()
        if failure:
            raise failure

    def borrow(self, publisher: Publisher, size: int) -> memoryview | None:
        """A slot of at least `size` bytes, or None when the payload has to go inline."""
        with self.lock:
            if publisher.credit <= 0:
                self.wait_for_credit(publisher)
            for last_try in False, True:
                if not self._link or not self._link.lease:
                    break
                publisher.slots = [slot for slot in publisher.slots if len(slot) >= size]
                if not publisher.slots and not last_try:
                    publisher.waits += bool(publisher.asked)
                    self._ask(publisher, size, 1)
                    self._send(PublishRequest())
                    self._changed.wait_for(lambda: not publisher.asked, SLOT_WAIT_SECONDS)
                elif publisher.slots:
                    slot = publisher.slots.pop()
                    more = min(publisher.waits, wire.WINDOW_BYTES // size, MOST_SLOTS - LEAST_SLOTS)
                    ahead = LEAST_SLOTS + more
                    self._ask(publisher, size, ahead - len(publisher.slots) - publisher.asked)
                    return slot
            return None

    def wait_for_credit(self, publisher: Publisher) -> None:
        self.dispatch()
        if publisher.settled and not publisher.error:
            publisher.credit = wire.WINDOW_BYTES
        self._wait(publisher, lambda: publisher.credit > 0 or (publisher.live and not self._link))
        while publisher.credit <= 0:
            publisher.drop_oldest()

    def dispatch(self, batches: Sequence[tuple[Sender, Batch]] = ()) -> None:
        try:
            super().dispatch(batches)
        except BaseException:
            # Ctrl-C, somewhere between keeping a batch and sending it. A new call sends it again.
            if self._link:
                self._link.close()
            raise

    def emit(self, group: list[tuple[Sender, Batch]]) -> None:
        while group:
            if (publisher := cast(Publisher, group[0][0])).error:
                del group[0]
                continue
            kept = publisher.keep(group)
            if self._link:
                self._queued.append(kept)
        if self.eager:
            self._send_queued()

    def _send_queued(self) -> None:
        queued, self._queued = self._queued, []
        steady = sum([len(batch.rows) for _, _, batch in queued]) >= STREAM_SAMPLES
        self._in_flight = 1 if steady else REQUESTS_IN_FLIGHT
        self._transmit(queued)

    def _transmit(self, batches: Sequence[tuple[Publisher, int, Batch]]) -> None:
        if not self._link:
            return
        lease = self._link.lease
        for run in wire.in_messages(batches, lambda item: cost(item[2])):
            request, payloads = PublishRequest(), {}
            for index, (publisher, counter, batch) in enumerate(run):
                message = request.batches.add(stream=publisher.stream, counter=counter)
                wire.fill(message, batch)
                if slot := lease and lease.identify(batch.data):
                    message.slot.id, message.slot.size = slot, len(batch.data)
                elif len(batch.data) >= LARGE_BYTES:
                    payloads[index] = batch.data
                else:
                    message.payload = _as_bytes(batch.data)
            self._send(request, payloads)

    def _send(self, request: PublishRequest, payloads: Payloads = NO_PAYLOADS) -> None:
        if not self._link:
            return
        if self._borrow:
            request.borrow.extend(self._borrow)
            self._borrow.clear()
        self._sent += 1
        self.eager = self._sent - self._handled < self._in_flight
        self._link.send(request, payloads)

    def _ask(self, publisher: Publisher, size: int, count: int) -> None:
        """Asks for slots with the next request; a little larger where payloads vary in size."""
        if not publisher.channel.sample_bytes:
            step = 1 << size.bit_length() - 3
            size += -size % step
        for _ in range(count):
            self._borrow.append(PublishRequest.Borrow(stream=publisher.stream, size=size))
            publisher.asked += 1

    def _opening(self, publisher: Publisher, replaces: int | None = None) -> PublishRequest.Open:
        counter, _ = next(publisher.unacknowledged(), (publisher.counter, None))
        return PublishRequest.Open(
            stream=publisher.stream,
            channel=publisher.channel.to_proto(),
            epoch=publisher.epoch,
            counter=counter,
            live=publisher.live,
            client=self._client,
            job=self._job,
            replaces=replaces,
        )

    def _flush(self, publisher: Publisher) -> None:
        self.dispatch()
        self._send_queued()
        link, sent = self._link, self._sent

        def arrived() -> bool:
            nonlocal link, sent
            if self._link is not link:
                link, sent = self._link, self._sent
            return link is not None and self._handled >= sent

        self._wait(publisher, arrived)

    def _await_answers(self, timeout: float | None) -> None:
        link, sent = self._link, self._sent
        if link and self._handled < sent:
            self._changed.wait_for(lambda: self._link is not link or self._handled >= sent, timeout)

    def _await_room(self, publisher: Publisher) -> None:
        """Or a series of short-lived publishers would get round back-pressure.

        The bus has the samples in any case, so a subscriber that has stalled is no error here.
        """
        while not publisher.settled and not publisher.error:
            if (left := publisher.progress_at + self._patience - time.monotonic()) <= 0:
                return
            self._changed.wait(left)

    def _drain(self, publisher: Publisher) -> None:
        if publisher.error or self.waiting or publisher.credit < wire.WINDOW_BYTES:
            self._flush(publisher)
            self._await_room(publisher)

    def _retire(self, publisher: Publisher) -> int:
        """Gives its stream, which the bus closes when it opens the next."""
        if not publisher.error:
            self._drain(publisher)
        self._forget(publisher)
        return publisher.stream

    def _forget(self, publisher: Publisher) -> None:
        self._publishers.pop(publisher.stream, None)
        publisher.fail(InvalidError(f"{publisher.channel.name}: the publisher is closed"))
        publisher.slots = []
        publisher.acknowledge(publisher.counter)
        self._changed.notify_all()

    def _drop(self, publisher: Publisher, unlatch: bool) -> None:
        self._forget(publisher)
        close = PublishRequest.Close(stream=publisher.stream, unlatch=unlatch)
        self._send(PublishRequest(close=[close]))

    def _wait(self, publisher: Publisher, done: Callable[[], bool]) -> None:
        """Waits until `done`, for as long as there is progress. Called with the lock held."""
        started = time.monotonic()
        while not publisher.error:
            if done():
                return
            deadline = max(started, publisher.progress_at) + self._patience
            if (left := deadline - time.monotonic()) > 0:
                self._changed.wait(left)
            elif self._link and publisher.blocked_by and self._handled == self._sent:
                raise WaitError(
                    f"{publisher.channel.name}: the subscriber {publisher.blocked_by} is full, "
                    f"and has made no progress for {self._patience:g} s"
                )
            else:
                raise UnavailableError(f"{publisher.channel.name}: {self._endpoint.unavailable}")
        raise copy.copy(publisher.error)

    def _run(self) -> None:
        while link := self._link:
            with suppress(UnavailableError):
                self._listen(link)
            link.close()
            with self.lock:
                self._link, self.eager = None, False
                self._borrow.clear()
                self._queued.clear()
                for publisher in self._publishers.values():
                    publisher.slots, publisher.asked = [], 0
                    if self._lockstep:
                        publisher.fail(Error("the bus has gone, and the lockstep with it"))
                self._changed.notify_all()
            # Dropping the old link lets its shared memory go.
            del link
            self._reconnect()

    def _listen(self, link: Link[PublishResponse]) -> None:
        while True:
            if response := link.receive(TICK_SECONDS):
                with self.lock:
                    self._handle(link, response)
            elif link.lease:
                link.lease.flush()

    def _handle(self, link: Link[PublishResponse], response: PublishResponse) -> None:
        self._handled = response.handled
        for loan in response.loans:
            slot = link.lease.view(loan.slot) if link.lease and loan.HasField("slot") else None
            if publisher := self._publishers.get(loan.stream):
                publisher.asked -= 1
                if slot is not None:
                    publisher.slots.append(slot)
        for state in response.states:
            if not (publisher := self._publishers.get(state.stream)):
                continue
            if state.HasField("failure"):
                publisher.fail(error_for(state.failure.code, state.failure.message))
            publisher.accepted = True
            publisher.blocked_by = state.blocked_by
            publisher.progress_at = time.monotonic()
            publisher.acknowledge(state.acknowledged)
        self.eager = self._sent - self._handled < self._in_flight
        if self.eager and (self.waiting or self._queued):
            self.dispatch()
        self._changed.notify_all()

    def _reconnect(self) -> None:
        link = retry(self._endpoint.publish, self._closed)
        self._closed.wait(RESUME_SECONDS)
        with self.lock:
            if link and self._closed.is_set():
                link.close()
            elif link:
                self._link, self._sent, self._handled = link, 0, 0
                self._resume(p for p in self._publishers.values() if not p.error)
                self._changed.notify_all()

    def _resume(self, publishers: Iterable[Publisher]) -> None:
        kept: list[tuple[Publisher, int, Batch]] = []
        self._send(PublishRequest())
        for publisher in publishers:
            self._send(PublishRequest(open=[self._opening(publisher)]))
            kept += [(publisher, *item) for item in publisher.unacknowledged()]
        self._transmit(kept)


def _as_bytes(data: memoryview) -> bytes:
    whole = data.obj
    return whole if isinstance(whole, bytes) and len(whole) == len(data) else bytes(data)
