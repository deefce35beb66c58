"""Who publishes and who subscribes to what. The whole bus runs on one event loop, without locks."""

import graphlib
import itertools
import logging
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from sensorloop.bus.wire import MAX_QUEUE_BYTES
from sensorloop.channel import as_patterns, matches
from sensorloop.errors import ConflictError, Error, InvalidError, LimitError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.lockstep import Lockstep
from sensorloop_bus.peer import Peer
from sensorloop_bus.pool import Pool
from sensorloop_bus.stream import Stream
from sensorloop_bus.subscriber import Subscriber

if TYPE_CHECKING:
    from sensorloop_bus.publish_call import PublishCall

log = logging.getLogger(__name__)

MAX_CHANNELS = 4096
MAX_SUBSCRIBERS = 1024
MAX_PATTERNS = 1024
# Latched samples whose publishers have gone are kept up to here, and then dropped oldest first.
MAX_ORPHANS = 1024
MAX_ORPHAN_BYTES = 256 << 20


class Broker:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._streams: dict[str, Stream] = {}
        self._orphans: dict[str, Stream] = {}
        self._subscribers: list[Subscriber] = []
        self._locksteps: list[Lockstep] = []
        self._numbers = itertools.count(1)

    def open(self, request: pb.PublishRequest.Open, call: "PublishCall") -> Stream:
        # A copy, which does not keep the samples of the same request in memory.
        opening = pb.PublishRequest.Open()
        opening.CopyFrom(request)
        opening.epoch = opening.epoch or secrets.randbits(64)
        stream = Stream(next(self._numbers), opening, call)
        name = stream.channel.name
        if (first := self._streams.get(name)) and first.call:
            if first.opening.epoch != opening.epoch:
                who = first.opening.client or "a client without a name"
                raise ConflictError(f"{name} is already published by {who}")
            first.call.give_up(first)
        if len(self._streams) >= MAX_CHANNELS:
            raise LimitError(f"{name}: the bus has {MAX_CHANNELS} channels, its limit")
        if orphan := self._orphans.pop(name, None):
            orphan.drop_retained()
        self._streams[name] = stream
        for subscriber in self._subscribers:
            if subscriber.wants(stream):
                subscriber.announce([stream])
        return stream

    def close(self, stream: Stream, unlatch: bool) -> None:
        stream.close()
        del self._streams[stream.channel.name]
        subscribers, stream.subscribers = stream.subscribers, []
        self._end(stream, subscribers)
        if stream.channel.latched and stream.retained and not unlatch:
            self._orphans[stream.channel.name] = stream
            self._bound_orphans()
        else:
            stream.drop_retained()

    def subscribe(self, start: pb.SubscribeRequest.Start, peer: Peer) -> Subscriber:
        for what, count, limit in (
            ("subscribers", len(self._subscribers) + 1, MAX_SUBSCRIBERS),
            ("patterns", len(start.patterns) + len(start.outputs), MAX_PATTERNS),
            ("bytes of queue", start.queue_bytes, MAX_QUEUE_BYTES),
        ):
            if count > limit:
                raise LimitError(f"{count} {what} are over the limit of {limit}")
        start.patterns[:] = as_patterns(start.patterns)
        if start.outputs:
            self._refuse_cycle(start)
        subscriber = Subscriber(start, peer)
        self._subscribers.append(subscriber)
        streams = [s for s in self._all_streams() if subscriber.wants(s)]
        subscriber.announce(streams)
        for stream in streams:
            if not stream.call:
                stream.subscribers.remove(subscriber)
                self._end(stream, [subscriber])
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.remove(subscriber)
        subscriber.close()
        for lockstep in list(self._locksteps):
            lockstep.lose(subscriber)

    def begin_lockstep(self, name: str, fail: Callable[[Error], None]) -> Lockstep:
        self._locksteps.append(Lockstep(name, self._subscribers, fail))
        return self._locksteps[-1]

    def end_lockstep(self, lockstep: Lockstep) -> None:
        self._locksteps.remove(lockstep)
        lockstep.end()

    def lockstep_of(self, stream: Stream) -> Lockstep | None:
        """The run to whose present step the stream's next samples belong, as its outputs."""
        for lockstep in self._locksteps:
            if lockstep.gathers(stream):
                return lockstep
        return None

    def status(self) -> pb.ListChannelsResponse:
        streams = sorted(self._all_streams(), key=lambda stream: stream.channel.name)
        return pb.ListChannelsResponse(
            channels=[stream.status() for stream in streams],
            subscribers=[subscriber.status() for subscriber in self._subscribers],
            pool_used_bytes=self.pool.used,
            pool_bytes=self.pool.size,
        )

    def _end(self, stream: Stream, subscribers: list[Subscriber]) -> None:
        for subscriber in subscribers:
            subscriber.forget(stream)
        if lockstep := self.lockstep_of(stream):
            lockstep.gather(stream.marker(end=True), subscribers)
            return
        for subscriber in subscribers:
            subscriber.deliver([stream.marker(end=True)])

    def _all_streams(self) -> list[Stream]:
        return [*self._orphans.values(), *self._streams.values()]

    def _bound_orphans(self) -> None:
        size = sum(stream.retained_bytes for stream in self._orphans.values())
        while size > MAX_ORPHAN_BYTES or len(self._orphans) > MAX_ORPHANS:
            oldest = self._orphans.pop(next(iter(self._orphans)))
            size -= oldest.retained_bytes
            oldest.drop_retained()
            log.warning("dropped the latched sample of %s to make room", oldest.channel.name)

    def _refuse_cycle(self, start: pb.SubscribeRequest.Start) -> None:
        jobs = {s.start.job: s.start for s in self._subscribers if s.start.outputs}
        jobs[start.job] = start
        feeders = {
            name: [
                other
                for other, upstream in jobs.items()
                if other != name and any(matches(out, job.patterns) for out in upstream.outputs)
            ]
            for name, job in jobs.items()
        }
        try:
            graphlib.TopologicalSorter(feeders).prepare()
        except graphlib.CycleError as error:
            raise InvalidError(
                f"these would feed each other: {' -> '.join(error.args[1])}"
            ) from None
