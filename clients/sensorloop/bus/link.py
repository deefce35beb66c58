"""One Publish or Subscribe call, over gRPC or over a Unix socket: the messages are the same.

One thread receives; sends are serialised by the caller; any thread may close.
"""

import os
import queue
import select
import socket
import struct
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from sensorloop.bus.lease import Lease
from sensorloop.bus.payloads import NO_PAYLOADS, Payloads, parsed, serialized
from sensorloop.bus.wire import Frames, frame
from sensorloop.errors import UnavailableError
from sensorloop.v1.bus_pb2 import AttachResponse, PublishRequest, SubscribeRequest

Request = PublishRequest | SubscribeRequest
Response = TypeVar("Response", bound=Message)

# How soon the bus hears of what no request has carried: free slots, and progress.
TICK_SECONDS = 0.25
# After this long a bus that takes no bytes counts as gone. As a C `struct timeval`.
_SEND_TIMEOUT = struct.pack("ll", 10, 0)
_HANDSHAKE_SECONDS = 5


_SOCKETS: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go() -> None:
    """Or a forked worker would hold its parent's channels and slots after the parent's death."""
    for connection in list(_SOCKETS):
        connection.close()


os.register_at_fork(after_in_child=_let_go)


class Link(ABC, Generic[Response]):
    lease: Lease | None = None
    payloads = NO_PAYLOADS
    """Those of the last response that are not in it."""

    @abstractmethod
    def send(self, request: Request, payloads: Payloads = NO_PAYLOADS) -> None:
        """Sends without waiting for an answer. A failure shows in `receive`."""

    @abstractmethod
    def receive(self, timeout: float | None) -> Response | None:
        """The next response, or None after `timeout` seconds. `UnavailableError` is the end."""

    @abstractmethod
    def wait_closed(self, timeout: float) -> bool:
        """Whether either side closes within `timeout` seconds. It takes no response."""

    @abstractmethod
    def close(self) -> None: ...


class LocalLink(Link[Response]):
    """Frames on a Unix socket, read by the thread that wants them; payloads in shared memory."""

    def __init__(self, ticket: AttachResponse, response: type[Response], writable: bool) -> None:
        lease = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            lease.settimeout(_HANDSHAKE_SECONDS)
            lease.connect("\0" + ticket.socket)
            lease.send(ticket.ticket)
            _, fds, _, _ = socket.recv_fds(lease, 1, 2)
            try:
                if len(fds) != 2:
                    raise ConnectionRefusedError("the ticket was refused")
                self.lease = Lease(lease, fds[0], writable)
                self._socket = socket.socket(fileno=os.dup(fds[1]))
            finally:
                for fd in fds:
                    os.close(fd)
        except OSError:
            lease.close()
            raise
        for connection in lease, self._socket:
            _SOCKETS.add(connection)
            connection.setblocking(True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        # `close` only shuts the socket down: another thread may still be using its descriptor.
        weakref.finalize(self, self._socket.close).atexit = False
        self._response = response
        self._frames = Frames()
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)

    def send(self, request: Request, payloads: Payloads = NO_PAYLOADS) -> None:
        if self.lease and (released := self.lease.take_released()):
            request.released.extend(released)
        try:
            self._socket.sendall(frame(request, payloads), socket.MSG_NOSIGNAL)
        except BaseException as error:
            # Half a frame may have gone out, so nothing more can. What came in can still be read.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if not isinstance(error, OSError):
                raise

    def receive(self, timeout: float | None) -> Response | None:
        while (body := self._frames.take()) is None:
            if timeout is not None and not self._readable.poll(max(timeout, 0) * 1000):
                return None
            try:
                size = self._socket.recv_into(self._frames.space())
            except OSError:
                size = 0
            if not size:
                raise UnavailableError("the stream is closed")
            self._frames.filled(size)
        return self._response.FromString(body)  # type: ignore[arg-type]

    def wait_closed(self, timeout: float) -> bool:
        hangup = select.poll()
        hangup.register(self._socket, select.POLLRDHUP)
        return bool(hangup.poll(timeout * 1000))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if lease := self.lease:
            lease.end()


class GrpcLink(Link[Response]):
    """A gRPC call with inline payloads. The bus's flow control bounds both of its queues."""

    def __init__(self, method: Callable[[Iterator[bytes]], Any], response: type[Response]) -> None:
        """`method` takes and gives messages as bytes."""
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._response = response
        self._call = method(iter(self._requests.get, None))
        self._pump = threading.Thread(target=self._read, name="sensorloop-grpc", daemon=True)
        self._pump.start()

    def send(self, request: Request, payloads: Payloads = NO_PAYLOADS) -> None:
        self._requests.put(serialized(request, payloads))

    def receive(self, timeout: float | None) -> Response | None:
        try:
            data = self._responses.get(timeout=timeout and max(timeout, 0))
        except queue.Empty:
            return None
        if data is None:
            self._responses.put(None)
            raise UnavailableError("the stream is closed")
        response, self.payloads = parsed(self._response, data)
        return response

    def wait_closed(self, timeout: float) -> bool:
        self._pump.join(timeout)
        return not self._pump.is_alive()

    def close(self) -> None:
        self._call.cancel()

    def _read(self) -> None:
        with suppress(grpc.RpcError):
            for response in self._call:
                self._responses.put(response)
        self._responses.put(None)
        self._requests.put(None)
