"""What a client needs to be let in: a bearer token, and the authority that it trusts for TLS."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import grpc

from sensorloop.bus.wire import MAX_MESSAGE_BYTES
from sensorloop.errors import InvalidError, file_errors
from sensorloop.secret import from_environment
from sensorloop.services import CA_VARIABLE, TOKEN_VARIABLE

Options = tuple[tuple[str, int], ...]

MESSAGE_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
CHANNEL_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # A restarted bus is found at once, and a new connection inherits no older one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
)
# How long a call between a client and a service may be silent before it counts as cut.
CALL_SILENCE_SECONDS = 20
_TOKEN = re.compile(r"[!-~]{16,1024}")


def keepalive(silence_seconds: float = CALL_SILENCE_SECONDS) -> Options:
    """Ends the calls of a connection whose other end has vanished, which TCP does not tell."""
    silence_ms = round(silence_seconds * 1000)
    return (
        ("grpc.keepalive_time_ms", silence_ms // 5),
        ("grpc.keepalive_timeout_ms", silence_ms - silence_ms // 5),
        ("grpc.http2.ping_timeout_ms", silence_ms - silence_ms // 5),
        ("grpc.http2.max_pings_without_data", 0),
    )


def checked_token(token: str) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise InvalidError("a token is 16 to 1024 ASCII characters without spaces")
    return token


def read_certificates(path: str | os.PathLike[str]) -> bytes:
    with file_errors(path):
        content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN CERTIFICATE-----" not in content:
        raise InvalidError(f"{path} holds no certificate in PEM form")
    return content


@dataclass(frozen=True)
class Access:
    token: str = field(default="", repr=False)
    authorities: bytes = field(default=b"", repr=False)
    """Certificates in PEM form. With none there is no TLS."""
    server_name: str = ""
    """What the server's certificate has to say, if not the name that is dialled."""

    @classmethod
    def of(cls, token: str | None = None, ca_file: str | os.PathLike[str] | None = None) -> Self:
        """What is None comes from the environment."""
        token = from_environment(TOKEN_VARIABLE) if token is None else token
        ca_file = os.environ.get(CA_VARIABLE) if ca_file is None else ca_file
        return cls(token and checked_token(token), read_certificates(ca_file) if ca_file else b"")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def channel(self, target: str) -> grpc.Channel:
        channel: grpc.Channel = self._open(grpc, target, keepalive())
        return grpc.intercept_channel(channel, _Bearer(self.metadata)) if self.token else channel

    def aio_channel(self, target: str, options: Options = ()) -> "grpc.aio.Channel":
        """Its calls have to be given `metadata`."""
        channel: grpc.aio.Channel = self._open(grpc.aio, target, options)
        return channel

    def _open(self, api: Any, target: str, options: Options) -> Any:
        if not self.authorities:
            return api.insecure_channel(target, (*CHANNEL_OPTIONS, *options))
        named = [("grpc.ssl_target_name_override", self.server_name)] * bool(self.server_name)
        credentials = grpc.ssl_channel_credentials(self.authorities)
        return api.secure_channel(target, credentials, (*CHANNEL_OPTIONS, *options, *named))


class _Details(NamedTuple):
    method: str
    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials work only over TLS, which loopback does without."""

    def __init__(self, metadata: tuple[tuple[str, str], ...]) -> None:
        self._metadata = metadata

    def _call(self, proceed: Callable[..., Any], details: Any, request: Any) -> Any:
        return proceed(_Details(details.method, details.timeout, self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_stream = _call  # type: ignore[assignment]
