"""The whole soak, on services that are made to fail. CI runs one that has to pass."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LIGHT = "--size", "320x240", "--cameras", "2", "--lidar-points", "1000", "--can-hz", "100"
CONFIG = """
jobs:
  - name: own
    sense: {channel: truth, rig: {sensors: [{name: own, model: "model.py:Model"}]}}
"""
MODEL = """
import mmap, os, threading, time
from osi3.osi_sensordata_pb2 import SensorData

class Model:
    def __init__(self, sensor):
        self.kept, self.frames = [], 0

    def sense(self, view):
        self.frames += 1
        {}
        return SensorData()

    def leak(self):
        self.kept += b"x" * 8_000_000, os.dup(2), mmap.mmap(-1, 8_000_000)
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
"""


def soak(folder, each_frame):
    (folder / "data/models").mkdir(parents=True)
    (folder / "data/models/model.py").write_text(MODEL.format(each_frame))
    (folder / "config.yaml").write_text(CONFIG)
    options = *LIGHT, "--config", folder / "config.yaml", "--out", folder, "--json"
    command = [sys.executable, "-m", "benchmarks.soak", "1s", *options]
    result = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 1, result.stderr
    return json.loads(result.stdout)


def test_a_service_that_leaks_fails_it_for_each_thing_that_grows(tmp_path):
    report = soak(tmp_path, "if self.frames % 15 == 0: self.leak()")
    assert {failure.partition(" grew")[0] for failure in report["failures"]} == {
        f"osi: {what}" for what in ("memory MB", "descriptors", "threads", "shared memory MB")
    }
    imu = report["channels"]["imu"]
    assert imu["sent"] == imu["witness"] == imu["recorded"] > 1000
    assert len((tmp_path / "rounds.jsonl").read_text().splitlines()) == report["rounds"] == 4


def test_a_service_that_dies_fails_it(tmp_path):
    report = soak(tmp_path, "if self.frames == 40: os._exit(1)")
    (failure,) = report["failures"]
    assert "osi" in failure or "truth/radar" in failure
