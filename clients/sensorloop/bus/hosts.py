"""Reaching the services of other hosts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

from sensorloop.address import is_called
from sensorloop.bus import greeting
from sensorloop.bus.access import Access
from sensorloop.bus.endpoint import Endpoint, rpc_errors
from sensorloop.errors import Error, InvalidError, NotFoundError, UnavailableError
from sensorloop.v1.bus_pb2 import HostStatus
from sensorloop.v1.link_pb2_grpc import LinkServiceStub

T = TypeVar("T")

MAX_AT_ONCE = 32


def named(hosts: Sequence[HostStatus], name: str) -> HostStatus:
    """The host NAME:PORT, or the only one called NAME."""
    found = [host for host in hosts if is_called(host.bus.host, str(name))]
    if len(found) == 1:
        return found[0]
    names = ", ".join(host.bus.host for host in found or hosts)
    if found:
        raise InvalidError(f"{name} stands for {names}; give its port too")
    hint = "" if hosts[0].bus.address else ", which has no `redis` to find others through"
    raise NotFoundError(f"there is no host {name!r:.200}, only {names}{hint}")


def away_text(host: HostStatus) -> str:
    return f"the host {host.bus.host} is away: {host.problem}"


def way_to(endpoint: Endpoint, name: str) -> tuple[str, Access] | None:
    """The address of a host that has shown that it has the token. None for the `endpoint`'s own."""
    hosts = endpoint.hosts()
    if (host := named(hosts, name)) is hosts[0]:
        return None
    if host.problem:
        raise UnavailableError(away_text(host))
    address, token = greeting.address_of(host.bus), endpoint.access.token
    access = replace(endpoint.access, server_name=host.bus.server_name)
    # From here, that address may lead elsewhere than it does from the bus.
    request = greeting.challenge(token * hosts[0].has_token, host.bus)
    unavailable = f"the host {host.bus.host} does not answer at {address}"
    with replace(access, token="").channel(address) as channel, rpc_errors(unavailable):
        response = LinkServiceStub(channel).Greet(request, timeout=greeting.GREET_SECONDS)
    greeting.check(token * hosts[0].has_token, host.bus, request, response)
    return address, access if hosts[0].has_token else replace(access, token="")


@contextmanager
def reach(endpoint: Endpoint, name: str | None) -> Iterator[Endpoint]:
    """Without a `name`, the `endpoint` itself."""
    if not (way := name and way_to(endpoint, name)):
        yield endpoint
        return
    with closing(Endpoint(way[0], False, way[1])) as other:
        other.unavailable = f"the host {name} does not answer at {other.address}"
        other.whereabouts = f" on the host {name}, or the link to that is cut"
        yield other


def on_each(
    hosts: Iterable[str], call: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, Error]]:
    """Calls them all at once. Gives the results and the errors, by host."""
    with ThreadPoolExecutor(MAX_AT_ONCE, "sensorloop-hosts") as threads:
        calls = {host: threads.submit(call, host) for host in hosts}
    errors = {h: error for h, c in calls.items() if isinstance(error := c.exception(), Error)}
    return {host: c.result() for host, c in calls.items() if host not in errors}, errors
