"""The publishers' side of a link: what one other host is told, and is sent."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.channel import matches
from sensorloop.errors import Error, UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.link_pb2 import RelayRequest, RelayResponse
from sensorloop_bus import wishes
from sensorloop_bus.hosts.export import Export
from sensorloop_bus.hosts.packing import Cargo, Change, next_response
from sensorloop_bus.local import DRAIN_SECONDS
from sensorloop_bus.parcel import Parcel
from sensorloop_bus.peer import failure
from sensorloop_bus.stream import Stream
from sensorloop_bus.wishes import Start
from sensorloop_runtime.dialing import SILENCE_SECONDS

if TYPE_CHECKING:
    from sensorloop_bus.hosts.neighbourhood import Neighbourhood

# Only publishers that come, leave their window here and go can get the queue this far.
MAX_ENDED_BYTES = 1 << 30


class Outlet:
    """To its exports it is their peer, which shares no memory."""

    holdings = None

    def __init__(self, hosts: "Neighbourhood", first: RelayRequest) -> None:
        self.host, self._hosts, self._shared = first.host, hosts, list(first.shared)
        self.subscribers: dict[int, Start] = {}
        self._offered: dict[int, Stream] = {}
        self._exports: dict[int, Export] = {}
        # By name: exports whose publisher has gone, and whose last samples are not due yet.
        self._ending: dict[str, Export] = {}
        self.holding: set[Export] = set()
        """The exports that have samples which are not due yet."""
        self._queue: deque[Change | Cargo] = deque()
        self._ended_bytes = self._turn = 0
        self._wake, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._waking = False
        self.cause: Error | None = None
        """Why it has ended."""
        self._heard_at = time.monotonic()
        self._watch()
        self._told = hosts.progress()
        self._catch_up(first)

    async def responses(self) -> AsyncIterator[bytes]:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._queue:
                # The last write may have ended in the middle of a turn.
                self._gather_due()
                data, size = await next_response(self._queue)
                self._ended_bytes = max(0, self._ended_bytes - size)
                yield data
            if self.cause:
                raise self.cause

    def handle(self, request: RelayRequest) -> None:
        if self.cause:
            return
        self._heard_at = time.monotonic()
        for state in request.states:
            if export := self._exports.get(state.stream):
                export.acknowledge(state)
        for number in sorted(request.added):
            self._add(number, request.added[number])
        for number in request.removed:
            self._remove(number)
        if not self._ending and self._told != (progress := self._hosts.progress()):
            self._told = progress
            self.tell(progress=progress)

    def opened(self, stream: Stream) -> None:
        if not self._is_shared(stream):
            return
        if before := self._ending.get(stream.channel.name):
            before.hurry()
        self._offer(stream)
        self._export(stream, self.subscribers)

    def closed(self, stream: Stream) -> None:
        if stream.number in self._offered:
            self._offer(stream)
        if (export := self._exports.get(stream.number)) and export.backlog:
            self._ended_bytes += export.backlog
        if export and not export.has_ended:
            self._ending[stream.channel.name] = export
        if self._ended_bytes > MAX_ENDED_BYTES and self._queue:
            self.disconnect(UnavailableError("the link cannot keep up"))
        elif not self._queue:
            self._ended_bytes = 0

    def withdrawn(self, stream: Stream) -> None:
        if self._offered.pop(stream.number, None):
            self._exports.pop(stream.number, None)
            self.tell(stream=stream.number, withdrawn=True)

    def tell(self, **change: Any) -> None:
        self._enqueue(Change(**change))

    def put(self, parcel: Parcel, start: Start) -> None:
        self._enqueue(Cargo(parcel, start.compress, start.latest, self._turn))

    def ended(self, export: Export, counter: int) -> None:
        export.has_ended = True
        if self._ending.get(export.stream.channel.name) is export:
            del self._ending[export.stream.channel.name]
        self.tell(stream=export.stream.number, end=counter)

    def disconnect(self, cause: Error) -> None:
        """Lets its publishers go at once, whatever becomes of the call."""
        if self.cause:
            return
        self.cause = cause
        self._watchdog.cancel()
        self._hosts.lose(self)
        for export in *self._exports.values(), *self._ending.values():
            export.close()
        for start in self.subscribers.values():
            self._hosts.encodings.release(start)
        self._queue.clear()
        self._wake.set()

    refuse = disconnect

    async def drain(self) -> None:
        """Gives the other host a moment to take what is queued for it."""
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._queue and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.disconnect(UnavailableError("the bus is stopping"))

    def send(self, response: Message, payloads: Payloads = NO_PAYLOADS) -> None:
        raise NotImplementedError("an export sends parcels")

    def listen(self, reading: bool) -> None:
        """Its requests are small, and always read."""

    def _catch_up(self, first: RelayRequest) -> None:
        """Tells of the publishers that came and went while there was no link, and of the rest."""
        present = [s for s in self._hosts.broker.streams() if not s.host and self._is_shared(s)]
        latched = {stream.number for stream in present if not stream.call}
        for stream in self._hosts.closed_since(first.resume):
            wanted = any(wishes.wants(start, stream, True) for start in first.added.values())
            if wanted and self._is_shared(stream) and stream.number not in latched:
                self.tell(stream=stream.number, offer=_offer(stream))
                self.tell(stream=stream.number, start=stream.counter)
                self.tell(stream=stream.number, end=stream.counter)
                self.tell(stream=stream.number, withdrawn=True)
        for stream in present:
            self._offer(stream)
        self.handle(first)
        self.tell(progress=self._told)

    def _add(self, number: int, asked: Start) -> None:
        start = self.subscribers[number] = Start.FromString(asked.SerializeToString())
        for stream in self._offered.values():
            self._export(stream, {number: start})
        self._hosts.encodings.acquire(start, partial(self._answer, number))

    def _answer(self, number: int, error: Error | None) -> None:
        answer = RelayResponse.Answer(subscriber=number, failure=failure(error) if error else None)
        self.tell(answer=answer)

    def _remove(self, number: int) -> None:
        if (start := self.subscribers.pop(number, None)) is not None:
            self._hosts.encodings.release(start)
        for export in [e for e in self._exports.values() if number in e.wanted_by]:
            del export.wanted_by[number]
            if export.wanted_by:
                export.adapt()
                continue
            export.hurry()
            export.close()
            del self._exports[export.stream.number]
            self.tell(stream=export.stream.number, stop=True)

    def _export(self, stream: Stream, subscribers: dict[int, Start]) -> None:
        if not (wanted_by := {n: s for n, s in subscribers.items() if self._wants(s, stream)}):
            return
        if known := self._exports.get(stream.number):
            known.wanted_by |= wanted_by
            known.adapt()
            return
        export = self._exports[stream.number] = Export(self, stream)
        export.wanted_by = wanted_by
        export.adapt()
        self._hosts.broker.attach(export, [stream])

    def _wants(self, start: Start, stream: Stream) -> bool:
        if not wishes.wants(start, stream, across=True):
            return False
        # The job encodes some sorts of pictures that cross as they are.
        source = self._hosts.broker.named(wishes.plain_name(stream.channel.name))
        return source is None or source is stream or wishes.encodes(start, source.channel)

    def _is_shared(self, stream: Stream) -> bool:
        name = wishes.plain_name(stream.channel.name)
        return matches(name, self._shared) and self._hosts.shares(name)

    def _offer(self, stream: Stream) -> None:
        self._offered[stream.number] = stream
        self.tell(stream=stream.number, offer=_offer(stream))

    def _enqueue(self, item: Change | Cargo) -> None:
        if self.cause:
            return
        # A response has its changes first, so an end among one turn's batches would part them.
        place = len(self._queue)
        while isinstance(item, Cargo) and place and _is_end(self._queue[place - 1]):
            place -= 1
        self._queue.insert(place, item)
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._end_turn)

    def _gather_due(self) -> None:
        """Each export has a timer of its own, and what is due at once has to travel together."""
        now_ns = time.monotonic_ns()
        self.holding = {export for export in self.holding if export.catch_up(now_ns)}

    def _end_turn(self) -> None:
        self._gather_due()
        self._waking = False
        self._turn += 1
        self._wake.set()

    def _watch(self) -> None:
        left = self._heard_at + SILENCE_SECONDS - time.monotonic()
        if left > 0:
            self._watchdog = self._loop.call_later(left + 0.01, self._watch)
        else:
            self.disconnect(UnavailableError(f"it has been silent for {SILENCE_SECONDS:g} s"))


def _is_end(item: Change | Cargo) -> bool:
    return isinstance(item, Change) and item.HasField("end")


def _offer(stream: Stream) -> RelayResponse.Offer:
    now_ns = time.monotonic_ns()
    opening = pb.PublishRequest.Open()
    opening.CopyFrom(stream.opening)
    opening.stream = stream.number
    opening.ClearField("replaces")
    closed_ago_ns = None if stream.call else now_ns - stream.closed_ns
    return RelayResponse.Offer(
        opening=opening, opened_ago_ns=now_ns - stream.opened_ns, closed_ago_ns=closed_ago_ns
    )
