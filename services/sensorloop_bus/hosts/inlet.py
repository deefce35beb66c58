"""The subscribers' side of a link: one other host's streams, published here."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.errors import Error, error_for
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.link_pb2 import RelayRequest, RelayResponse
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus.publish_call import PublishCall
from sensorloop_bus.stream import Stream
from sensorloop_bus.wishes import Absence, Start

if TYPE_CHECKING:
    from sensorloop_bus.hosts.neighbour import Neighbour

log = logging.getLogger(__name__)

# The other host hears how far its streams have room after this long, or after this much.
TICK_SECONDS, REPORT_BYTES = 0.25, 4 << 20


class Offer(NamedTuple):
    """A publisher over there. The times are on this host's monotonic clock."""

    opening: pb.PublishRequest.Open
    opened_ns: int
    closed_ns: float

    @property
    def is_live(self) -> bool:
        return self.closed_ns == math.inf


class Inlet(PublishCall):
    """It is its own peer: its answers go into the next request. It lasts as long as one call."""

    holdings = None

    def __init__(self, neighbour: "Neighbour", first: RelayRequest) -> None:
        super().__init__(neighbour.hosts.broker, self, neighbour.bus.host)
        self._neighbour, self._request = neighbour, first
        self.offers: dict[int, Offer] = {}
        self.live: dict[str, Offer] = {}
        """By name, those whose publisher is there."""
        self.unanswered = set(first.added)
        self.caught_up = False
        self._latched: dict[int, Stream] = {}
        self._states: dict[int, pb.PublishResponse.State] = {}
        self._unreported_bytes = 0
        self._wake = asyncio.Event()
        self._closed = False

    async def requests(self) -> AsyncIterator[bytes]:
        while not self._closed:
            request, self._request = self._request, RelayRequest()
            request.states.extend(self._states.values())
            self._states, self._unreported_bytes = {}, 0
            self._wake.clear()
            yield request.SerializeToString()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._wake.wait()

    def add(self, number: int, start: Start) -> None:
        self._request.added[number].CopyFrom(start)
        self.unanswered.add(number)
        self._wake.set()

    def remove(self, number: int) -> None:
        self._request.removed.append(number)
        self._wake.set()

    def take(self, response: RelayResponse, payloads: Payloads) -> None:
        for change in response.changes:
            self._apply(change)
        self._deliver(response.batches, payloads)
        if response.urgent or self._unreported_bytes >= REPORT_BYTES:
            self._wake.set()

    def cut(self) -> None:
        """Ends its streams, and leaves with the neighbour how far each has come."""
        self._closed, now_ns = True, time.monotonic_ns()
        for stream in *self._streams.values(), *self._latched.values():
            stream.cut = bool(stream.call)
            self._neighbour.seen[stream.channel.name, stream.opening.epoch] = stream.counter, now_ns
        for number in [*self._streams, *self._latched]:
            self._stop(number)

    def update(self, stream: Stream) -> None:
        super().update(stream)
        self._wake.set()

    def send(self, response: Any, payloads: Payloads = NO_PAYLOADS) -> None:
        self._states.update((state.stream, state) for state in response.states)

    def listen(self, reading: bool) -> None:
        """The other host keeps to its windows."""

    def refuse(self, cause: Error) -> None:
        raise cause

    disconnect = refuse

    def _deliver(self, batches: Any, payloads: Payloads = NO_PAYLOADS) -> None:
        moved: dict[int, Stream] = {}
        refused: dict[int, Error] = {}
        self._unreported_bytes += self._forward(batches, payloads, moved, refused)
        for cause in refused.values():
            raise cause
        self._states.update((number, self._settled(stream)) for number, stream in moved.items())

    def _apply(self, change: RelayResponse.Change) -> None:
        number = change.stream
        match change.WhichOneof("news"):
            case "offer":
                self._note(number, change.offer)
            case "start":
                self._start(number, change.start)
            case "end":
                self._end(number, change.end)
            case "stop":
                self._stop(number)
            case "withdrawn":
                self.offers.pop(number, None)
                if number not in self._streams:
                    self._stop(number)
            case "answer":
                self.unanswered.discard(change.answer.subscriber)
                cause = change.answer.failure
                error = error_for(cause.code, f"the host {self.host}: {cause.message}")
                self._neighbour.hosts.answered(
                    change.answer.subscriber, error if cause.code else None
                )
            case "progress":
                self._neighbour.progress.CopyFrom(change.progress)
                if not self.caught_up:
                    self.caught_up = True
                    self._neighbour.linked()

    def _note(self, number: int, told: RelayResponse.Offer) -> None:
        now_ns, gone = time.monotonic_ns(), told.HasField("closed_ago_ns")
        # A copy, which does not keep the samples of the same response in memory.
        opening = pb.PublishRequest.Open.FromString(told.opening.SerializeToString())
        closed_ns = now_ns - told.closed_ago_ns if gone else math.inf
        offer = self.offers[number] = Offer(opening, now_ns - told.opened_ago_ns, closed_ns)
        own = self._broker.named(opening.channel.name)
        if own and not (own.host or own.call) and own.closed_ns < closed_ns:
            # A latched sample lasts until another takes the channel, on whichever host.
            self._broker.drop(own)
        if gone:
            self.live.pop(opening.channel.name, None)
            return
        if first := self._neighbour.hosts.publisher_of(name := opening.channel.name):
            log.warning("%s is published by %s, and by %s too", name, first, opening.client)
        self.live[name] = offer

    def _start(self, number: int, counter: int) -> None:
        told, opened_ns, closed_ns = self.offers[number]
        seen = self._neighbour.seen.pop((told.channel.name, told.epoch), None)
        opening = pb.PublishRequest.Open()
        opening.CopyFrom(told)
        opening.counter = counter
        absence = Absence(told.counter, opened_ns, closed_ns, seen)
        stream = self._streams[number] = self._broker.open(opening, self, absence)
        self._states[number] = stream.state()
        self._wake.set()

    def _end(self, number: int, counter: int) -> None:
        self._deliver([SampleBatch(stream=number, counter=counter)])
        if number in self.offers:
            self._latched[number] = self._streams[number]
        self._close(number, unlatch=number not in self.offers)

    def _stop(self, number: int) -> None:
        self._close(number, unlatch=True)
        if stream := self._latched.pop(number, None):
            self._broker.drop(stream)
