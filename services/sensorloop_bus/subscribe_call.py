"""The bus's side of one Subscribe call."""

from sensorloop.errors import InvalidError, UnavailableError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.broker import Broker
from sensorloop_bus.peer import Peer
from sensorloop_bus.subscriber import Subscriber


class SubscribeCall:
    Request = pb.SubscribeRequest

    def __init__(self, broker: Broker, peer: Peer) -> None:
        self._broker, self._peer = broker, peer
        self._subscriber: Subscriber | None = None
        self._written = 0

    def handle(self, request: pb.SubscribeRequest) -> None:
        """Raises if the subscription is refused, or is to end."""
        if self._subscriber:
            if request.lateness:
                self._subscriber.note_lateness(request.lateness)
            self._subscriber.finish(request.finished, request.poll)
            if request.last:
                raise UnavailableError("the subscription is closed")
        elif request.HasField("start"):
            self._subscriber = self._broker.subscribe(request.start, self._peer)
        else:
            raise InvalidError("the first request has to set start")

    def written(self) -> None:
        """One more response has left the bus."""
        self._written += 1
        if self._subscriber and not self._subscriber.start.acknowledges:
            self._subscriber.finish(self._written)

    def close(self) -> None:
        if subscriber := self._subscriber:
            self._subscriber = None
            self._broker.unsubscribe(subscriber)
