"""`status` and `channels`."""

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


def channels(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        listed = [(Channel.from_proto(s.channel), s) for s in loop.channels().channels]
    if as_json:
        print_json(
            [
                describe(channel)
                | {
                    name: getattr(s, name)
                    for name in ("publisher", "samples", "payload_bytes", "dropped")
                }
                | {"subscribers": list(s.subscribers)}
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
                s.publisher or "gone (latched)",
            )
            for channel, s in listed
        ],
    )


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
