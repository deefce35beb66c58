"""LinkService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from sensorloop.bus import greeting
from sensorloop.errors import UnavailableError
from sensorloop.v1 import link_pb2 as pb
from sensorloop.v1 import link_pb2_grpc as rpc
from sensorloop_bus.broker import Broker
from sensorloop_bus.hosts.leases import refuse_namesake
from sensorloop_bus.hosts.neighbourhood import Neighbourhood
from sensorloop_bus.hosts.outlet import Outlet
from sensorloop_runtime.host import Host
from sensorloop_runtime.mirror import required
from sensorloop_runtime.status import Context


class LinkServicer(rpc.LinkServiceServicer):
    def __init__(self, host: Host, hosts: Neighbourhood) -> None:
        self._own, self._hosts = host.description, hosts

    async def Greet(self, request: pb.GreetRequest, _: Context) -> pb.GreetResponse:
        return greeting.answer(self._hosts.access.token, self._own, request)

    async def Relay(self, requests: Any, _: Context) -> Any:
        """It takes and gives its messages as bytes."""
        requests = aiter(requests)
        if (first := await anext(requests, None)) is None:
            return
        outlet = self._hosts.serve(pb.RelayRequest.FromString(first))
        feeding = asyncio.create_task(_feed(outlet, requests))
        try:
            async for response in outlet.responses():
                yield response
        finally:
            feeding.cancel()
            outlet.disconnect(UnavailableError("it has hung up"))


async def _feed(outlet: Outlet, requests: AsyncIterator[bytes]) -> None:
    try:
        async for request in requests:
            outlet.handle(pb.RelayRequest.FromString(request))
    finally:
        outlet.disconnect(UnavailableError("it has hung up"))


async def join(host: Host, broker: Broker) -> None:
    await refuse_namesake(host.settings, redis := required(host.redis))
    hosts = broker.hosts = Neighbourhood(broker, host.settings, redis)
    host.resources.push_async_callback(hosts.close)
    servicer = LinkServicer(host, hosts)
    host.offer(rpc.add_LinkServiceServicer_to_server, servicer, pb.DESCRIPTOR, raw=["Relay"])
