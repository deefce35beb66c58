"""Docker's engine is a stand-in here, which the real `docker` package talks to."""

import json
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest

from sensorloop.services import PORTS
from sensorloop_cli.doctor import containers, gpu, services
from sensorloop_cli.doctor.finding import Patient
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port
from tests.encoder.conftest import nvc, real_gpu  # noqa: F401
from tests.processes import Bus, eventually, run

CARD = {"sys/bus/pci/devices/1/vendor": "0x10de", "sys/bus/pci/devices/1/class": "0x030000"}
DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.10"}
HEALTHY = {"Status": "running", "Health": {"Status": "healthy"}}


def patient(root, files=(), loop=None, **settings):
    for name, text in dict(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Patient(Settings(**settings), root=root, loop=loop)


def verdicts(findings):
    findings = list(findings)
    assert all(bool(finding.cure) == (finding.verdict != "ok") for finding in findings)
    return [f"{finding.verdict}: {finding.detail}" for finding in findings]


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    info = {"ServerVersion": "28.1", "OperatingSystem": "Debian", "Runtimes": {"nvidia": {}}}
    states = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            match url.path.split("/")[1:]:
                case ["version"]:
                    answer = {"ApiVersion": "1.47"}
                case [_, "info"]:
                    answer = info
                case [_, "containers", "json"]:
                    asked = json.loads(parse_qs(url.query)["filters"][0])
                    ours = asked == {"label": ["com.docker.compose.project=sensorloop"]}
                    answer = [{"Id": name} for name in states if ours]
                case [_, "containers", name, "json"]:
                    labels = {"Labels": {"com.docker.compose.service": name}}
                    answer = {
                        "Id": name,
                        "Name": f"/x-{name}",
                        "Config": labels,
                        "State": states[name],
                    }
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())

    path = tmp_path_factory.mktemp("d") / "s"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    monkeypatch.setenv("PATH", "")
    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield info, states
        server.shutdown()


def test_the_engine_its_runtime_and_each_container_are_checked(engine, tmp_path):
    info, states = engine
    host = patient(tmp_path, DRIVER)
    assert verdicts(containers.docker(host))[2] == "advice: none runs"
    states |= {"bus": HEALTHY, "init": {"Status": "exited", "ExitCode": 0}}
    assert verdicts(containers.docker(host)) == [
        "ok: engine 28.1 on Debian",
        "ok: containers can have the GPU",
        "ok: 1 run, and none is unhealthy",
    ]
    info |= {"OperatingSystem": "Docker Desktop", "Runtimes": {"runc": {}}}
    states |= {
        "encoder": {"Status": "created", "Error": "could not select device driver"},
        "osi": {"Status": "running", "Health": {"Status": "unhealthy"}},
        "recorder": {"Status": "exited", "ExitCode": 137, "OOMKilled": True},
        "redis": {"Status": "restarting"},
        "replay": {"Status": "exited", "ExitCode": 0},
    }
    assert verdicts(containers.docker(host)) == [
        "problem: engine 28.1 on Docker Desktop has a network of its own",
        "problem: containers cannot have the GPU",
        "problem: encoder is created: could not select device driver",
        "problem: osi is unhealthy",
        "problem: recorder has run out of memory",
        "problem: redis is restarting",
        "problem: replay has ended with status 0",
    ]


def test_a_host_without_docker_gets_advice(tmp_path):
    assert verdicts(containers.docker(patient(tmp_path))) == ["advice: no engine answers"]


def test_a_card_without_its_driver_is_a_problem_and_no_card_is_none(tmp_path):
    def found(files):
        host = patient(tmp_path, files, encoder={"gpus": []})
        return verdicts(gpu.driver(host))[0]

    assert found({}).startswith("advice: no NVIDIA GPU")
    assert found(CARD) == "problem: there is an NVIDIA GPU, and no driver is loaded"
    assert found(DRIVER) == "ok: NVIDIA 570.86.10"


def test_nvenc_is_probed_by_encoding(nvc, tmp_path):  # noqa: F811
    assert verdicts(gpu.nvenc(patient(tmp_path, CARD, encoder={"gpus": [0]}))) == [
        "ok: this program has encoded a test pattern on GPU 0"
    ]
    (finding,) = gpu.nvenc(patient(tmp_path, encoder={"gpus": []}))
    assert (finding.verdict, "capability `video`" in finding.cure) == ("problem", True)


def test_a_port_in_use_is_named_with_the_variable_that_moves_it(tmp_path, monkeypatch):
    for _, variable in PORTS.values():
        monkeypatch.setenv(variable, str(free_port()))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            "are free"
            in verdicts(services.ports(patient(tmp_path, port=free_port(), http_port=0)))[0]
        )
        monkeypatch.setenv("SENSORLOOP_GRAFANA_PORT", str(port))
        bus, grafana = services.ports(patient(tmp_path, port=port, http_port=0))
    assert verdicts([bus, grafana]) == [
        f"problem: {port}, for bus, is in use",
        f"advice: {port}, for grafana, is in use",
    ]
    assert "SENSORLOOP_GRAFANA_PORT" in grafana.cure


def test_shared_memory_has_to_be_in_reach_and_to_fit(tmp_path, loop, shared_memory):
    plenty, little = ({"proc/meminfo": f"MemAvailable:  {kb} kB"} for kb in (9_000_000, 9_000))
    (found,) = verdicts(services.shared_memory(patient(tmp_path, plenty, loop)))
    assert found.startswith("ok: in reach" if shared_memory else "advice: not in reach")
    assert verdicts(services.shared_memory(patient(tmp_path, little))) == [
        "problem: the pool can grow by 2.1 GB, and 9.2 MB is available"
    ]


def test_redis_is_asked_directly_or_through_a_running_bus(redis_server, tmp_path):
    def check(loop=None, password=redis_server.password):
        settings = {"redis": f"127.0.0.1:{redis_server.port}", "redis_password": password}
        return verdicts(services.redis(patient(tmp_path, loop=loop, **settings)))[0]

    assert check().startswith("ok: it answers")
    assert check(password="wrong").startswith("problem: Redis at")
    with Bus(tmp_path, redis_server.config) as bus, bus.connect() as loop:
        eventually(lambda: check(loop).startswith("ok: the bus reaches it"))
        redis_server.kill()
        eventually(lambda: check(loop).startswith("problem: the bus cannot use it"))
        result = run("doctor", "--seconds", 0, "--address", bus.address)
    assert result.returncode == 1
    assert "services, Redis" in result.stderr
    assert "cure: read the log: `docker compose logs replay`" in result.stdout
