"""The bus's address, and the ways to call it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

from sensorloop.address import host_and_port
from sensorloop.bus.link import GrpcLink, Link, LocalLink, Response
from sensorloop.bus.wire import MAX_MESSAGE_BYTES
from sensorloop.errors import UnavailableError, error_for
from sensorloop.services import ADDRESS_VARIABLE, BUS_PORT
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.bus_pb2_grpc import BusServiceStub

T = TypeVar("T")

CALL_SECONDS = 5.0
RETRY_SECONDS = 0.05
# In the trailing metadata of a status that a service gave, and not gRPC itself.
OWN_ERROR_KEY = "sensorloop-error"
MESSAGE_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
CHANNEL_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # A restarted bus is found at once, and a new connection inherits no older one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
)
_NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNIMPLEMENTED,
)


@contextmanager
def rpc_errors(unavailable: str) -> Iterator[None]:
    """Turns a gRPC status into our error; `unavailable` is the message when nobody answers."""
    try:
        yield
    except grpc.RpcError as error:
        late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        answered = any(item.key == OWN_ERROR_KEY for item in error.trailing_metadata() or ())
        if (late or error.code() in _NO_ANSWER) and not answered:
            raise UnavailableError(unavailable) from None
        raise error_for(error.code().value[0], error.details() or "") from None


def not_running(service: str) -> str:
    return f"the {service} service is not running"


class Endpoint:
    """Opens calls to one bus, locally where that is possible and allowed."""

    def __init__(self, address: str | None, shared_memory: bool) -> None:
        self.address = address or os.environ.get(ADDRESS_VARIABLE) or f"localhost:{BUS_PORT}"
        self.host, _ = host_and_port(self.address, "the bus's address")
        self.unavailable = f"no bus answers at {self.address}; start one with `sensorloop up`"
        self._shared_memory = shared_memory
        self._channel = grpc.insecure_channel(self.address, CHANNEL_OPTIONS)
        self._closed = False
        self.stub = BusServiceStub(self._channel)

    def services(self) -> dict[str, pb.Service]:
        response = self._call(self.stub.ListServices, pb.ListServicesRequest())
        return {service.name: service for service in response.services}

    def channels(self) -> pb.ListChannelsResponse:
        return self._call(self.stub.ListChannels, pb.ListChannelsRequest())

    @contextmanager
    def service(self, name: str) -> Iterator[grpc.Channel]:
        """A channel to another service, on which a failed call raises our errors."""
        with self.dial(name) as channel, rpc_errors(not_running(name)):
            yield channel

    def dial(self, name: str) -> grpc.Channel:
        if not (service := self.services().get(name)):
            raise UnavailableError(not_running(name))
        return grpc.insecure_channel(f"{self.host}:{service.port}", CHANNEL_OPTIONS)

    def publish(self) -> Link[pb.PublishResponse]:
        return self._link(self.stub.Publish, pb.PublishResponse)

    def subscribe(self) -> Link[pb.SubscribeResponse]:
        return self._link(self.stub.Subscribe, pb.SubscribeResponse)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _call(self, method: "grpc.UnaryUnaryMultiCallable[Any, T]", request: Any) -> T:
        with self._open():
            return method(request, timeout=CALL_SECONDS)

    def _link(self, method: Callable[..., Any], response: type[Response]) -> Link[Response]:
        publish = response is pb.PublishResponse
        if self._shared_memory:
            ticket = self._call(self.stub.Attach, pb.AttachRequest(publish=publish))
            # The socket does not exist on another host, or in another network namespace.
            with suppress(OSError):
                return LocalLink(ticket, response, writable=publish)
        self.services()
        with self._open():
            return GrpcLink(method)

    @contextmanager
    def _open(self) -> Iterator[None]:
        try:
            with rpc_errors(self.unavailable):
                yield
        except ValueError:
            # What gRPC raises on a closed channel, which another thread can close at any time.
            if self._closed:
                raise UnavailableError("the connection is closed") from None
            raise


def retry(attempt: Callable[[], T], given_up: threading.Event) -> T | None:
    """The result of `attempt` once the bus is back, or None if `given_up` is set before."""
    while not given_up.wait(RETRY_SECONDS):
        with suppress(UnavailableError):
            return attempt()
    return None
