import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc

import sensorloop
from sensorloop.bus.access import Access
from sensorloop.bus.wire import MAX_MESSAGE_BYTES
from sensorloop.v1 import osi_pb2, osi_pb2_grpc
from sensorloop_cli import gateway, workstation
from sensorloop_runtime.config import load_settings
from sensorloop_runtime.host import MAX_STREAMS, free_port
from sensorloop_runtime.mirror import Store
from tests.processes import Bus, RedisServer, Up, eventually, failure, program, run, take

TOKEN = "a-token-that-is-long-enough"


def certificate(folder):
    owner = workstation.Owner(os.getuid(), os.getgid())
    workstation.init(folder / "data", folder, owner, "http://127.0.0.1:1", [])
    return folder / "secrets" / "tls.crt"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
    tls = "tls: {cert: secrets/tls.crt, key: secrets/tls.key}"
    with RedisServer() as redis, (folder / "log").open("w") as log:
        config = f"token_file: token\n{tls}\nlog_level: debug\n{redis.config}"
        up = Up(folder, config, token=TOKEN, ca_file=certificate(folder))
        up.stderr, up.folder, up.redis = log, folder, redis
        with up:
            yield up


def ask(up, path, headers, method="GET"):
    context = ssl.create_default_context(cafile=up.access["ca_file"])
    link = http.client.HTTPSConnection(urlsplit(up.metrics_url).netloc, context=context)
    with closing(link):
        link.request(method, path, headers=headers)
        answer = link.getresponse()
        return answer.status, answer.read().decode(), answer.headers


@pytest.mark.parametrize("shared_memory", [True, False])
def test_with_the_token_and_the_certificate_everything_works(guarded, shared_memory):
    name = f"r{shared_memory}"
    with guarded.connect(shared_memory=shared_memory) as loop:
        loop.jobs.create({"name": name, "encode": {"channels": name}})
        loop.recordings.start(name, f"{name}*")
        samples = loop.subscribe(f"{name}/encoded")
        camera = loop.publisher(name, encoding="bgr8", width=320, height=240)
        camera.send(bytes(320 * 240 * 3), time_ns=1)
        assert take(samples, 1)[0].array().shape == (240, 320, 3)
        (own,) = (s for s in loop.channels().subscribers if s.start.client == loop.client)
        assert own.shared_memory == shared_memory
        assert loop.recordings.stop(name).outputs[name].samples == 1
        assert loop.recordings.download(name, guarded.folder / name).is_dir()
        loop.jobs.stop(name, "encoder")


@pytest.mark.parametrize("token", ["", TOKEN[:-1], TOKEN + "x"])
def test_every_method_of_every_service_is_refused_without_the_token(guarded, token):
    pool, access = descriptor_pool.Default(), Access.of(token, guarded.access["ca_file"])
    names = "Bus", "Job", "Metrics", "Encoder", "Osi", "Recorder", "Replay"
    methods = [
        f"/{service.full_name}/{method.name}"
        for name in names
        for service in [pool.FindServiceByName(f"sensorloop.v1.{name}Service")]
        for method in service.methods
    ] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    assert "/sensorloop.v1.BusService/Attach" in methods
    for service in guarded.listed().values():
        with access.channel(f"127.0.0.1:{service.port}") as channel:
            for method in methods:
                with pytest.raises(grpc.RpcError) as refusal:
                    next(channel.stream_stream(method)(iter([b""]), timeout=10))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING


def test_a_client_is_told_what_it_lacks(guarded, bus, tmp_path):
    for options, message in [
        ({"token": ""}, r"a token is needed: set \$SENSORLOOP_TOKEN"),
        ({"token": "x" * 20}, "the token is wrong"),
        ({"token": "has a space in the middle"}, "without spaces"),
        ({"ca_file": ""}, r"if it uses TLS, set \$SENSORLOOP_CA_FILE"),
        ({"ca_file": certificate(tmp_path)}, "not from the trusted CA"),
        ({"ca_file": guarded.config}, "holds no certificate"),
    ]:
        with pytest.raises(sensorloop.Error, match=message):
            guarded.connect(**options)
    with pytest.raises(sensorloop.UnavailableError, match="if it uses no TLS, unset"):
        bus.connect(**guarded.access)
    with pytest.raises(sensorloop.UnavailableError, match=r"does not name \[::ffff:7f00:1]"):
        sensorloop.connect(f"[::ffff:7f00:1]:{guarded.port}", **guarded.access)


