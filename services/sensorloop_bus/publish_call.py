"""The bus's side of one Publish call."""

import time
from collections import defaultdict
from collections.abc import Iterable

from sensorloop.bus import wire
from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import Error, InvalidError
from sensorloop.sender import LARGE_BYTES
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus.broker import Broker
from sensorloop_bus.lockstep import Delivery, Lockstep
from sensorloop_bus.parcel import Parcel
from sensorloop_bus.peer import OVERRUN_BYTES, Peer, failure
from sensorloop_bus.stream import Gate, Stream
from sensorloop_bus.subscriber import Subscriber

MAX_COUNTER = 1 << 62


class PublishCall:
    Request = pb.PublishRequest

    def __init__(self, broker: Broker, peer: Peer, host: str = "") -> None:
        """With a `host`, it brings the streams of that other host."""
        self._broker, self._peer, self.host = broker, peer, host
        self._streams: dict[int, Stream] = {}
        self._overrunning: set[Stream] = set()
        self._lockstep: Lockstep | None = None
        self._handled = 0

    def handle(self, request: pb.PublishRequest, payloads: Payloads = NO_PAYLOADS) -> None:
        self._handled += 1
        response = pb.PublishResponse(handled=self._handled)
        moved: dict[int, Stream] = {}
        refused: dict[int, Error] = {}
        for opening in request.open:
            try:
                if opening.stream in self._streams:
                    raise InvalidError(f"stream {opening.stream} is open already")
                if opening.HasField("replaces"):
                    self._close(opening.replaces, unlatch=True)
                stream = self._broker.open(opening, self)
                moved[opening.stream] = self._streams[opening.stream] = stream
            except Error as error:
                refused[opening.stream] = error
        self._forward(request.batches, payloads, moved, refused)
        for number, cause in refused.items():
            response.states.add(stream=number, failure=failure(cause))
            self._close(number)
        for number, stream in moved.items():
            if number in self._streams:
                response.states.append(self._settled(stream))
        for borrow in request.borrow:
            self._lend(borrow, response.loans.add(stream=borrow.stream))
        for close in request.close:
            self._close(close.stream, close.unlatch)
        if request.lockstep and not self._lockstep:
            name = next((stream.opening.client for stream in self._streams.values()), "")
            self._lockstep = self._broker.begin_lockstep(name, self._fail)
        elif request.HasField("lockstep") and not request.lockstep:
            self._end_lockstep()
        self._peer.send(response)

    def update(self, stream: Stream) -> None:
        """Tells the publisher that a subscriber which held it back has moved."""
        self._peer.send(pb.PublishResponse(handled=self._handled, states=[self._settled(stream)]))

    def give_up(self, stream: Stream) -> None:
        self._close(stream.opening.stream)

    def close(self, unlatch: bool = False) -> None:
        self._end_lockstep()
        for number in list(self._streams):
            self._close(number, unlatch)

    def _fail(self, cause: Error) -> None:
        response = pb.PublishResponse(handled=self._handled)
        for number in self._streams:
            response.states.add(stream=number, failure=failure(cause))
        self._peer.send(response)
        self.close(unlatch=True)

    def _end_lockstep(self) -> None:
        if lockstep := self._lockstep:
            self._lockstep = None
            self._broker.end_lockstep(lockstep)

    def _forward(
        self,
        batches: Iterable[SampleBatch],
        payloads: Payloads,
        moved: dict[int, Stream],
        refused: dict[int, Error],
    ) -> int:
        """Hands one request's batches to their subscribers together, and gives what they cost."""
        cost = 0
        deliveries: defaultdict[Subscriber, list[Parcel]] = defaultdict(list)
        steps: list[Delivery] = []
        for index, message in enumerate(batches):
            number = message.stream
            try:
                if number in refused:
                    continue
                if not (stream := self._streams.get(number)):
                    raise InvalidError(f"stream {number} is not open")
                parcel = self._parcel(stream, message, payloads.get(index))
                stream.accept(parcel, time.monotonic_ns())
            except Error as error:
                refused[number] = error
                continue
            takers = [subscriber for subscriber in stream.subscribers if subscriber.admit(parcel)]
            places: list[tuple[Gate, int]] = [
                (taker, taker.admitted)
                for taker in takers
                if not (stream.opening.live or taker.start.latest)
            ]
            if self._lockstep:
                steps.append((parcel, takers))
                places.append((self._lockstep, self._lockstep.requests + 1))
            elif lockstep := self._broker.lockstep_of(stream):
                lockstep.gather(parcel, takers)
                places = [(gate, place) for gate, place in places if not lockstep.vouches_for(gate)]
            else:
                for taker in takers:
                    deliveries[taker].append(parcel)
            stream.await_room(parcel, places)
            moved[number] = stream
            cost += parcel.cost
        for subscriber, parcels in deliveries.items():
            subscriber.deliver(parcels)
        if self._lockstep and steps:
            self._lockstep.add(steps)
        return cost

    def _parcel(self, stream: Stream, message: SampleBatch, payload: memoryview | None) -> Parcel:
        slot = None
        if message.HasField("slot"):
            holdings, size = self._peer.holdings, message.slot.size
            slot = holdings.slots.get(message.slot.id) if holdings else None
            if slot is None or size > slot.size:
                raise InvalidError(f"{stream.channel.name}: that slot is not lent to this client")
        elif payload is None:
            size = len(message.payload)
        elif size := len(payload):
            slot = self._broker.pool.store(payload) if size >= LARGE_BYTES else None
            if slot is None:
                message.payload = bytes(payload)
        if not message.HasField("counter"):
            message.counter = stream.counter
        if message.counter > MAX_COUNTER:
            raise InvalidError(f"{stream.channel.name}: the counter is over {MAX_COUNTER}")
        message.end = message.cut = False
        wire.complete(message, stream.channel, size, message.counter, time.time_ns())
        return Parcel(stream, message, size, slot)

    def _lend(self, borrow: pb.PublishRequest.Borrow, loan: pb.PublishResponse.Loan) -> None:
        if (holdings := self._peer.holdings) and borrow.size <= MAX_PAYLOAD_BYTES:
            slot = holdings.pool.allocate(borrow.size)
            if slot and (key := holdings.grant(slot, quota=holdings.pool.size // 2)):
                loan.slot.id, loan.slot.offset, loan.slot.size = key, slot.offset, slot.size

    def _settled(self, stream: Stream) -> pb.PublishResponse.State:
        stream.settle()
        self._throttle(stream, stream.unacknowledged_bytes > OVERRUN_BYTES)
        return stream.state()

    def _throttle(self, stream: Stream, overrunning: bool) -> None:
        """A client that ignores its window is held back by the transport instead."""
        if overrunning != (stream in self._overrunning):
            self._overrunning ^= {stream}
            self._peer.listen(not self._overrunning)

    def _close(self, number: int, unlatch: bool = False) -> None:
        if stream := self._streams.pop(number, None):
            if self._lockstep and self._lockstep.has_steps:
                # Or the stream's end would overtake its samples.
                self._end_lockstep()
            self._throttle(stream, False)
            self._broker.close(stream, unlatch)
