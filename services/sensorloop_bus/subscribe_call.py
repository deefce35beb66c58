"""The bus's side of one Subscribe call."""

from collections.abc import Callable
from functools import partial

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.errors import Error, InvalidError, UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.broker import Broker
from sensorloop_bus.peer import Peer
from sensorloop_bus.subscriber import Subscriber

MAX_EARLY_REQUESTS = 16


class SubscribeCall:
    Request = pb.SubscribeRequest

    def __init__(self, broker: Broker, peer: Peer) -> None:
        self._broker, self._peer = broker, peer
        self._subscriber: Subscriber | None = None
        self._written = 0
        # While other hosts have yet to hear of it: the requests that have come meanwhile.
        self._early: list[pb.SubscribeRequest] | None = None
        self._withdraw: Callable[[], object] = bool

    def handle(self, request: pb.SubscribeRequest, _: Payloads = NO_PAYLOADS) -> None:
        """Raises if the subscription is refused, or is to end."""
        if self._subscriber:
            if request.lateness:
                self._subscriber.note_lateness(request.lateness)
            self._subscriber.finish(request.finished, request.poll)
            if request.last:
                raise UnavailableError("the subscription is closed")
        elif self._early is not None:
            self._early.append(request)
            self._peer.listen(len(self._early) < MAX_EARLY_REQUESTS)
        elif not request.HasField("start"):
            raise InvalidError("the first request has to set start")
        elif self._broker.hosts and not request.start.local:
            self._broker.check(start := request.start)
            self._early = []
            begin = partial(self._begin, start)
            self._withdraw = self._broker.hosts.want(start, begin, self._peer.refuse)
        else:
            self._subscriber = self._broker.subscribe(request.start, self._peer)

    def written(self) -> None:
        """One more response has left the bus."""
        self._written += 1
        if self._subscriber and not self._subscriber.start.acknowledges:
            self._subscriber.finish(self._written)

    def close(self) -> None:
        self._withdraw()
        if subscriber := self._subscriber:
            self._subscriber = None
            self._broker.unsubscribe(subscriber)

    def _begin(self, start: pb.SubscribeRequest.Start) -> None:
        early, self._early = self._early or [], None
        try:
            self._subscriber = self._broker.subscribe(start, self._peer)
            self._peer.listen(True)
            for request in early:
                self.handle(request)
        except Error as error:
            self._peer.refuse(error)
