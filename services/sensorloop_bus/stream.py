"""One publisher's hold on one channel."""

import time
from collections import deque
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol

from sensorloop.bus.lateness import Lateness
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError
from sensorloop.sender import check_due
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus.parcel import Parcel, Run

if TYPE_CHECKING:
    from sensorloop_bus.publish_call import PublishCall
    from sensorloop_bus.subscriber import Subscriber


class Gate(Protocol):
    """What an acknowledgement waits for: a subscriber's queue, or the steps of a lockstep."""

    name: str
    blocked: set["Stream"]

    def has_room_up_to(self, place: int) -> bool: ...


class Stream:
    """Every batch is queued for every subscriber at once. Back-pressure is a late acknowledgement.

    A batch is acknowledged when, for each lossless subscriber, it lies within the limit of its
    queue; the publisher's window bounds what is queued beyond.
    """

    def __init__(self, number: int, opening: pb.PublishRequest.Open, call: "PublishCall") -> None:
        self.number = number
        self.opening = opening
        self.channel = Channel.from_proto(opening.channel)
        self.call: PublishCall | None = call
        """None once the publisher has gone."""
        self.host = call.host
        """Empty for this one."""
        self.opened_ns, self.closed_ns = time.monotonic_ns(), 0
        self.cut = False
        """Whether it has ended with the link to its host."""
        self.counter = self.acknowledged = opening.counter
        self.subscribers: list[Subscriber] = []
        self.is_video = self.channel.encoding in VIDEO
        self._run = Run()
        self.blocked_by = ""
        self.unacknowledged_bytes = 0
        self.samples = self.payload_bytes = self.dropped = 0
        self.lateness = Lateness()
        self._last_due_ns = 0
        # For each batch: the counter after it, its cost, and where it ends in each queue.
        self._unacknowledged: deque[tuple[int, int, list[tuple[Gate, int]]]] = deque()

    def accept(self, parcel: Parcel, now_ns: int) -> None:
        """Counts a checked batch. `now_ns` is monotonic."""
        message = parcel.message
        if message.counter < self.counter:
            step = f"from {self.counter} to {message.counter}"
            raise InvalidError(f"{self.channel.name}: the counter went back {step}")
        if message.due_ns or self._last_due_ns > now_ns:
            self._order_due_times(message)
        message.stream = self.number
        self.counter = message.counter + parcel.samples
        self.samples += parcel.samples
        self.payload_bytes += parcel.size
        if self.channel.latched or self.is_video:
            self._run.add(parcel, copy=True)

    @property
    def retained(self) -> list[Parcel]:
        """What a late subscriber starts with: a latched sample, or video since its keyframe."""
        return list(self._run.parcels) if self._run.can_start else []

    @property
    def retained_bytes(self) -> int:
        return self._run.cost

    def drop_retained(self) -> None:
        self._run = Run()

    def await_room(self, parcel: Parcel, places: list[tuple[Gate, int]]) -> None:
        self._unacknowledged.append((parcel.message.counter + parcel.samples, parcel.cost, places))
        self.unacknowledged_bytes += parcel.cost

    def settle(self) -> None:
        """Acknowledges what has found room, and has the subscriber that is full call back."""
        self.blocked_by = ""
        while self._unacknowledged:
            counter, cost, places = self._unacknowledged[0]
            for gate, place in places:
                if not gate.has_room_up_to(place):
                    self.blocked_by = gate.name
                    gate.blocked.add(self)
                    return
            self._unacknowledged.popleft()
            self.acknowledged = counter
            self.unacknowledged_bytes -= cost

    def close(self) -> None:
        self.call, self.closed_ns = None, time.monotonic_ns()
        self._unacknowledged.clear()

    def state(self) -> pb.PublishResponse.State:
        return pb.PublishResponse.State(
            stream=self.opening.stream, acknowledged=self.acknowledged, blocked_by=self.blocked_by
        )

    def marker(self, end: bool = False) -> Parcel:
        """A batch without samples, which says how far the count has come."""
        message = SampleBatch(stream=self.number, counter=self.counter, end=end, cut=self.cut)
        return Parcel(self, message)

    def status(self) -> pb.ChannelStatus:
        return pb.ChannelStatus(
            channel=self.opening.channel,
            publisher=self.opening.client if self.call else "",
            samples=self.samples,
            payload_bytes=self.payload_bytes,
            dropped=self.dropped,
            subscribers=[subscriber.start.client for subscriber in self.subscribers],
            lateness=self.lateness.to_proto(),
            host=self.host,
        )

    def _order_due_times(self, message: SampleBatch) -> None:
        """No sample overtakes an earlier one of its channel: it is due no sooner."""
        given = message.due_ns[:] or [0] * len(message.time_ns)
        _, *ordered = accumulate(given, max, initial=self._last_due_ns)
        if ordered:
            check_due(self.channel, ordered[-1])
            message.due_ns[:], self._last_due_ns = ordered, ordered[-1]
