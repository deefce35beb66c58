"""Calling another host's bus, which is sent the token only once it has answered a greeting."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from sensorloop.bus import greeting
from sensorloop.bus.access import Access, keepalive
from sensorloop.bus.endpoint import rpc_errors
from sensorloop.errors import Error
from sensorloop.v1.bus_pb2 import Service
from sensorloop.v1.link_pb2_grpc import LinkServiceStub

# How long a link may be silent before either side takes it for cut.
SILENCE_SECONDS = 5.0


class ClockReading(NamedTuple):
    round_trip_ns: int
    offset_ns: int
    """The other host's time less this one's."""


class Line:
    """To a bus that has answered a greeting."""

    def __init__(self, channel: Any, access: Access, bus: Service) -> None:
        self._channel, self._access, self._bus = channel, access, bus
        self._stub: Any = LinkServiceStub(channel)

    async def greet(self) -> ClockReading:
        request = greeting.challenge(self._access.token, self._bus)
        sent_ns, started_ns = time.time_ns(), time.monotonic_ns()
        response = await self._stub.Greet(request, timeout=greeting.GREET_SECONDS)
        took_ns = time.monotonic_ns() - started_ns
        greeting.check(self._access.token, self._bus, request, response)
        return ClockReading(took_ns, response.time_ns - sent_ns - took_ns // 2)

    async def read_clock(self) -> ClockReading | None:
        """None when the link is too full for a timely answer."""
        with suppress(Error), rpc_errors(""):
            return await self.greet()
        return None

    def relay(self, requests: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        method = self._channel.stream_stream("/sensorloop.v1.LinkService/Relay")
        responses: AsyncIterator[bytes] = method(requests, metadata=self._access.metadata)
        return responses


@asynccontextmanager
async def dial(access: Access, bus: Service) -> AsyncIterator[tuple[Line, ClockReading]]:
    """Within it, a failed call raises our errors."""
    target = greeting.address_of(bus)
    hint = "; do both use TLS, from one authority?" * bool(access.authorities or bus.server_name)
    access = replace(access, server_name=bus.server_name)
    # With its scheme, so that no address names another of gRPC's.
    async with access.aio_channel(f"dns:///{target}", keepalive(SILENCE_SECONDS)) as channel:
        line = Line(channel, access, bus)
        with rpc_errors(f"no bus answers at {target}{hint}"):
            reading = await line.greet()
        with rpc_errors("the link has broken"):
            yield line, reading
