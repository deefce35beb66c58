"""The bus's address, and the ways to call it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

from sensorloop.address import host_and_port
from sensorloop.bus.access import Access
from sensorloop.bus.link import GrpcLink, Link, LocalLink, Response
from sensorloop.errors import Error, TlsError, UnavailableError, error_for
from sensorloop.services import ADDRESS_VARIABLE, BUS_PORT, CA_VARIABLE
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.bus_pb2_grpc import BusServiceStub

T = TypeVar("T")

BUS_SERVICE = pb.DESCRIPTOR.services_by_name["BusService"].full_name
CALL_SECONDS = 5.0
RETRY_SECONDS = 0.05
# In the trailing metadata of a status that a service gave, and not gRPC itself.
OWN_ERROR_KEY = "sensorloop-error"
# Words in gRPC's reports of a connection that was made, and then failed.
_HUNG_UP = ("socket closed", "reset by peer", "handshak", "ssl", "tls", "verif", "peer name")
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
        trailers: Any = error.trailing_metadata() or ()
        answered = any(key == OWN_ERROR_KEY for key, _ in trailers)
        if (late or error.code() in _NO_ANSWER) and not answered:
            raise UnavailableError(unavailable) from None
        raise error_for(error.code().value[0], error.details() or "") from None


def not_running(service: str) -> str:
    return f"the {service} service is not running"


class Endpoint:
    """Opens calls to one bus, locally where that is possible and allowed."""

    def __init__(self, address: str | None, shared_memory: bool, access: Access) -> None:
        self.address = address or os.environ.get(ADDRESS_VARIABLE) or f"localhost:{BUS_PORT}"
        self.host, _ = host_and_port(self.address, "the bus's address")
        self.unavailable = f"no bus answers at {self.address}; start one with `sensorloop up`"
        self.whereabouts = ""
        """For another host's: what follows the word that a service is not running."""
        self._shared_memory = shared_memory
        self.access = access
        self._channel = access.channel(self.address)
        self._closed = False
        self.stub = BusServiceStub(self._channel)

    def services(self) -> dict[str, pb.Service]:
        response = self._call(self.stub.ListServices, pb.ListServicesRequest())
        return {service.name: service for service in response.services}

    def greet(self) -> None:
        """The first call, whose failure is most likely a mistake in how TLS is set up."""
        with self._open():
            try:
                self.stub.ListServices(pb.ListServicesRequest(), timeout=CALL_SECONDS)
            except grpc.RpcError as error:
                cause = (error.details() or "").lower()
                if any(word in cause for word in _HUNG_UP):
                    raise TlsError(self._tls_mismatch(cause)) from None
                raise

    def hosts(self) -> list[pb.HostStatus]:
        """This one first."""
        return list(self._call(self.stub.ListHosts, pb.ListHostsRequest()).hosts)

    def all_services(self) -> list[pb.Service]:
        request = pb.ListServicesRequest(all_hosts=True)
        return list(self._call(self.stub.ListServices, request).services)

    def channels(self) -> pb.ListChannelsResponse:
        return self._call(self.stub.ListChannels, pb.ListChannelsRequest())

    @contextmanager
    def service(self, name: str) -> Iterator[grpc.Channel]:
        """A channel to another service, on which a failed call raises our errors."""
        with self.dial(name) as channel, rpc_errors(not_running(name) + self.whereabouts):
            yield channel

    def dial(self, name: str) -> grpc.Channel:
        if not (service := self.services().get(name)):
            raise UnavailableError(not_running(name) + self.whereabouts)
        return self.access.channel(f"{self.host}:{service.port}")

    def publish(self) -> Link[pb.PublishResponse]:
        return self._link("Publish", pb.PublishResponse)

    def subscribe(self) -> Link[pb.SubscribeResponse]:
        return self._link("Subscribe", pb.SubscribeResponse)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _tls_mismatch(self, cause: str) -> str:
        if not self.access.authorities:
            return f"{self.address} has hung up; if it uses TLS, set ${CA_VARIABLE}"
        if "hostname" in cause or "peer name" in cause:
            return f"the certificate of {self.address} does not name {self.host}"
        if "verif" in cause:
            return f"the certificate of {self.address} has expired, or is not from the trusted CA"
        return f"{self.address} has hung up; if it uses no TLS, unset ${CA_VARIABLE}"

    def _call(self, method: "grpc.UnaryUnaryMultiCallable[Any, T]", request: Any) -> T:
        with self._open():
            return method(request, timeout=CALL_SECONDS)

    def _link(self, method: str, response: type[Response]) -> Link[Response]:
        publish = response is pb.PublishResponse
        if self._shared_memory:
            ticket = self._call(self.stub.Attach, pb.AttachRequest(publish=publish))
            # The socket does not exist on another host, or in another network namespace.
            with suppress(OSError):
                return LocalLink(ticket, response, writable=publish)
        self.services()
        with self._open():
            call: Any = self._channel.stream_stream(f"/{BUS_SERVICE}/{method}")
            return GrpcLink(call, response)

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
        # A bus that refuses the token or is full may well be started once more.
        with suppress(Error):
            return attempt()
    return None
