"""The port that viewers connect to.

Any web page can open a WebSocket to this host, and foxglove-sdk lets all in. Browsers do say which
page asks. So the library listens where no page will find it, and this passes on those that may.
"""

import http.client
import re
import secrets
import select
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from io import BytesIO

from sensorloop.errors import ConflictError

HOST = "127.0.0.1"
VIEWERS = ("https://app.foxglove.dev", "https://lichtblick-suite.github.io")
MAX_CLIENTS, MAX_REQUEST_BYTES = 32, 16 << 10
# A viewer that takes nothing for so long is dropped. It connects again by itself.
STALL_SECONDS = 5.0
BEHIND_SECONDS = 0.5

# Desktop apps, and pages that this host serves. Any page can make itself "null".
_LOCAL = re.compile(r"(file|package)://.*|https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
# Older viewers know the protocol only by a name that the library refuses.
_PROTOCOL, _OLD_NAME = b"foxglove.sdk.v1", b"foxglove.websocket.v1"
_CHUNK_BYTES = 1 << 20


def hidden_host() -> str:
    """One of the 16 million addresses of loopback, which with a port are too many to try."""
    return "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))


class Gate(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, port: int, origins: Collection[str], note: Callable[[str], None]) -> None:
        """`origins` are allowed besides the usual viewers."""
        try:
            super().__init__((HOST, port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise ConflictError(f"cannot listen on port {port}: {error.strerror}") from None
        self._origins = {*VIEWERS, *(origin.lower().rstrip("/") for origin in origins)}
        self._note, self._room = note, threading.Semaphore(MAX_CLIENTS)
        self._library = HOST, 0
        self.requests_wait = threading.Lock()
        """While it is held, nothing that a viewer says reaches the library."""
        # For each viewer that something waits for, since when.
        self._waiting: dict[socket.socket, float] = {}

    def open_to(self, host: str, port: int) -> None:
        self._library = host, port
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def behind(self) -> bool:
        """Whether a viewer takes messages more slowly than they come."""
        since = list(self._waiting.values())
        return bool(since) and time.monotonic() - min(since) > BEHIND_SECONDS

    def finish_request(self, viewer: socket.socket, _: object) -> None:  # type: ignore[override]
        if not self._room.acquire(blocking=False):
            return
        try:
            with suppress(OSError, http.client.HTTPException):
                viewer.settimeout(STALL_SECONDS)
                if (request := _head_from(viewer)) and self._allows(request):
                    with socket.create_connection(self._library, STALL_SECONDS) as library:
                        _introduce(viewer, library, request)
                        self._relay(viewer, library)
                else:
                    viewer.sendall(_REFUSAL)
        finally:
            self._waiting.pop(viewer, None)
            self._room.release()

    def _allows(self, request: bytes) -> bool:
        headers = http.client.parse_headers(BytesIO(request.partition(b"\r\n")[2]))
        # A program that is no browser sends none.
        for origin in map(str.lower, headers.get_all("Origin", [])):
            if origin not in self._origins and not _LOCAL.fullmatch(origin):
                self._note(f"refused a page from {origin:.200}; --allow-origin lets one in")
                return False
        return True

    def _relay(self, viewer: socket.socket, library: socket.socket) -> None:
        for end in viewer, library:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        while True:
            if not (ready := select.select([viewer, library], [], [], 0)[0]):
                self._waiting.pop(viewer, None)
                ready = select.select([viewer, library], [], [])[0]
            self._waiting.setdefault(viewer, time.monotonic())
            for source in ready:
                if not (size := source.recv_into(buffer)):
                    return
                if source is library:
                    viewer.sendall(buffer[:size])
                    continue
                with self.requests_wait:
                    library.sendall(buffer[:size])


def _head_from(peer: socket.socket) -> bytes | None:
    """An HTTP request or answer, and whatever came with it."""
    head = b""
    while b"\r\n\r\n" not in head:
        if len(head) > MAX_REQUEST_BYTES or not (more := peer.recv(MAX_REQUEST_BYTES)):
            return None
        head += more
    return head


def _introduce(viewer: socket.socket, library: socket.socket, request: bytes) -> None:
    if _PROTOCOL in request:
        library.sendall(request)
        return
    library.sendall(request.replace(_OLD_NAME, _PROTOCOL))
    viewer.sendall((_head_from(library) or _REFUSAL).replace(_PROTOCOL, _OLD_NAME, 1))
