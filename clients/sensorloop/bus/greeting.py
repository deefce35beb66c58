"""How a host shows that it has the token, before it is sent the token.

An address in Redis proves nothing: anyone may have written it, or been given it since.
"""

import hmac
import secrets
import time

from sensorloop.address import host_and_port
from sensorloop.errors import AccessError
from sensorloop.v1.bus_pb2 import Service
from sensorloop.v1.link_pb2 import GreetRequest, GreetResponse

GREET_SECONDS = 1.5


def address_of(bus: Service) -> str:
    address = f"{bus.address}:{bus.port}"
    host_and_port(address, f"the address of the host {bus.host}")
    return address


def challenge(token: str, bus: Service) -> GreetRequest:
    nonce = secrets.token_bytes(32)
    return GreetRequest(nonce=nonce, proof=_proof(token, "caller", bus, nonce))


def answer(token: str, own: Service, request: GreetRequest) -> GreetResponse:
    if not hmac.compare_digest(request.proof, _proof(token, "caller", own, request.nonce)):
        raise AccessError("what answers at its address has another token, or is another host")
    return GreetResponse(proof=_proof(token, "callee", own, request.nonce), time_ns=time.time_ns())


def check(token: str, bus: Service, request: GreetRequest, response: GreetResponse) -> None:
    if not hmac.compare_digest(response.proof, _proof(token, "callee", bus, request.nonce)):
        raise AccessError("what answers at its address does not know the token")


def _proof(token: str, role: str, callee: Service, nonce: bytes) -> bytes:
    """It names the address, so nobody elsewhere can pass a challenge on to the real host."""
    text = f"{role}\0{callee.host}\0{address_of(callee)}\0".encode()
    return hmac.digest(token.encode(), text + nonce, "sha256")
