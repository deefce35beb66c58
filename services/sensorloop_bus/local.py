"""Publish and Subscribe over Unix sockets, for clients that share memory with the bus.

A client connects to an abstract socket and shows a ticket that it got over gRPC. It is sent the
pool and one end of a socket pair. The pair carries the call; the first socket stays open as the
client's lease on its slots, which can outlive the call.
"""

import asyncio
import logging
import secrets
import socket
from typing import Any, cast

from google.protobuf.message import DecodeError, Message

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads
from sensorloop.bus.wire import RELEASE, Frames, frame
from sensorloop.errors import Error, LimitError
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.broker import Broker
from sensorloop_bus.peer import failure
from sensorloop_bus.pool import Holdings
from sensorloop_bus.publish_call import PublishCall
from sensorloop_bus.subscribe_call import SubscribeCall
from sensorloop_runtime.host import MAX_BUS_STREAMS

log = logging.getLogger(__name__)

TICKET_BYTES = 32
TICKET_SECONDS = 10.0
DRAIN_SECONDS = 2.0

CallType = type[PublishCall] | type[SubscribeCall]


class LocalPeer(asyncio.BufferedProtocol):
    def __init__(self, call_type: CallType, broker: Broker, lease: socket.socket) -> None:
        self.holdings = Holdings(broker.pool)
        self.gone = asyncio.get_running_loop().create_future()
        self._call = call_type(broker, self)
        self._frames = Frames()
        self._lease = lease

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        asyncio.get_running_loop().add_reader(self._lease, self._read_releases)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._frames.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._frames.filled(nbytes)
        try:
            while (body := self._frames.take()) is not None:
                request: Any = self._call.Request.FromString(body)  # type: ignore[arg-type]
                for slot in request.released:
                    self.holdings.release(slot)
                self._call.handle(request)
        except DecodeError:
            self.transport.close()
        except Error as error:
            self.refuse(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._call.close()
        self.gone.set_result(None)
        self._free_if_left()

    def send(self, response: Message, payloads: Payloads = NO_PAYLOADS) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame(response, payloads))

    def listen(self, reading: bool) -> None:
        (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def refuse(self, cause: Error) -> None:
        if isinstance(self._call, SubscribeCall):
            self.send(pb.SubscribeResponse(failure=failure(cause)))
        self.transport.close()

    def disconnect(self, cause: Error) -> None:
        log.warning("disconnecting a client: %s", cause)
        self.transport.abort()

    def _read_releases(self) -> None:
        try:
            packet = self._lease.recv(RELEASE.size)
        except BlockingIOError:
            return
        except OSError:
            packet = b""
        if len(packet) == RELEASE.size:
            self.holdings.release(*RELEASE.unpack(packet))
        elif not packet:
            asyncio.get_running_loop().remove_reader(self._lease)
            self._lease.close()
            self._free_if_left()

    def _free_if_left(self) -> None:
        # Not before the call has ended too: its last requests may still name slots.
        if self.gone.done() and self._lease.fileno() < 0:
            self.holdings.release(-1)


class LocalServer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._name = f"sensorloop-{secrets.token_hex(16)}"
        self._tickets: dict[bytes, CallType] = {}
        self._peers: set[LocalPeer] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self._name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._tasks = {asyncio.create_task(self._accept())}

    def issue(self, publish: bool) -> pb.AttachResponse:
        if len(self._tickets) + len(self._peers) >= MAX_BUS_STREAMS:
            raise LimitError(f"the bus has {MAX_BUS_STREAMS} local streams open, its limit")
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._tickets[ticket] = PublishCall if publish else SubscribeCall
        asyncio.get_running_loop().call_later(TICKET_SECONDS, self._tickets.pop, ticket, None)
        return pb.AttachResponse(socket=self._name, ticket=ticket)

    async def drain(self) -> None:
        """Takes no more requests, and gives clients a moment to take what is queued for them."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()
        for peer in self._peers:
            peer.transport.close()
        if self._peers:
            await asyncio.wait([peer.gone for peer in self._peers], timeout=DRAIN_SECONDS)

    async def _accept(self) -> None:
        while True:
            try:
                lease, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                log.error("cannot take a local client: %s", error)
                await asyncio.sleep(1)
                continue
            task = asyncio.create_task(self._attach(lease))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _attach(self, lease: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            ticket = await asyncio.wait_for(loop.sock_recv(lease, TICKET_BYTES), TICKET_SECONDS)
            call_type = self._tickets.pop(ticket)
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(lease, [b"\1"], [self._broker.pool.fd, theirs.fileno()])
        except (OSError, KeyError):
            lease.close()
            return
        _, peer = await loop.connect_accepted_socket(
            lambda: LocalPeer(call_type, self._broker, lease), ours
        )
        self._peers.add(peer)
        peer.gone.add_done_callback(lambda _: self._peers.discard(peer))
