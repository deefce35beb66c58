"""Who is let in: the bearer token, and the server's side of TLS."""

import hmac
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import grpc
import pydantic

from sensorloop.bus.access import read_certificates
from sensorloop.errors import AccessError, InvalidError, file_errors
from sensorloop.services import TOKEN_VARIABLE
from sensorloop_runtime.status import Context, reported

if TYPE_CHECKING:
    from cryptography import x509

# The first tells no more than the open port does, and probes have no way to send a token. The
# second asks for a proof instead, so that a host need not send the token to find out who is there.
_OPEN_TO_ALL = ("/grpc.health.v1.Health/Check", "/sensorloop.v1.LinkService/Greet")


File = Annotated[Path, pydantic.AfterValidator(Path.expanduser)]


def check_bearer(token: str, authorization: str) -> None:
    """Raises unless the header `authorization` has the token, or there is none to ask for."""
    scheme, _, given = authorization.partition(" ")
    if not token:
        return
    if scheme.lower() != "bearer":
        raise AccessError(
            f"a token is needed: set ${TOKEN_VARIABLE}, or send `authorization: Bearer TOKEN`"
        )
    if not hmac.compare_digest(given.strip().encode(errors="replace"), token.encode()):
        raise AccessError("the token is wrong")


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        try:
            if details.method not in _OPEN_TO_ALL:
                headers = dict(details.invocation_metadata or ())
                check_bearer(self._token, str(headers.get("authorization", "")))
        except AccessError as error:
            return _refusal(error)
        return await continuation(details)


def _refusal(error: AccessError) -> Any:
    """A handler for streams, whatever the method is, since that reads no request."""

    async def refuse(_: AsyncIterator[Any], context: Context) -> None:
        async with reported("refused", context):
            raise error

    return grpc.stream_stream_rpc_method_handler(refuse)


class Tls(pydantic.BaseModel, extra="forbid", frozen=True):
    """Files in PEM form. `ca` is who signed the certificate, unless that signed itself."""

    cert: File
    key: File
    ca: File | None = None

    def http_context(self) -> ssl.SSLContext:
        """Raises if the files cannot serve."""
        read_certificates(self.cert)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with file_errors(self.key):
            try:
                context.load_cert_chain(self.cert, self.key, password="")
            except ssl.SSLError:
                raise InvalidError(
                    f"{self.key} is not the key of {self.cert}, in PEM form and without a password"
                ) from None
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        self.http_context()
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.cert.read_bytes())])

    def authorities(self) -> bytes:
        own = self._certificate()
        if not self.ca and own.issuer != own.subject:
            raise InvalidError(f"{self.cert} is signed by another; name that one in tls.ca")
        return read_certificates(self.ca or self.cert)

    def server_name(self) -> str:
        """One that the certificate has. Services call each other by address, which it may lack."""
        from cryptography import x509

        try:
            names = self._certificate().extensions.get_extension_for_class(
                x509.SubjectAlternativeName
            )
            hosts = [
                name.replace("*", "any") for name in names.value.get_values_for_type(x509.DNSName)
            ]
            return str([*hosts, *names.value.get_values_for_type(x509.IPAddress)][0])
        except (x509.ExtensionNotFound, IndexError):
            raise InvalidError(f"{self.cert} names no host in its subjectAltName") from None

    def _certificate(self) -> "x509.Certificate":
        # Not at the top: it would cost each start of a service that has no TLS.
        from cryptography import x509

        content = read_certificates(self.cert)
        try:
            return x509.load_pem_x509_certificate(content)
        except ValueError:
            raise InvalidError(f"{self.cert} holds a damaged certificate") from None
