"""The buses that Redis lists."""

import asyncio
from contextlib import suppress

from google.protobuf.message import DecodeError

from sensorloop.errors import AccessError, ConflictError, InvalidError, UnavailableError
from sensorloop.v1.bus_pb2 import Service
from sensorloop_runtime.config import Settings
from sensorloop_runtime.dialing import dial
from sensorloop_runtime.host import advertised
from sensorloop_runtime.mirror import Store


async def listed_buses(redis: Store) -> dict[str, Service]:
    """By host."""
    listed = {}
    for lease in await asyncio.to_thread(list, redis.read_all("service", "bus")):
        with suppress(DecodeError):
            bus = Service.FromString(lease)
            listed[bus.host] = bus
    return listed


async def refuse_namesake(settings: Settings, redis: Store) -> None:
    """Two hosts of one name would break each other's links, and take each other's stored jobs."""
    # Where nobody answers, the lease is this host's own, from before it got another address.
    with suppress(UnavailableError, AccessError, InvalidError):
        other = (await listed_buses(redis)).get(settings.host)
        if other and other.address != advertised(settings):
            async with dial(settings.access, other):
                raise ConflictError(
                    f"the host at {other.address} is called {settings.host} already; "
                    "give this one another `host_name`"
                )
