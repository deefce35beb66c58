import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import sensorloop
from sensorloop.job import service_of
from tests.processes import Bus, RedisServer, Up

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use a real GPU: NVENC, NVDEC and CUDA")


def pytest_sessionstart(session):
    """Compiles the kernels once, or each worker and each service would do so by itself."""
    if not hasattr(session.config, "workerinput"):
        from sensorloop_osi.warm_up import warm_up

        warm_up()


@pytest.fixture(autouse=True)
def _private_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("SENSORLOOP_DATA", str(tmp_path / "default-data"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("SENSORLOOP_TEST_DATA")
    if not folder:
        pytest.skip("SENSORLOOP_TEST_DATA does not name a folder of real recordings")
    return Path(folder).resolve()


@pytest.fixture
def redis_server():
    with RedisServer() as running:
        yield running


@pytest.fixture(scope="module")
def bus(tmp_path_factory):
    with Bus(tmp_path_factory.mktemp("bus")) as running:
        yield running


@pytest.fixture
def own_bus(tmp_path):
    """For a test that kills the bus or fills it. It has 64 MiB of shared memory."""
    with Bus(tmp_path, shared_memory_mib=64) as running:
        yield running


@pytest.fixture(params=[True, False], ids=["shared", "inline"])
def shared_memory(request):
    return request.param


@pytest.fixture
def loop(bus, shared_memory):
    """A connection by each transport in turn."""
    with sensorloop.connect(bus.address, shared_memory=shared_memory) as connection:
        yield connection


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("up")) as running:
        yield running


@pytest.fixture
def cluster(up):
    """A connection to all services, which leaves no job running."""
    with sensorloop.connect(up.address) as connection:
        yield connection
        for status in connection.jobs.list():
            connection.jobs.stop(status.job.name, service_of(status.job))
