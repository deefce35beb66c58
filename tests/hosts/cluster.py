"""Hosts that share a Redis, on loopback."""

from tests.processes import Bus, eventually

TOKEN = "a-token-that-is-long-enough"


def host(folder, name, redis, config="", token=TOKEN, kind=Bus, **access):
    (folder / name).mkdir(exist_ok=True)
    settings = f"{redis.config}host_name: {name}\ntoken: {token}\n{config}"
    bus = kind(folder / name, settings, token=token, **access)
    bus.name = f"{name}:{bus.port}"
    return bus


def links(bus):
    """The problem with each other host, by its name without the port."""
    with bus.connect() as loop:
        return {other.bus.host.partition(":")[0]: other.problem for other in loop.hosts()[1:]}


def linked(*buses):
    for bus in buses:
        eventually(lambda bus=bus: list(links(bus).values()).count("") == len(buses) - 1)


def listed(loop, name):
    return next(
        (status for status in loop.channels().channels if status.channel.name == name), None
    )


def received_bytes(loop):
    return sum(other.received_bytes for other in loop.hosts())
