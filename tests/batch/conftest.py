import json
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

from sensorloop import Writer, layouts
from tests.processes import run


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STRAYS", str(strays := tmp_path / "strays"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("loopback_only")), os.pathsep)
    yield
    assert not strays.exists(), strays.read_text()


def drive(path, count=20, braking=0.0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    readings = np.zeros(count, layouts.IMU)
    readings["accel"] = np.random.default_rng(count).normal(size=(count, 3)) / 10
    readings["accel"][5:8, 0] -= braking
    with Writer(path, overwrite=True) as out:
        imu = out.channel("imu", encoding="struct", dtype=layouts.IMU, clock="simulation")
        imu.send_many(readings, times_ns=np.arange(count) * 10**7)
    return Path(path)


def write(path, text):
    Path(path).write_text(textwrap.dedent(text))
    return Path(path)


def batch(*arguments):
    """Runs pipeline.yaml into out/. Gives the rows by their names."""
    result = run("batch", "pipeline.yaml", *arguments, "-o", "out", "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    assert "Traceback" not in result.stderr
    assert report == json.loads(Path("out/results.json").read_text())
    return {row["name"]: row for row in report["inputs"]}
