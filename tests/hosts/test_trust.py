"""Whom a host sends the token to, which names it shares, and life without Redis."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import sensorloop
from sensorloop.v1.bus_pb2 import Service
from sensorloop.v1.link_pb2 import GreetResponse
from sensorloop_runtime.config import load_settings
from tests.hosts.cluster import TOKEN, host, linked, links, listed
from tests.processes import eventually, take
from tests.services.test_access import certificate


class Stranger(grpc.GenericRpcHandler):
    """Answers every call as a bus answers a greeting, and keeps all that it is sent."""

    def __init__(self):
        self.heard = []

    def service(self, details):
        def answer(request, _):
            self.heard.append((details.method, repr(details.invocation_metadata) + repr(request)))
            return GreetResponse(proof=bytes(32)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(answer)


@pytest.mark.slow
def test_the_token_goes_to_no_address_that_cannot_show_it(redis_server, tmp_path):
    server = grpc.server(ThreadPoolExecutor(2), [stranger := Stranger()])
    lease = Service(
        name="bus", host="x:1", address="127.0.0.1", port=server.add_insecure_port("127.0.0.1:0")
    )
    server.start()
    redis_server.client.hset("sensorloop:service:x:1:bus", "bus", lease.SerializeToString())
    with host(tmp_path, "a", redis_server) as a, host(tmp_path, "b", redis_server, token=TOKEN * 2):
        eventually(lambda: "has another token" in links(a).get("b", ""))
        eventually(lambda: "does not know the token" in links(a).get("x", ""))
        with a.connect() as loop, pytest.raises(sensorloop.UnavailableError, match="x:1 is away"):
            loop.on("x")
    server.stop(0).wait()
    assert {method for method, _ in stranger.heard} == {"/sensorloop.v1.LinkService/Greet"}
    assert TOKEN not in str(stranger.heard)


@pytest.mark.slow
def test_with_tls_and_without_redis_shared_channels_flow_and_others_stay(redis_server, tmp_path):
    crt = certificate(tmp_path)
    config = f"tls: {{cert: {crt}, key: {crt.with_suffix('.key')}}}\n"
    a = host(tmp_path, "a", redis_server, config, ca_file=crt)
    b = host(tmp_path, "b", redis_server, f"{config}shared_channels: public/*", ca_file=crt)
    with a, b, a.connect() as here:
        linked(a, b)
        redis_server.kill()
        with here.on("b") as there:
            samples, far = here.subscribe("*"), there.subscribe("imu")
            for loop, word in (there, b"there"), (here, b"here"):
                loop.publisher("imu", encoding="raw").send(word, 1)
            there.publisher("public/x", encoding="raw").send(b"x", 1)
            assert sorted(bytes(s.payload) for s in take(samples, 2)) == [b"here", b"x"]
            assert take(far, 1)[0].payload == b"there"
            assert not far.wait(0.1)
            assert not listed(here, "imu").rivals
        b.kill()
        b.start()
        with b.connect() as there:
            eventually(lambda: links(a) == {"b": ""})
            there.publisher("public/y", encoding="raw").send(b"y", 1)
            assert take(samples, 1)[0].payload == b"y"


def test_the_advertised_address_has_no_port():
    assert load_settings(None, advertise=" fd00::1 ").advertise == "[fd00::1]"
    with pytest.raises(sensorloop.InvalidError, match=r"advertise: .* without a port"):
        load_settings(None, advertise="rig7:50051")
