"""HOST:PORT, as people write it."""

import socket
from typing import Any

from sensorloop.errors import InvalidError


def host_and_port(address: str, what: str) -> tuple[str, int]:
    """An IPv6 host keeps its brackets. `what` names the address in the error."""
    host, _, port = str(address).rpartition(":")
    if (
        not host
        or "/" in host
        or not port.isdecimal()
        or len(port) > 5
        or not 0 < int(port) < 65536
    ):
        raise InvalidError(f"{what} is HOST:PORT, not {address!r:.200}")
    return host, int(port)


def is_called(host: str, name: str) -> bool:
    """Whether `name`, with or without the port, stands for the `host` NAME:PORT."""
    return name.strip().lower() in (host.lower(), host.rpartition(":")[0].lower())


def udp_address(address: str) -> tuple[socket.AddressFamily, Any]:
    """The family, and the address as a socket takes it."""
    host, port = host_and_port(address, "a UDP address")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    except (OSError, ValueError) as error:
        raise InvalidError(f"{address}: {error}") from None
    # Where a name has both, sensors and their drivers use IPv4.
    family, _, _, _, resolved = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, resolved
