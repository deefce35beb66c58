"""A call's other end, whichever transport it came by."""

from typing import Protocol

from google.protobuf.message import Message

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.bus.wire import MAX_MESSAGE_BYTES, WINDOW_BYTES
from sensorloop.errors import Error
from sensorloop.v1.bus_pb2 import Failure
from sensorloop_bus.pool import Holdings

# A publisher that keeps to its window is never further ahead of its acknowledgements than this.
OVERRUN_BYTES = WINDOW_BYTES + MAX_MESSAGE_BYTES


class Peer(Protocol):
    @property
    def holdings(self) -> Holdings | None:
        """None for a client that shares no memory."""

    def send(self, response: Message, payloads: Payloads = NO_PAYLOADS) -> None:
        """Queues a response; it never waits, and keeps none of the `payloads`."""

    def listen(self, reading: bool) -> None:
        """Stops or goes on reading requests."""

    def refuse(self, cause: Error) -> None:
        """Ends the call after what is queued for it."""

    def disconnect(self, cause: Error) -> None:
        """Drops the call, with what is queued for it."""


def failure(error: Error) -> Failure:
    return Failure(code=error.code, message=str(error))
