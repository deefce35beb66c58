"""One publisher's samples, each let go only when all that the last one set off is done."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from sensorloop.errors import Error
from sensorloop_bus.parcel import Parcel
from sensorloop_bus.stream import Gate, Stream
from sensorloop_bus.subscriber import Subscriber

# How much output one round can have before its publishers feel back-pressure.
MAX_OUTPUT_BYTES = 256 << 20

# A parcel, and the subscribers that have admitted it.
Delivery = tuple[Parcel, list[Subscriber]]


class Lockstep:
    """A step goes in rounds. The first delivers one sample; each further one delivers what the
    participants published during the round before, by channel name. So what a participant gets,
    and in what order, depends on nobody's speed.
    """

    def __init__(
        self, name: str, subscribers: Iterable[Subscriber], fail: Callable[[Error], None]
    ) -> None:
        self.name = name
        self.blocked: set[Stream] = set()
        self.requests = 0
        """How many times `add` has been called."""
        self._fail = fail
        self._participants = {s for s in subscribers if not s.start.latest}
        self._lost: list[Subscriber] = []
        # The steps of each request that is not done yet.
        self._steps: deque[Iterator[Delivery]] = deque()
        # Who is at work in this round, and at which count of responses each has finished.
        self._working: dict[Subscriber, int] = {}
        self._outputs: list[Delivery] = []
        self._output_bytes = 0
        self._gathered: set[Stream] = set()

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def has_room_up_to(self, place: int) -> bool:
        return place <= self.requests - len(self._steps)

    def waits_for(self, subscriber: Subscriber) -> bool:
        return subscriber in self._working

    def add(self, batches: list[Delivery]) -> None:
        """Queues the samples of one request."""
        self.requests += 1
        self._steps.append(heapq.merge(*map(_one_by_one, batches), key=_published_at))
        self.advance()

    def gathers(self, stream: Stream) -> bool:
        client = stream.opening.client
        return stream in self._gathered or (
            bool(client) and any(worker.start.client == client for worker in self._working)
        )

    def gather(self, parcel: Parcel, takers: list[Subscriber]) -> None:
        self._outputs.append((parcel, takers))
        self._output_bytes += parcel.cost
        self._gathered.add(parcel.stream)

    def vouches_for(self, gate: Gate) -> bool:
        """Whether an output need not wait for room there: none is made until the round is over."""
        return gate in self._participants and self._output_bytes <= MAX_OUTPUT_BYTES

    def advance(self) -> None:
        self._working = {s: n for s, n in self._working.items() if not s.has_finished(n)}
        while self._steps and not self._working:
            if self._outputs:
                self._deliver(self._take_outputs())
            elif step := next(self._steps[0], None):
                self._deliver([step])
            else:
                self._steps.popleft()
                self._unblock()

    def lose(self, subscriber: Subscriber) -> None:
        """One that has finished may leave, as long as nothing more would have gone to it."""
        if subscriber in self._participants:
            self._participants.remove(subscriber)
            self._lost.append(subscriber)
            if subscriber in self._working:
                self._give_up(subscriber)

    def end(self) -> None:
        """What the bus still holds is delivered like any other sample."""
        participants, self._participants = self._participants, set()
        self._lost.clear()
        self._working.clear()
        for subscriber in participants:
            if self in subscriber.locksteps:
                subscriber.leave(self)
        self._deliver(self._take_outputs())
        while self._steps:
            for step in self._steps.popleft():
                self._deliver([step])
        self._unblock()

    def _take_outputs(self) -> list[Delivery]:
        outputs, self._outputs, self._gathered = self._outputs, [], set()
        self._output_bytes = 0
        return sorted(outputs, key=lambda delivery: delivery[0].stream.channel.name)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        # A response for each parcel: within one, channels would interleave by their host times.
        for parcel, takers in deliveries:
            for taker in takers:
                if taker in self._participants:
                    taker.locksteps.add(self)
                    responses = taker.deliver_step([parcel])
                    if parcel.samples:
                        self._working[taker] = responses
                elif not taker.closed:
                    taker.deliver([parcel])
        for lost in self._lost:
            if any(parcel.samples and lost.wants(parcel.stream) for parcel, _ in deliveries):
                self._give_up(lost)
                return

    def _give_up(self, lost: Subscriber) -> None:
        self._steps.clear()
        self.blocked.clear()
        self._fail(Error(f"the subscriber {lost.name} has left the lockstep"))

    def _unblock(self) -> None:
        blocked, self.blocked = self.blocked, set()
        for stream in blocked:
            if stream.call:
                stream.call.update(stream)


def _one_by_one(delivery: Delivery) -> Iterator[Delivery]:
    parcel, takers = delivery
    for part in parcel.parts(range(parcel.samples + 1)) if parcel.samples > 1 else [parcel]:
        yield part, takers


def _published_at(step: Delivery) -> int:
    times = step[0].message.publish_ns
    return times[0] if times else 0
