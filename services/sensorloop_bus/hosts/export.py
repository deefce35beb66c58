"""One stream on its way to one other host, for all the subscribers there."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.parcel import Parcel
from sensorloop_bus.stream import Stream
from sensorloop_bus.subscriber import Subscriber
from sensorloop_bus.wishes import Start

if TYPE_CHECKING:
    from sensorloop_bus.hosts.outlet import Outlet

# How much of one stream is on its way, or has no room at the far end, before it counts as full.
WINDOW_BYTES = 64 << 20


class Export(Subscriber):
    """It has finished with a batch when the subscribers over there have room for it."""

    def __init__(self, outlet: "Outlet", stream: Stream) -> None:
        self._label = f"the host {outlet.host}"
        super().__init__(Start(client=self._label, queue_bytes=WINDOW_BYTES), outlet)
        self._outlet, self.stream = outlet, stream
        self.wanted_by: dict[int, Start] = {}
        self.has_ended = False
        # The counter after each unfinished batch, and after the last that was sent.
        self._ends: deque[int] = deque()
        self._sent = 0

    def adapt(self) -> None:
        """Gives as much as the most demanding subscriber asks for."""
        starts: Collection[Start] = self.wanted_by.values()
        self._send_newest()
        self.start.latest = all(start.latest for start in starts)
        self.start.keep_bytes = max(start.keep_bytes for start in starts)
        self.start.compress = any(start.compress for start in starts)

    def acknowledge(self, state: pb.PublishResponse.State) -> None:
        self.name = f"{state.blocked_by} on {self._label}" if state.blocked_by else self._label
        count = self._finished_responses
        while self._ends and self._ends[0] <= state.acknowledged:
            self._ends.popleft()
            count += 1
        self.finish(count)

    def deliver(self, parcels: list[Parcel]) -> None:
        super().deliver(parcels)
        if self.catch_up(0):
            self._outlet.holding.add(self)

    def catch_up(self, now_ns: int) -> bool:
        return self._timetable.catch_up(now_ns)

    def hurry(self) -> None:
        """Sends what is not due yet, which a successor to its name must not overtake."""
        self._timetable.flush()

    def _respond(
        self, response: pb.SubscribeResponse, cost: int, payloads: Payloads = NO_PAYLOADS
    ) -> None:
        for announcement in response.announcements:
            self._count(announcement.counter, cost)
            self._outlet.tell(stream=self.stream.number, start=announcement.counter)

    def _send(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            counter = parcel.message.counter
            self._count(counter + parcel.samples, parcel.cost)
            if parcel.message.end:
                self._outlet.ended(self, counter)
            # Latched video comes again from its keyframe after a loss, which the far bus refuses.
            elif counter >= self._sent:
                self._sent = counter + parcel.samples
                self._outlet.put(parcel, self.start)

    def _count(self, end: int, cost: int) -> None:
        self._ends.append(end)
        self._unfinished.append(cost)
