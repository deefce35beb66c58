"""One subscription's queue: what it may still be sent, and in what form."""

import fnmatch
import re
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sensorloop.bus import wire
from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.errors import UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus import wishes
from sensorloop_bus.parcel import Parcel, Run
from sensorloop_bus.peer import OVERRUN_BYTES, Peer
from sensorloop_bus.timetable import Timetable

if TYPE_CHECKING:
    from sensorloop_bus.lockstep import Lockstep
    from sensorloop_bus.stream import Stream

# Beyond its queue, a subscriber may keep this much shared memory before it gets copies.
KEEP_BYTES = 128 << 20
# The most that waits of one channel for a subscriber of the latest.
MAX_LATEST_BYTES = 4 << 20
# The share of the pool above which all subscribers get copies, so that publishers find slots.
POOL_PRESSURE = 0.75


class Subscriber:
    """Its backlog is all that was admitted and is not finished, wherever that is waiting."""

    def __init__(self, start: pb.SubscribeRequest.Start, peer: Peer) -> None:
        self.start = start
        self.streams: set[Stream] = set()
        self.blocked: set[Stream] = set()
        """The streams that wait for room here."""
        self.name = start.client or "without a name"
        self.locksteps: set[Lockstep] = set()
        """The runs that have sent it a step."""
        self.admitted = 0
        self.joined_ns = time.monotonic_ns()
        self._peer = peer
        self._fits = re.compile("|".join(map(fnmatch.translate, start.patterns))).match
        self._limit = start.queue_bytes or wire.DEFAULT_QUEUE_BYTES
        self._finished_bytes = self._finished_responses = 0
        self._unfinished: deque[int] = deque()
        self._timetable = Timetable(start.early, self._release)
        self._newest: dict[Stream, Run] = {}
        self._behind: set[Stream] = set()
        self._most_streams = 1
        self.closed = False

    @property
    def backlog(self) -> int:
        return self.admitted - self._finished_bytes

    def wants(self, stream: "Stream") -> bool:
        # A quick no, as each new channel is shown to every subscriber.
        fits = stream.host or self._fits(stream.channel.name)
        return bool(fits) and wishes.wants(self.start, stream, across=bool(stream.host))

    def announce(self, streams: list["Stream"], absence: wishes.Absence | None = None) -> None:
        """Sends one response that introduces `streams`, and then what they have retained."""
        response = pb.SubscribeResponse()
        retained: list[Parcel] = []
        for stream in streams:
            parcels = stream.retained
            counter = parcels[0].message.counter if parcels else stream.counter
            owed = absence.owed_from(self.joined_ns, counter) if absence else counter
            retained += [stream.marker()] if owed is not None and owed < counter else parcels
            self.streams.add(stream)
            stream.subscribers.append(self)
            told = response.announcements.add(
                stream=stream.number,
                channel=stream.opening.channel,
                epoch=stream.opening.epoch,
                live=stream.opening.live,
                counter=counter if owed is None else owed,
                host=stream.host,
                interrupted=owed is None,
            )
            if stream.host and wishes.is_for_link(told.channel.name):
                told.channel.name, told.channel.source = wishes.plain_name(told.channel.name), ""
        self._most_streams = max(self._most_streams, len(self.streams))
        size = response.ByteSize()
        self.admitted += size
        self._respond(response, size)
        self._force(retained)

    def forget(self, stream: "Stream") -> None:
        self.streams.discard(stream)
        self.blocked.discard(stream)
        self._behind.discard(stream)

    def admit(self, parcel: Parcel) -> bool:
        """Makes room for a parcel, which must then be delivered, or counts it as lost."""
        stream = parcel.stream
        full = self.backlog and self.backlog + parcel.cost > self._limit
        if full and stream.opening.live and not self.start.latest:
            stream.dropped += parcel.samples
            self._behind.add(stream)
            return False
        self._behind.discard(stream)
        self.admitted += parcel.cost
        return True

    def deliver(self, parcels: list[Parcel]) -> None:
        self._timetable.add(parcels)
        # Only publishers that come, leave their window here and go can get it this far.
        if self.backlog > self._limit + 2 * OVERRUN_BYTES * self._most_streams:
            self._peer.disconnect(UnavailableError("the subscriber has stopped reading"))

    def deliver_step(self, parcels: list[Parcel]) -> int:
        """Sends at once, and gives the count of responses at which it has finished with them."""
        self._send(parcels)
        return self._finished_responses + len(self._unfinished)

    def has_finished(self, responses: int) -> bool:
        return self._finished_responses >= responses

    def leave(self, lockstep: "Lockstep") -> None:
        self.locksteps.discard(lockstep)
        self._respond(pb.SubscribeResponse(), 0)

    def note_lateness(self, reports: Mapping[str, pb.Lateness]) -> None:
        for stream in self.streams:
            if stream.channel.name in reports:
                stream.lateness.merge(reports[stream.channel.name])

    def has_room_up_to(self, place: int) -> bool:
        return self.closed or place - self._finished_bytes <= self._limit

    def finish(self, responses: int, poll: bool = False) -> None:
        """The client has finished with its first `responses`."""
        while self._unfinished and self._finished_responses < responses:
            self._finished_bytes += self._unfinished.popleft()
            self._finished_responses += 1
        if self._behind and (poll or self.backlog <= self._limit // 2):
            # What was lost last has no later sample to report it.
            behind, self._behind = self._behind, set()
            latched = [p for stream in behind if stream.channel.latched for p in stream.retained]
            self._force([*latched, *(stream.marker() for stream in behind)])
        if poll or not self._unfinished:
            self._send_newest()
        if poll:
            self._respond(pb.SubscribeResponse(polled=True), 0)
        for lockstep in list(self.locksteps):
            lockstep.advance()
        self._unblock()

    def close(self) -> None:
        self.closed = True
        self._timetable.clear()
        self._newest.clear()
        self._behind.clear()
        for stream in self.streams:
            stream.subscribers.remove(self)
        self.streams.clear()
        self._unblock()

    def status(self) -> pb.SubscriberStatus:
        return pb.SubscriberStatus(
            start=self.start,
            backlog_bytes=self.backlog,
            shared_memory=self._peer.holdings is not None,
            awaited_by=[run.name for run in self.locksteps if run.waits_for(self)],
            asking=self._finished_responses > 0,
        )

    def _force(self, parcels: list[Parcel]) -> None:
        if parcels:
            self.admitted += sum(parcel.cost for parcel in parcels)
            self.deliver(parcels)

    def _unblock(self) -> None:
        blocked, self.blocked = self.blocked, set()
        for stream in blocked:
            if stream.call:
                stream.call.update(stream)

    def _release(self, parcels: list[Parcel]) -> None:
        (self._keep_newest if self.start.latest else self._send)(parcels)

    def _keep_newest(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            if not parcel.samples:
                self._send_newest()
                self._send([parcel])
                continue
            run = self._newest.setdefault(parcel.stream, Run())
            self._finished_bytes += run.cost + parcel.cost
            run.add(parcel, parcel.stream.is_video, min(self.start.keep_bytes, MAX_LATEST_BYTES))
            self._finished_bytes -= run.cost
        if not self._unfinished:
            self._send_newest()

    def _send_newest(self) -> None:
        if self._newest:
            newest, self._newest = self._newest, {}
            self._send([parcel for run in newest.values() for parcel in run.parcels])

    def _send(self, parcels: list[Parcel]) -> None:
        for run in wire.in_messages(parcels, lambda parcel: parcel.cost):
            response, payloads = pb.SubscribeResponse(), {}
            for index, parcel in enumerate(run):
                if payload := self._pack(parcel, response.batches.add()):
                    payloads[index] = payload
            self._respond(response, sum([parcel.cost for parcel in run]), payloads)

    def _pack(self, parcel: Parcel, message: SampleBatch) -> memoryview | None:
        """Gives the payload that has yet to go with `message`, if there is one."""
        message.CopyFrom(parcel.message)
        if not (slot := parcel.slot):
            return None
        pool, holdings = slot.pool, self._peer.holdings
        quota = min(self._limit + KEEP_BYTES, pool.size // 2)
        shared = holdings and parcel.size and pool.used <= POOL_PRESSURE * pool.size
        if holdings and shared and (key := holdings.grant(slot, quota)):
            message.slot.id = key
            message.slot.offset, message.slot.size = slot.offset + parcel.start, parcel.size
            return None
        message.ClearField("data")
        return slot.view(parcel.start, parcel.size)

    def _respond(
        self, response: pb.SubscribeResponse, cost: int, payloads: Payloads = NO_PAYLOADS
    ) -> None:
        self._unfinished.append(cost)
        if self.locksteps:
            response.lockstep = True
        self._peer.send(response, payloads)
