"""`status` and `channels`."""

import time
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

import sensorloop
from sensorloop.bus.endpoint import CHANNEL_OPTIONS
from sensorloop.channel import Channel
from sensorloop.errors import UnavailableError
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

HEALTH_SECONDS = 2.0
RETRY_SECONDS = 0.1


def status(address: str | None, wait: float, as_json: bool) -> None:
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if all(service["ready"] for service in _services(address)):
                break
        time.sleep(RETRY_SECONDS)
    services = _services(address)
    missing = [service["name"] for service in services if not service["ready"]]
    encoder = None
    with suppress(UnavailableError), sensorloop.connect(address) as loop:
        encoder = loop.encoder_status()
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


def _services(address: str | None) -> list[dict[str, Any]]:
    with sensorloop.connect(address) as loop:
        running = loop.services()
    rows: list[dict[str, Any]] = []
    for name in sorted(SERVICES):
        rows.append({"name": name, "ready": False})
        if service := running.get(name):
            target = f"{loop.address.rpartition(':')[0]}:{service.port}"
            rows[-1] |= {"ready": _healthy(target), "address": target}
            rows[-1] |= {
                f: getattr(service, f) for f in ("pid", "metrics_port", "version", "data_folder")
            }
    return rows


def _healthy(target: str) -> bool:
    with suppress(grpc.RpcError), grpc.insecure_channel(target, CHANNEL_OPTIONS) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        answer = check(health_pb2.HealthCheckRequest(), timeout=HEALTH_SECONDS)
        return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
    return False
