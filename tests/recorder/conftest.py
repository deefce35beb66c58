import pytest

import sensorloop
from tests.recorder.service import KEY, Service


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    for name in "SENSORLOOP_KEY", "SENSORLOOP_KEY_FILE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def service(bus, tmp_path_factory):
    """A recorder that has a key."""
    with Service(bus, tmp_path_factory.mktemp("recorder"), SENSORLOOP_KEY=KEY.hex()) as running:
        yield running


@pytest.fixture
def client(bus):
    with sensorloop.connect(bus.address) as connection:
        yield connection
