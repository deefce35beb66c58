"""`device`: channels as files, datagrams, CAN frames or a serial port, until Ctrl-C."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import sensorloop
from sensorloop.sample import Sample
from sensorloop_cli.output import printable


def folder(address: str | None, path: Path, patterns: Sequence[str]) -> None:
    from sensorloop.devices.folder import Folder

    with _until_a_signal(address, path) as loop, Folder(loop, path, patterns) as mounted:
        _say_ready(path)
        mounted.wait()


def udp(address: str | None, pattern: str, to: str) -> None:
    from sensorloop.devices.udp import UdpTarget

    with UdpTarget(to) as target:
        _forward(address, pattern, target.forward, f"udp {to}")


def can(
    address: str | None, pattern: str, interface: str, device: str, bitrate: int | None, fd: bool
) -> None:
    from sensorloop.devices.can_bus import CanTarget

    with CanTarget(interface, device, bitrate, fd) as target:
        _forward(address, pattern, target.forward, f"{interface} {device}")


def serial(address: str | None, pattern: str, link: Path | None) -> None:
    from sensorloop.devices.terminal import Terminal

    with Terminal(link) as terminal:
        _forward(address, pattern, terminal.forward, terminal.path)


def _forward(
    address: str | None, pattern: str, forward: Callable[[Iterable[Sample]], None], place: object
) -> None:
    with _until_a_signal(address, place) as loop:
        samples = loop.subscribe(pattern)
        _say_ready(place)
        forward(samples)


@contextmanager
def _until_a_signal(address: str | None, place: object) -> Iterator[sensorloop.Connection]:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), sensorloop.connect(address, name=f"device {place}") as loop:
        yield loop


def _say_ready(place: object) -> None:
    print(printable(f"ready: {place}"), flush=True)