def test_commands_take_both_from_the_environment(guarded, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_CA_FILE", str(guarded.access["ca_file"]))
    assert "a token is needed" in failure("status", "--address", guarded.address)
    monkeypatch.setenv("SENSORLOOP_TOKEN_FILE", TOKEN)
    line = failure("status", "--address", guarded.address)
    assert "$SENSORLOOP_TOKEN_FILE: no such file" in line
    assert TOKEN not in line
    monkeypatch.setenv("SENSORLOOP_TOKEN_FILE", str(guarded.folder / "token"))
    assert run("status", "--address", guarded.address).returncode == 0


def test_rest_and_metrics_need_the_token_too(guarded):
    for method, path in ("GET", "/metrics"), ("GET", "/replays"), ("DELETE", "/replay"):
        for headers in {}, {"Authorization": "Bearer \xe9"}, {"Authorization": TOKEN}:
            status, body, answer = ask(guarded, path, headers, method)
            assert (status, answer["WWW-Authenticate"]) == (401, "Bearer")
            assert "token" in json.loads(body)["error"]
    right = {"Authorization": f"bearer {TOKEN}", "Host": "workstation:8080"}
    assert ask(guarded, "/replays", right)[:2] == (200, "[]\n")
    assert 'sensorloop_up{service="osi"} 1.0' in ask(guarded, "/metrics", right)[1]
    assert ask(guarded, "/replays", right | {"Origin": "https://example.test"})[0] == 403


def test_no_secret_reaches_a_log_a_recording_a_metric_or_redis(guarded):
    ask(guarded, f"/replays?token={TOKEN}", {})
    with guarded.connect() as loop:
        loop.recordings.start("all")
        loop.publisher("imu", encoding="raw").send(b"x", time_ns=0)
        guarded.redis.kill()
        eventually(lambda: "cannot be used" in (guarded.folder / "log").read_text())
        guarded.redis.start()
        eventually(lambda: guarded.redis.client.keys("*:jobs:*:recorder"))
        stored = [guarded.redis.client.hgetall(key) for key in guarded.redis.client.keys("*")]
        loop.recordings.stop("all")
    files = [guarded.folder / "log", *filter(os.path.isfile, guarded.data.rglob("*"))]
    assert any(file.suffix == ".rec" for file in files)
    shown = ask(guarded, "/metrics", {"Authorization": f"Bearer {TOKEN}"})[1]
    said = repr([stored, shown, load_settings(guarded.config)]).encode()
    everything = b"".join(file.read_bytes() for file in files) + said
    key = (guarded.folder / "secrets" / "tls.key").read_text().splitlines()[1]
    for secret in TOKEN, RedisServer.password, key:
        assert secret.encode() not in everything


@pytest.mark.parametrize("command", [["up"], ["serve", "osi"], ["serve", "gateway"]])
def test_a_service_refuses_to_listen_beyond_loopback_without_a_token(command):
    line = failure(*command, "--listen", "0.0.0.0", "--port", free_port())
    assert "to listen on 0.0.0.0 takes a token" in line


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("listen: '::'", "takes a token"),
        ("listen: workstation", "listen: value is not a valid IPv4 or IPv6"),
        ("token: sesame", "token: a token is 16 to"),
        ("token_file: sesame", "the file in token_file: no such file"),
        ("redis: redis://:sesame/1@host:1", "redis: it is HOST:PORT"),
        ("redis: http://:sesame@host", "redis: it is HOST:PORT"),
        ("redis: unix://:sesame/1@/socket", "redis: it is HOST:PORT"),
        ("token: #sesame-sesame-sesame", "the token is empty"),
        ("token: &sesame-sesame-sesame", "the token is empty"),
        ("token_file:", "the token is empty"),
        ("token: !sesame-sesame-sesame", "starts with ! needs quotes"),
        ("token: !!int sesame-sesame-sesame", "line 1: the value is no int"),
        ("token: !!bool sesame-sesame-sesame", "line 1: the value is no bool"),
        ("token: !!float sesame-sesame-sesame", "line 1: the value is no float"),
        ("redis_password: !sesame!1", "starts with ! needs quotes"),
        ("redis: host:sesame", "redis: it is HOST:PORT"),
        ("tls: {cert: a, key: b, password: sesame}", "there are cert, key, ca"),
    ],
)
def test_a_mistake_in_a_secret_is_named_and_not_quoted(tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(sensorloop.Error, match=message) as error:
        load_settings(tmp_path / "c.yaml")
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize("option", ["socket_timeout=sesame", "sesame=1"])
def test_a_wrong_option_for_redis_is_one_clear_error(option):
    with pytest.raises(sensorloop.InvalidError, match=r"^redis: an option after the \? is unknown"):
        Store(load_settings(None, redis=f"redis://host?{option}"))


def test_a_certificate_from_an_authority_serves_under_its_own_name(tmp_path):
    def issue(name, *options):
        new = [
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-days",
            "1",
        ]
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"
        command = [program("openssl"), *new, *files, *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    issue("ca")
    issue("own", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "subjectAltName=DNS:localhost")
    for tls, message in [
        ("cert: own.crt, key: ca.key, ca: ca.crt", "ca.key is not the key of"),
        ("cert: own.crt, key: own.key", "name that one in tls.ca"),
        ("cert: ca.crt, key: ca.key", "names no host"),
    ]:
        config = Bus(tmp_path, f"tls: {{{tls}}}").config
        assert message in failure("serve", "bus", "--config", config, "--port", free_port())
    bus = Bus(
        tmp_path, "tls: {cert: own.crt, key: own.key, ca: ca.crt}", ca_file=tmp_path / "ca.crt"
    )
    bus.address = f"localhost:{bus.port}"
    with bus:
        assert list(bus.listed()) == ["bus"]


def test_streams_and_messages_past_their_limits_are_refused_and_the_rest_goes_on(guarded):
    access = Access.of(**guarded.access)
    request = osi_pb2.SenseRequest(rig={"sensors": [{"name": "a"}]}).SerializeToString()
    target = f"127.0.0.1:{guarded.listed()['osi'].port}"
    with ExitStack() as stack:
        channel = stack.enter_context(access.channel(target))
        release = threading.Event()
        stack.callback(release.set)

        def held():
            yield request
            release.wait()

        sense = channel.stream_stream("/sensorloop.v1.OsiService/Sense")
        calls = [sense(held()) for _ in range(MAX_STREAMS)]
        assert all(next(call) == b"" for call in calls)
        with pytest.raises(grpc.RpcError, match=f"{MAX_STREAMS} streams open, its limit"):
            next(sense(held()))
        with guarded.connect() as loop:
            assert loop.jobs.list("osi") == []
    trusting = grpc.ssl_channel_credentials(access.authorities)
    with grpc.secure_channel(target, trusting) as channel:
        frame = osi_pb2.SenseFrameRequest(frame={"ground_truth": bytes(MAX_MESSAGE_BYTES)})
        with pytest.raises(grpc.RpcError, match=f"larger than max .*{MAX_MESSAGE_BYTES}"):
            osi_pb2_grpc.OsiServiceStub(channel).SenseFrame(frame, metadata=access.metadata)


def test_the_gateway_turns_away_connections_past_its_limit(bus, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 2)
    with gateway.gateway(load_settings(None, port=bus.port, http_port=0)) as url:
        address = urlsplit(url).hostname, urlsplit(url).port

        def status():
            with socket.create_connection(address, timeout=10) as link:
                link.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                return link.recv(12)[-3:]

        with socket.create_connection(address), socket.create_connection(address):
            eventually(lambda: status() == b"503")
        eventually(lambda: status() == b"200")
