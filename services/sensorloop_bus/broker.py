"""Who publishes and who subscribes to what. The whole bus runs on one event loop, without locks."""

import asyncio
import graphlib
import itertools
import logging
import math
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
from sensorloop_bus.wishes import HELD_BACK, Absence, is_for_link, plain_name

if TYPE_CHECKING:
    from sensorloop_bus.hosts.neighbourhood import Neighbourhood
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
        self.hosts: Neighbourhood | None = None
        """None without Redis."""
        self._streams: dict[str, Stream] = {}
        self._orphans: dict[str, Stream] = {}
        # Other hosts' streams whose names are taken here. Nobody gets their samples.
        self._rivals: list[Stream] = []
        self._subscribers: list[Subscriber] = []
        self._locksteps: list[Lockstep] = []
        self._numbers = itertools.count(1)

    def open(
        self, request: pb.PublishRequest.Open, call: "PublishCall", absence: Absence | None = None
    ) -> Stream:
        # A copy, which does not keep the samples of the same request in memory.
        opening = pb.PublishRequest.Open()
        opening.CopyFrom(request)
        opening.epoch = opening.epoch or secrets.randbits(64)
        stream = Stream(next(self._numbers), opening, call)
        name = stream.channel.name
        orphan = self._orphans.get(name)
        outdated = absence and orphan and not orphan.host and absence.closed_ns < orphan.closed_ns
        if stream.host and (outdated or self._is_taken(name)):
            self._rivals.append(stream)
            return stream
        if self.hosts and not (stream.host or opening.HasField("replaces")):
            self.hosts.check_free(name)
        if (first := self._streams.get(name)) and first.call:
            if first.opening.epoch != opening.epoch:
                who = first.opening.client or "a client without a name"
                raise ConflictError(f"{name} is already published by {who}")
            first.call.give_up(first)
        if len(self._streams) >= MAX_CHANNELS and not stream.host:
            raise LimitError(f"{name}: the bus has {MAX_CHANNELS} channels, its limit")
        self._install(stream, absence)
        return stream

    def close(self, stream: Stream, unlatch: bool) -> None:
        stream.close()
        if stream in self._rivals:
            self._rivals.remove(stream)
            return
        del self._streams[stream.channel.name]
        subscribers, stream.subscribers = stream.subscribers, []
        self._end(stream, subscribers)
        if self.hosts:
            self.hosts.closed(stream)
        if stream.channel.latched and stream.retained and not unlatch:
            self._orphans[stream.channel.name] = stream
            self._bound_orphans()
        else:
            self.drop(stream)
        if self._rivals:
            # Not at once: its publisher may be changing its description.
            asyncio.get_running_loop().call_soon(self._promote_rivals)

    def drop(self, stream: Stream) -> None:
        """Forgets a stream that has been closed, and its latched sample."""
        if self._orphans.get(stream.channel.name) is stream:
            del self._orphans[stream.channel.name]
        stream.drop_retained()
        if self.hosts:
            self.hosts.withdrawn(stream)

    def named(self, name: str) -> Stream | None:
        return self._streams.get(name) or self._orphans.get(name)

    def streams(self) -> list[Stream]:
        return [*self._orphans.values(), *self._streams.values()]

    def check(self, start: pb.SubscribeRequest.Start) -> None:
        """Raises if the subscription cannot be had, and fills in its patterns."""
        for what, count, limit in (
            ("subscribers", len(self._subscribers) + 1, MAX_SUBSCRIBERS),
            ("patterns", len(start.patterns) + len(start.outputs), MAX_PATTERNS),
            ("bytes of queue", start.queue_bytes, MAX_QUEUE_BYTES),
        ):
            if count > limit:
                raise LimitError(f"{count} {what} are over the limit of {limit}")
        start.patterns[:] = as_patterns(start.patterns)
        # What is encoded for another host feeds nothing here.
        start.outputs[:] = [output for output in start.outputs if not is_for_link(output)]
        if start.outputs:
            self._refuse_cycle(start)

    def subscribe(self, start: pb.SubscribeRequest.Start, peer: Peer) -> Subscriber:
        self.check(start)
        subscriber = Subscriber(start, peer)
        self._subscribers.append(subscriber)
        self.attach(subscriber, [s for s in self.streams() if subscriber.wants(s)])
        return subscriber

    def attach(self, subscriber: Subscriber, streams: list[Stream]) -> None:
        subscriber.announce(streams)
        for stream in streams:
            if not stream.call:
                stream.subscribers.remove(subscriber)
                self._end(stream, [subscriber])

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
        streams = sorted(self.streams(), key=lambda stream: stream.channel.name)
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

    def _install(self, stream: Stream, absence: Absence | None) -> None:
        if orphan := self._orphans.get(stream.channel.name):
            self.drop(orphan)
        self._streams[stream.channel.name] = stream
        over_ns = absence.closed_ns if absence and not stream.channel.latched else math.inf
        for subscriber in self._subscribers:
            if subscriber.joined_ns < over_ns and subscriber.wants(stream):
                subscriber.announce([stream], absence)
        if self.hosts:
            self.hosts.opened(stream)

    def _is_taken(self, name: str) -> bool:
        plain = self._streams.get(plain_name(name))
        return name in self._streams or bool(plain and not plain.host)

    def _promote_rivals(self) -> None:
        for stream in list(self._rivals):
            if not self._is_taken(stream.channel.name):
                log.warning("%s now comes from the host %s", stream.channel.name, stream.host)
                self._rivals.remove(stream)
                self._install(stream, HELD_BACK)

    def _bound_orphans(self) -> None:
        size = sum(stream.retained_bytes for stream in self._orphans.values())
        while size > MAX_ORPHAN_BYTES or len(self._orphans) > MAX_ORPHANS:
            oldest = next(iter(self._orphans.values()))
            size -= oldest.retained_bytes
            self.drop(oldest)
            log.warning("dropped the latched sample of %s to make room", oldest.channel.name)

    def _refuse_cycle(self, start: pb.SubscribeRequest.Start) -> None:
        # A job that reads its own host alone sees none of the others' outputs.
        remote = self.hosts.subscribers() if self.hosts and not start.local else []
        starts = [*(s.start for s in remote), *(s.start for s in self._subscribers)]
        jobs = {other.job: other for other in starts if other.outputs}
        jobs[start.job] = start
        # A new cycle passes through the new job, so only what feeds that is looked at.
        feeders: dict[str, list[str]] = {}
        pending = [start.job]
        while pending:
            if (name := pending.pop()) not in feeders:
                patterns = tuple(jobs[name].patterns)
                feeders[name] = [
                    other
                    for other, upstream in jobs.items()
                    if other != name and any(matches(out, patterns) for out in upstream.outputs)
                ]
                pending += feeders[name]
        try:
            graphlib.TopologicalSorter(feeders).prepare()
        except graphlib.CycleError as error:
            raise InvalidError(
                f"these would feed each other: {' -> '.join(error.args[1])}"
            ) from None
