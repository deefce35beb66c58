"""BusService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from google.protobuf.message import Message
from prometheus_client import REGISTRY

from sensorloop.errors import Error, InvalidError, UnavailableError
from sensorloop.services import SERVICES
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1 import bus_pb2_grpc as rpc
from sensorloop_bus.broker import Broker
from sensorloop_bus.local import LocalServer
from sensorloop_bus.metrics import BusMetrics
from sensorloop_bus.peer import failure
from sensorloop_bus.pool import Holdings, Pool
from sensorloop_bus.publish_call import PublishCall
from sensorloop_bus.subscribe_call import SubscribeCall
from sensorloop_runtime.host import Host
from sensorloop_runtime.mirror import Store, required
from sensorloop_runtime.status import Context


class GrpcPeer:
    """A call with inline payloads. An error in its queue ends it with that status, None with OK."""

    holdings: Holdings | None = None

    def __init__(self) -> None:
        self.responses: asyncio.Queue[Message | Exception | None] = asyncio.Queue()
        self._reading = asyncio.Event()
        self._reading.set()

    def send(self, response: Message) -> None:
        self.responses.put_nowait(response)

    def listen(self, reading: bool) -> None:
        (self._reading.set if reading else self._reading.clear)()

    def disconnect(self, cause: Error) -> None:
        while not self.responses.empty():
            self.responses.get_nowait()
        self.responses.put_nowait(cause)

    async def feed(self, call: PublishCall | SubscribeCall, requests: AsyncIterator[Any]) -> None:
        try:
            async for request in requests:
                call.handle(request)
                await self._reading.wait()
            # A subscriber that has nothing more to say still listens.
            if isinstance(call, PublishCall):
                self.responses.put_nowait(None)
        except Exception as error:
            if isinstance(error, Error) and isinstance(call, SubscribeCall):
                self.send(pb.SubscribeResponse(failure=failure(error)))
            self.responses.put_nowait(error)


class BusServicer(rpc.BusServiceServicer):
    def __init__(self, broker: Broker, local: LocalServer, redis: Store | None) -> None:
        self._broker, self._local, self._redis = broker, local, redis
        self._peers: set[GrpcPeer] = set()
        self._services: list[pb.Service] = []
        self._draining = asyncio.Event()

    async def Publish(
        self, requests: AsyncIterator[pb.PublishRequest], _: Context
    ) -> AsyncIterator[pb.PublishResponse]:
        peer = GrpcPeer()
        async with aclosing(
            self._run(PublishCall(self._broker, peer), peer, requests)
        ) as responses:
            async for response in responses:
                yield response

    async def Subscribe(
        self, requests: AsyncIterator[pb.SubscribeRequest], _: Context
    ) -> AsyncIterator[pb.SubscribeResponse]:
        peer = GrpcPeer()
        call = SubscribeCall(self._broker, peer)
        async with aclosing(self._run(call, peer, requests)) as responses:
            async for response in responses:
                yield response
                call.written()

    async def Attach(self, request: pb.AttachRequest, _: Context) -> pb.AttachResponse:
        self._check_serving()
        return self._local.issue(request.publish)

    async def ListChannels(
        self, request: pb.ListChannelsRequest, _: Context
    ) -> pb.ListChannelsResponse:
        return self._broker.status()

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

    async def _run(
        self, call: PublishCall | SubscribeCall, peer: GrpcPeer, requests: AsyncIterator[Any]
    ) -> Any:
        self._check_serving()
        self._peers.add(peer)
        feeding = asyncio.create_task(peer.feed(call, requests))
        try:
            while response := await peer.responses.get():
                if isinstance(response, Exception):
                    raise response
                yield response
        finally:
            feeding.cancel()
            self._peers.discard(peer)
            call.close()


async def install(host: Host) -> None:
    broker = Broker(Pool(host.settings.shared_memory_mib << 20))
    servicer = BusServicer(broker, LocalServer(broker), host.redis)
    host.offer(rpc.add_BusServiceServicer_to_server, servicer, pb.DESCRIPTOR)
    host.resources.push_async_callback(servicer.drain)
    REGISTRY.register(BusMetrics(broker))
