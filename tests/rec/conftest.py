import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "drive.rec"


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    for name in "SENSORLOOP_KEY", "SENSORLOOP_KEY_FILE":
        monkeypatch.delenv(name, raising=False)
