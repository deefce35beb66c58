"""The other hosts: who they are, what they publish, and what they and this one want."""

import asyncio
import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from sensorloop.channel import matches
from sensorloop.errors import ConflictError, Error, UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.link_pb2 import RelayRequest, RelayResponse
from sensorloop_bus import wishes
from sensorloop_bus.broker import Broker
from sensorloop_bus.hosts.encodings import Encodings
from sensorloop_bus.hosts.inlet import Inlet
from sensorloop_bus.hosts.leases import listed_buses
from sensorloop_bus.hosts.neighbour import Neighbour
from sensorloop_bus.hosts.outlet import Outlet
from sensorloop_bus.stream import Stream
from sensorloop_bus.wishes import Start
from sensorloop_runtime.config import Settings
from sensorloop_runtime.mirror import Store

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# How long a new subscription waits for the other hosts, and for their encoders.
ANSWER_SECONDS, ENCODER_SECONDS = 1.0, 4.0
MAX_HOSTS = 256
# So many closed streams are remembered, for a host whose link was cut while they came and went.
MAX_CLOSED = 1024


@dataclass
class _Wish:
    start: Start
    begin: Callable[[], None]
    refuse: Callable[[Error], None]


class Neighbourhood:
    """Redis only says where to call. A link that is up stays up without it."""

    def __init__(self, broker: Broker, settings: Settings, redis: Store) -> None:
        self.broker, self._redis = broker, redis
        self.name, self.access, self.shared = (
            settings.host,
            settings.access,
            settings.shared_channels,
        )
        self.encodings = Encodings(settings, self._has_pictures_for)
        self._neighbours: dict[str, Neighbour] = {}
        self._outlets: dict[str, Outlet] = {}
        self._wishes: dict[int, _Wish] = {}
        # Those that are not in force yet, each with the timer that ends its wait.
        self._waiting: dict[int, asyncio.TimerHandle] = {}
        self._numbers = itertools.count(1)
        self._progress = RelayResponse.Progress(bus=secrets.randbits(64))
        self._closed: deque[tuple[int, Stream]] = deque(maxlen=MAX_CLOSED)
        self._has_looked = False
        self._tasks = [
            asyncio.create_task(self._look()),
            asyncio.create_task(self.encodings.keep()),
        ]

    async def close(self) -> None:
        for outlet in list(self._outlets.values()):
            await outlet.drain()
        tasks = [*self._tasks, *(neighbour.task for neighbour in self._neighbours.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    # For this host's subscribers.

    def want(
        self, start: Start, begin: Callable[[], None], refuse: Callable[[Error], None]
    ) -> Callable[[], None]:
        """Calls `begin` once the other hosts send what it asks for. Gives the way to withdraw."""
        number = next(self._numbers)
        self._wishes[number] = _Wish(start, begin, refuse)
        for inlet in self._inlets():
            inlet.add(number, start)
        seconds = ENCODER_SECONDS if start.HasField("encode") else ANSWER_SECONDS
        self._waiting[number] = asyncio.get_running_loop().call_later(seconds, self._begin, number)
        self.answered(number, None)
        return partial(self._withdraw, number)

    def wanted(self) -> dict[int, Start]:
        return {number: wish.start for number, wish in self._wishes.items()}

    def answered(self, number: int, error: Error | None) -> None:
        if error and (wish := self._wishes.get(number)):
            self._withdraw(number)
            wish.refuse(error)
        elif number in self._waiting and self._has_looked:
            untried = any(not neighbour.tried for neighbour in self._neighbours.values())
            if not (untried or any(number in inlet.unanswered for inlet in self._inlets())):
                self._begin(number)

    def release_subscribers(self) -> None:
        """For when a link has come or gone."""
        for number in list(self._waiting):
            self.answered(number, None)

    # For this host's publishers.

    def shares(self, name: str) -> bool:
        return matches(name, self.shared)

    def publisher_of(self, name: str) -> str:
        """Who has the name, on any host; empty if nobody does."""
        own = self.broker.named(name)
        found = [(self.name, own.opening)] if own and own.call and not own.host else []
        found += [(i.host, i.live[name].opening) for i in self._inlets() if name in i.live]
        return next((f"{o.client or 'a client'} through {host}" for host, o in found), "")

    def check_free(self, name: str) -> None:
        if any(name in inlet.live for inlet in self._inlets()):
            raise ConflictError(f"{name} is already published by {self.publisher_of(name)}")

    def opened(self, stream: Stream) -> None:
        for outlet in self._outlets_for(stream):
            outlet.opened(stream)

    def closed(self, stream: Stream) -> None:
        # What an encoder did not make while a link was cut, no counter of its own can tell.
        if not (stream.host or wishes.is_for_link(stream.channel.name)):
            self._progress.closed += 1
            self._closed.append((self._progress.closed, stream))
        for outlet in self._outlets_for(stream):
            outlet.closed(stream)

    def withdrawn(self, stream: Stream) -> None:
        for outlet in self._outlets_for(stream):
            outlet.withdrawn(stream)

    # For the other hosts.

    def serve(self, first: RelayRequest) -> Outlet:
        if before := self._outlets.get(first.host):
            before.disconnect(UnavailableError("it has called again, or another host has its name"))
        outlet = self._outlets[first.host] = Outlet(self, first)
        return outlet

    def lose(self, outlet: Outlet) -> None:
        log.info("no longer sending to the host %s: %s", outlet.host, outlet.cause)
        self._outlets.pop(outlet.host, None)

    def progress(self) -> RelayResponse.Progress:
        return RelayResponse.Progress(bus=self._progress.bus, closed=self._progress.closed)

    def closed_since(self, progress: RelayResponse.Progress) -> list[Stream]:
        heard = progress.closed if progress.bus == self._progress.bus else 0
        return [stream for count, stream in self._closed if count > heard]

    # For those who ask.

    def statuses(self) -> list[pb.HostStatus]:
        return [n.status() for _, n in sorted(self._neighbours.items()) if not n.is_forgotten]

    def subscribers(self) -> list[pb.SubscriberStatus]:
        return [
            pb.SubscriberStatus(start=start, host=host)
            for host, outlet in self._outlets.items()
            for start in outlet.subscribers.values()
        ]

    def complete(self, status: pb.ListChannelsResponse) -> None:
        """Adds the other hosts' subscribers, and their channels that nobody here gets."""
        channels = {channel.channel.name: channel for channel in status.channels}
        offers = [
            (inlet.host, offer) for inlet in self._inlets() for offer in inlet.offers.values()
        ]
        for host, offer in sorted(offers, key=lambda item: not item[1].is_live):
            channel, publisher = offer.opening.channel, offer.opening.client * offer.is_live
            if (known := channels.get(channel.name)) is None:
                channels[channel.name] = pb.ChannelStatus(
                    channel=channel, publisher=publisher, host=host
                )
            elif known.host != host and offer.is_live:
                known.rivals.append(host)
        listed = [channels[name] for name in sorted(channels) if not wishes.is_for_link(name)]
        subscribers = [*status.subscribers, *self.subscribers()]
        status.ClearField("channels")
        status.ClearField("subscribers")
        status.MergeFrom(pb.ListChannelsResponse(channels=listed, subscribers=subscribers))

    def _inlets(self) -> Iterator[Inlet]:
        return (neighbour.inlet for neighbour in self._neighbours.values() if neighbour.inlet)

    def _outlets_for(self, stream: Stream) -> list[Outlet]:
        """Nothing is passed on, so no sample goes round or comes twice."""
        return [] if stream.host else list(self._outlets.values())

    def _has_pictures_for(self, start: Start) -> bool:
        channels = [stream.channel for stream in self.broker.streams() if not stream.host]
        return any(
            wishes.encodes(start, c) and matches(c.name, start.patterns) and self.shares(c.name)
            for c in channels
        )

    def _begin(self, number: int) -> None:
        self._waiting.pop(number).cancel()
        self._wishes[number].begin()

    def _withdraw(self, number: int) -> None:
        if timer := self._waiting.pop(number, None):
            timer.cancel()
        if self._wishes.pop(number, None):
            for inlet in self._inlets():
                inlet.remove(number)

    async def _look(self) -> None:
        while True:
            try:
                self._meet(await listed_buses(self._redis))
            except UnavailableError:
                # Nobody can say whose lease has ended.
                self._meet(
                    {name: n.bus for name, n in self._neighbours.items() if not n.is_forgotten}
                )
            self._has_looked = True
            self.release_subscribers()
            await asyncio.sleep(LOOK_SECONDS)

    def _meet(self, listed: Mapping[str, pb.Service]) -> None:
        for name, neighbour in list(self._neighbours.items()):
            neighbour.bus = listed.get(name, neighbour.bus)
            away = name not in listed and not neighbour.inlet
            neighbour.unlisted_seconds = neighbour.unlisted_seconds + LOOK_SECONDS if away else 0
            if neighbour.is_forgotten and len(self._neighbours) >= MAX_HOSTS:
                self._neighbours.pop(name).task.cancel()
        for name in listed.keys() - self._neighbours.keys() - {self.name}:
            if len(self._neighbours) < MAX_HOSTS:
                self._neighbours[name] = Neighbour(self, listed[name])
