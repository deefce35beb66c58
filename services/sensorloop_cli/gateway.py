"""The HTTP port of `up`: REST, and one Prometheus target for all services."""

import http.client
import json
import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

import sensorloop
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.services import SERVICES
from sensorloop_cli import rest
from sensorloop_runtime.config import LOOPBACK, Settings
from sensorloop_runtime.host import check_port

log = logging.getLogger(__name__)

SCRAPE_SECONDS = 2.0
REQUEST_SECONDS = 10.0
MAX_BODY_BYTES = 1 << 20
STATUSES = {
    InvalidError: HTTPStatus.BAD_REQUEST,
    sensorloop.NotFoundError: HTTPStatus.NOT_FOUND,
    sensorloop.ConflictError: HTTPStatus.CONFLICT,
    LimitError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    sensorloop.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    sensorloop.WaitError: HTTPStatus.GATEWAY_TIMEOUT,
}


class AllServices(Collector):
    """Every service's metrics, with its name as the label `service`."""

    def __init__(self, address: str) -> None:
        self._address = address

    def collect(self) -> Iterator[Metric]:
        services = {}
        with suppress(sensorloop.UnavailableError), sensorloop.connect(self._address) as loop:
            services = loop.services()
        up = GaugeMetricFamily("sensorloop_up", "1 for a service that answers.", labels=["service"])
        merged: dict[str, Metric] = {}
        for name in SERVICES:
            text = _scrape(services[name].metrics_port) if name in services else ""
            up.add_metric([name], bool(text))
            for family in text_string_to_metric_families(text):
                samples = [s._replace(labels=s.labels | {"service": name}) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield up
        yield from merged.values()


class _Handler(BaseHTTPRequestHandler):
    timeout = REQUEST_SECONDS

    def __init__(self, address: str, *args: Any) -> None:
        self._address = address
        super().__init__(*args)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

    def _serve(self) -> None:
        path = urlsplit(self.path).path
        try:
            body = self._body()
            if self._is_from_a_web_page():
                self._answer(HTTPStatus.FORBIDDEN, {"error": "requests from web pages are refused"})
            elif self.command == "GET" and path in ("/", "/metrics"):
                registry = prometheus_client.CollectorRegistry()
                registry.register(AllServices(self._address))
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                self._send(HTTPStatus.OK, kind, encode(registry))
            else:
                self._answer(HTTPStatus.OK, rest.answer(self._address, self.command, path, body))
        except Error as error:
            status = STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
            self._answer(status, {"error": str(error)})

    do_GET = do_POST = do_DELETE = do_PUT = do_OPTIONS = _serve

    def _is_from_a_web_page(self) -> bool:
        """A browser says so, or else has been led here by a name that is not this host's."""
        host = self.headers.get("Host", LOOPBACK).lower().rsplit(":", 1)[0]
        return (
            "Origin" in self.headers
            or "Referer" in self.headers
            or self.headers.get("Sec-Fetch-Site", "none") != "none"
            or host not in (LOOPBACK, "localhost")
        )

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not (length.isdecimal() and len(length) < 20):
            raise InvalidError("a body needs a Content-Length")
        if int(length) > MAX_BODY_BYTES:
            raise LimitError(f"a body of {length} bytes is over the limit of {MAX_BODY_BYTES}")
        return self.rfile.read(int(length))

    def _answer(self, status: HTTPStatus, value: object) -> None:
        self._send(status, "application/json", json.dumps(value, indent=2).encode() + b"\n")

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def gateway(settings: Settings) -> Iterator[int]:
    """Serves, and gives the port."""
    check_port(settings.http_port, "--http-port")
    handler = partial(_Handler, settings.address)
    with ThreadingHTTPServer((LOOPBACK, settings.http_port), handler) as server:
        threading.Thread(target=server.serve_forever, name="sensorloop-http", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _scrape(port: int) -> str:
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=SCRAPE_SECONDS)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    return ""
