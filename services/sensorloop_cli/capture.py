"""`capture`: a live sensor onto the bus, until Ctrl-C."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import sensorloop
from sensorloop.bridges.capture import Outlet, Sensor
from sensorloop.errors import InvalidError, LimitError, file_errors
from sensorloop_cli.output import note, print_json, printable, size_text
from sensorloop_cli.signals import stop_signal

MAX_FILE_BYTES = 16 << 20


def run(address: str | None, open_sensor: Callable[[], Sensor], as_json: bool) -> None:
    with sensorloop.connect(address, name="sensorloop capture") as loop, open_sensor() as sensor:
        stop, outlet = stop_signal(), Outlet(loop, note)
        print(printable(f"ready: {sensor.place}"), file=sys.stderr if as_json else None, flush=True)
        try:
            sensor.capture(outlet, stop)
        finally:
            _report(outlet, as_json)


def content_of(path: Path) -> bytes:
    """Of a DBC, or of a sensor's metadata."""
    with file_errors(path), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise LimitError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
    if not content:
        raise InvalidError(f"{path} is empty")
    return content


def _report(outlet: Outlet, as_json: bool) -> None:
    if as_json:
        print_json({"channels": {name: asdict(count) for name, count in outlet.counts.items()}})
        return
    for name, count in outlet.counts.items():
        size = size_text(count.payload_bytes)
        print(printable(f"{name}: {count.samples} samples, {size}, {count.dropped} dropped"))
    if not outlet.counts:
        print("nothing came")
