"""The HTTP port: REST, and one Prometheus target for all services."""

import json
import logging
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

import sensorloop
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop_cli import rest
from sensorloop_cli.metrics import AllServices
from sensorloop_runtime.config import LOOPBACK, Settings
from sensorloop_runtime.guard import check_bearer
from sensorloop_runtime.host import check_port, family_of

log = logging.getLogger(__name__)

REQUEST_SECONDS = 10.0
MAX_BODY_BYTES = 1 << 20
MAX_CONNECTIONS = 128
_FULL = (
    b"HTTP/1.0 503 Service Unavailable\r\nContent-Type: application/json\r\n\r\n"
    b'{"error": "the gateway has %d connections open, its limit"}\n' % MAX_CONNECTIONS
)
STATUSES = {
    sensorloop.AccessError: HTTPStatus.UNAUTHORIZED,
    InvalidError: HTTPStatus.BAD_REQUEST,
    sensorloop.NotFoundError: HTTPStatus.NOT_FOUND,
    sensorloop.ConflictError: HTTPStatus.CONFLICT,
    LimitError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    sensorloop.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    sensorloop.WaitError: HTTPStatus.GATEWAY_TIMEOUT,
}


class _Server(ThreadingHTTPServer):
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, settings: Settings) -> None:
        self.settings, host = settings, str(settings.listen)
        self.address_family = family_of(host)
        self._tls = settings.tls and settings.tls.http_context()
        self._room = threading.BoundedSemaphore(MAX_CONNECTIONS)
        super().__init__((host, settings.http_port), _Handler)

    def server_bind(self) -> None:
        """Without the base's look-up of its own name, which can wait for a name server."""
        TCPServer.server_bind(self)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """On the connection's own thread, where a slow handshake holds up nobody else."""
        if not self._room.acquire(blocking=False):
            if not self._tls:
                request.sendall(_FULL)
            return
        try:
            request.settimeout(REQUEST_SECONDS)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as own:
                super().finish_request(own, client_address)
        finally:
            self._room.release()

    def handle_error(
        self, request: socket.socket | tuple[bytes, socket.socket], client_address: Any
    ) -> None:
        error = sys.exception()
        level = logging.DEBUG if isinstance(error, OSError) else logging.ERROR
        log.log(level, "a request failed: %r", error)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: a request's line can hold whatever a user has put there, a token too."""

    def _serve(self) -> None:
        path, settings = urlsplit(self.path).path, self.server.settings
        try:
            body = self._body()
            check_bearer(settings.token.get_secret_value(), self.headers.get("Authorization", ""))
            if self._is_from_a_web_page():
                self._answer(HTTPStatus.FORBIDDEN, {"error": "requests from web pages are refused"})
            elif self.command == "GET" and path in ("/", "/metrics"):
                page = generate_latest(AllServices(settings.connect))
                self._send(HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, page)
            else:
                self._answer(HTTPStatus.OK, rest.answer(settings, self.command, path, body))
        except Error as error:
            status = STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
            self._answer(status, {"error": str(error)})

    do_GET = do_POST = do_DELETE = do_PUT = do_OPTIONS = _serve

    def _is_from_a_web_page(self) -> bool:
        """A browser says so, or else has been led here by a name that is not this host's.

        With a token any name will do, since a page that was led here has none to send.
        """
        settings = self.server.settings
        host = self.headers.get("Host", LOOPBACK).lower().rsplit(":", 1)[0]
        return (
            "Origin" in self.headers
            or "Referer" in self.headers
            or self.headers.get("Sec-Fetch-Site", "none") != "none"
            or not (settings.token or host in (settings.bound_host, LOOPBACK, "localhost"))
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
            if status == HTTPStatus.UNAUTHORIZED:
                self.send_header("WWW-Authenticate", "Bearer")
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def gateway(settings: Settings) -> Iterator[str]:
    """Serves, and gives its URL."""
    check_port(settings.http_port, "--http-port", str(settings.listen))
    with _Server(settings) as server:
        threading.Thread(target=server.serve_forever, name="sensorloop-http", daemon=True).start()
        try:
            yield f"http{'s' * bool(settings.tls)}://{settings.own_host}:{server.server_address[1]}"
        finally:
            server.shutdown()
