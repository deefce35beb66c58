"""BusService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import DecodeError, Message
from prometheus_client import REGISTRY

from sensorloop.bus.payloads import NO_PAYLOADS, Payloads, parsed, serialized
from sensorloop.errors import Error, InvalidError, UnavailableError
from sensorloop.services import SERVICES
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1 import bus_pb2_grpc as rpc
from sensorloop_bus.broker import Broker
from sensorloop_bus.local import CallType, LocalServer
from sensorloop_bus.metrics import BusMetrics
from sensorloop_bus.peer import failure
from sensorloop_bus.pool import Holdings, Pool
from sensorloop_bus.publish_call import PublishCall
from sensorloop_bus.subscribe_call import SubscribeCall
from sensorloop_runtime.host import Host
from sensorloop_runtime.mirror import required
from sensorloop_runtime.status import Context


class GrpcPeer:
    """A call with inline payloads. An error in its queue ends it with that status, None with OK."""

    holdings: Holdings | None = None

    def __init__(self, call_type: CallType, broker: Broker) -> None:
        self.responses: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self.call = call_type(broker, self)
        self._reading = asyncio.Event()
        self._reading.set()

    def send(self, response: Message, payloads: Payloads = NO_PAYLOADS) -> None:
        self.responses.put_nowait(serialized(response, payloads))

    def listen(self, reading: bool) -> None:
        (self._reading.set if reading else self._reading.clear)()

    def refuse(self, cause: Error) -> None:
        if isinstance(self.call, SubscribeCall):
            self.send(pb.SubscribeResponse(failure=failure(cause)))
        self.responses.put_nowait(cause)

    def disconnect(self, cause: Error) -> None:
        while not self.responses.empty():
            self.responses.get_nowait()
        self.responses.put_nowait(cause)

    async def feed(self, requests: AsyncIterator[bytes]) -> None:
        call: Any = self.call
        try:
            async for data in requests:
                call.handle(*parsed(call.Request, data))
                await self._reading.wait()
            # A subscriber that has nothing more to say still listens.
            if isinstance(call, PublishCall):
                self.responses.put_nowait(None)
        except DecodeError:
            self.refuse(InvalidError(f"that is no {call.Request.__name__}"))
        except Error as error:
            self.refuse(error)
        except Exception as error:
            self.responses.put_nowait(error)


class BusServicer(rpc.BusServiceServicer):
    def __init__(self, broker: Broker, local: LocalServer, host: Host) -> None:
        self._broker, self._local = broker, local
        self._redis, self._own = host.redis, host.description
        self._has_token = bool(host.settings.token)
        self._peers: set[GrpcPeer] = set()
        self._services: list[pb.Service] = []
        self._draining = asyncio.Event()

    # These two take and give their messages as bytes.

    def Publish(self, requests: Any, _: Context) -> Any:
        return self._run(GrpcPeer(PublishCall, self._broker), requests)

    def Subscribe(self, requests: Any, _: Context) -> Any:
        return self._run(GrpcPeer(SubscribeCall, self._broker), requests)

    async def Attach(self, request: pb.AttachRequest, _: Context) -> pb.AttachResponse:
        self._check_serving()
        return self._local.issue(request.publish)

    async def ListChannels(
        self, request: pb.ListChannelsRequest, _: Context
    ) -> pb.ListChannelsResponse:
        status = self._broker.status()
        if self._broker.hosts:
            self._broker.hosts.complete(status)
        return status

    async def ListHosts(self, request: pb.ListHostsRequest, _: Context) -> pb.ListHostsResponse:
        self._check_serving()
        others = self._broker.hosts.statuses() if self._broker.hosts else []
        return pb.ListHostsResponse(
            hosts=[pb.HostStatus(bus=self._own, has_token=self._has_token), *others]
        )

    async def Register(
        self, request: pb.RegisterRequest, _: Context
    ) -> AsyncIterator[pb.RegisterResponse]:
        if request.service.name not in SERVICES:
            raise InvalidError(f"the services are {', '.join(SERVICES)}")
        self._services.append(request.service)
        try:
            yield pb.RegisterResponse()
            await self._draining.wait()
        finally:
            self._services.remove(request.service)

    async def ListServices(
        self, request: pb.ListServicesRequest, _: Context
    ) -> pb.ListServicesResponse:
        self._check_serving()
        services = {(service.host, service.name): service for service in self._services}
        if request.all_hosts:
            leases = await asyncio.to_thread(list, required(self._redis).read_all("service"))
            services = {(s.host, s.name): s for s in map(pb.Service.FromString, leases)} | services
        return pb.ListServicesResponse(services=[services[key] for key in sorted(services)])

    async def drain(self) -> None:
        self._draining.set()
        for peer in self._peers:
            peer.listen(False)
            peer.responses.put_nowait(UnavailableError("the bus is stopping"))
        await self._local.drain()

    def _check_serving(self) -> None:
        if self._draining.is_set():
            raise UnavailableError("the bus is stopping")

    async def _run(self, peer: GrpcPeer, requests: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        self._check_serving()
        self._peers.add(peer)
        feeding = asyncio.create_task(peer.feed(requests))
        try:
            while (response := await peer.responses.get()) is not None:
                if isinstance(response, Exception):
                    raise response
                yield response
                if isinstance(peer.call, SubscribeCall):
                    peer.call.written()
        finally:
            feeding.cancel()
            self._peers.discard(peer)
            peer.call.close()


async def install(host: Host) -> None:
    broker = Broker(Pool(host.settings.shared_memory_mib << 20))
    servicer = BusServicer(broker, LocalServer(broker), host)
    raw = "Publish", "Subscribe"
    host.offer(rpc.add_BusServiceServicer_to_server, servicer, pb.DESCRIPTOR, raw)
    if host.redis:
        # Not at the top: it would cost each start of a bus that is alone.
        from sensorloop_bus.hosts.servicer import join

        await join(host, broker)
    host.resources.push_async_callback(servicer.drain)
    REGISTRY.register(BusMetrics(broker))
