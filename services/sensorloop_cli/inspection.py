"""`status` and `channels`."""

import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.json_format import MessageToDict

import sensorloop
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, UnavailableError
from sensorloop.services import SERVICES
from sensorloop.v1.bus_pb2 import ChannelStatus
from sensorloop_cli.output import (
    backend_text,
    describe,
    encoding_text,
    print_json,
    print_table,
    printable,
    size_text,
)

RETRY_SECONDS = 0.1


def await_ready(
    address: str | None, names: Sequence[str], seconds: float, stop: threading.Event
) -> None:
    """Returns when those services are ready, or all of them; at the latest after `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not stop.is_set():
        with suppress(UnavailableError):
            if all(service["ready"] for service in _services(address, names)):
                return
        stop.wait(RETRY_SECONDS)


def status(address: str | None, names: Sequence[str], wait: float, as_json: bool) -> None:
    if unknown := set(names).difference(SERVICES):
        raise InvalidError(
            f"there is no service {min(unknown)!r}; choose from {', '.join(SERVICES)}"
        )
    await_ready(address, names, wait, threading.Event())
    services = _services(address, names)
    missing = [service["name"] for service in services if not service["ready"]]
    encoder = None
    with suppress(UnavailableError), sensorloop.connect(address) as loop:
        encoder = loop.encoder_status() if "encoder" in (names or SERVICES) else None
    if as_json:
        options = {
            "preserving_proto_field_name": True,
            "always_print_fields_with_no_presence": True,
        }
        details = encoder and MessageToDict(encoder, **options)  # type: ignore[arg-type]
        print_json({"ready": not missing, "services": services, "encoder": details})
    else:
        print_table(
            ["service", "state", "address", ">pid", "version"],
            [
                (s["name"], "ready" if s["ready"] else "down", s["address"], s["pid"], s["version"])
                if "pid" in s
                else (s["name"], "down")
                for s in services
            ],
        )
    if encoder and not as_json:
        print("\n" + printable(f"video is encoded {backend_text(encoder.backend)}"))
        for session in sorted(encoder.sessions, key=lambda session: session.camera):
            print(printable(f"  {session.camera}: {session.codec} {backend_text(session.backend)}"))
    if missing:
        raise UnavailableError(f"not ready: {', '.join(missing)}")


def all_hosts(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        services = loop.monitor.all_hosts()
    fields = "host", "name", "port", "pid", "version", "data_folder"
    rows = [{field: getattr(service, field) for field in fields} for service in services]
    if as_json:
        print_json(rows)
    else:
        print_table(
            ["host", "service", ">port", ">pid", "version", "data"],
            [[*row.values()] for row in rows],
        )


def hosts(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        own, *others = loop.hosts()
        try:
            loop.monitor.all_hosts()
        except (InvalidError, UnavailableError) as error:
            print(printable(str(error)), file=sys.stderr)
    fields = "problem", "round_trip_ns", "clock_offset_ns", "received_bytes", "breaks"
    places = {
        h.bus.host: f"{h.bus.address or loop.address.rpartition(':')[0]}:{h.bus.port}"
        for h in (own, *others)
    }
    if as_json:
        print_json(
            [
                {"host": h.bus.host, "address": places[h.bus.host]}
                | {f: getattr(h, f) for f in fields}
                for h in (own, *others)
            ]
        )
        return
    rows = [
        (
            *(h.bus.host, places[h.bus.host], f"{h.round_trip_ns / 1e6:.2f}"),
            *(f"{h.clock_offset_ns / 1e6:+.2f}", size_text(h.received_bytes), h.breaks),
            h.problem or "up",
        )
        for h in others
    ]
    print_table(
        ["host", "address", ">round trip ms", ">clock ms", ">received", ">breaks", "link"],
        [(own.bus.host, places[own.bus.host], "", "", "", "", "this host"), *rows],
    )


def channels(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        listed = [(Channel.from_proto(s.channel), s) for s in loop.channels().channels]
    if as_json:
        print_json(
            [
                describe(channel)
                | {
                    name: getattr(s, name)
                    for name in ("publisher", "samples", "payload_bytes", "dropped", "host")
                }
                | {"subscribers": list(s.subscribers), "rivals": list(s.rivals)}
                for channel, s in listed
            ]
        )
        return
    print_table(
        [
            "channel",
            "encoding",
            "clock",
            ">samples",
            ">payload",
            ">dropped",
            ">subscribers",
            "publisher",
        ],
        [
            (
                channel.name,
                encoding_text(channel),
                channel.clock,
                s.samples,
                size_text(s.payload_bytes),
                s.dropped,
                len(s.subscribers),
                _publisher_text(s),
            )
            for channel, s in listed
        ],
    )


def _publisher_text(status: ChannelStatus) -> str:
    where = f" through {status.host}" * bool(status.host)
    rivals = f"; also on {', '.join(status.rivals)}, unheard" * bool(status.rivals)
    return (status.publisher or "gone (latched)") + where + rivals


def _services(address: str | None, names: Sequence[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with sensorloop.connect(address) as loop:
        running = loop.services()
        for name in sorted(names or SERVICES):
            rows.append({"name": name, "ready": False})
            if service := running.get(name):
                target = f"{loop.address.rpartition(':')[0]}:{service.port}"
                rows[-1] |= {"ready": loop.monitor.is_ready(name), "address": target}
                rows[-1] |= {f: getattr(service, f) for f in ("pid", "version", "data_folder")}
    return rows
