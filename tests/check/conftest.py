import textwrap

import numpy as np
import pytest
import yaml

import sensorloop
from sensorloop_cli.check import cases
from sensorloop_cli.private import PrivateServices

MS = 1_000_000
RANGE = np.dtype([("metres", "<f8")])
# Brakes below 10 m, which the drive reaches at 1.05 s. BEFORE and EACH are a test's own lines.
ALGORITHM = """\
import os, sys, time
import numpy as np
import sensorloop
with sensorloop.connect() as loop:
    samples = loop.subscribe("range")
    plan = loop.publisher("plan", encoding="struct", dtype=[("brake", "<f8")])
    {before}
    for sample in samples:
        {each}
        brake = float(sample.array()["metres"][0] < 10)
        plan.send(np.array([(brake,)], [("brake", "<f8")]), sample.time_ns)
"""


@pytest.fixture(scope="module")
def services():
    with PrivateServices() as private:
        yield private


@pytest.fixture
def drive(tmp_path):
    """Two seconds at 20 Hz, from 20 m to 0.5 m, on a clock that does not start at 0."""
    with sensorloop.Writer(tmp_path / "drive.rec") as out:
        ranges = out.channel("range", encoding="struct", dtype=RANGE, clock="gps")
        out.relate_clock("gps", 10**15, 10**18)
        ranges.send_many(
            (20 - np.arange(40) / 2).view(RANGE)[:, None], 10**15 + np.arange(40) * 50 * MS
        )
        out.place_mark("near", {}, place=("gps", 10**15 + 1050 * MS))
    return tmp_path / "drive.rec"


@pytest.fixture
def write_case(tmp_path, drive):
    def write(text="", before="", each="", **fields):
        (tmp_path / "algorithm.py").write_text(ALGORITHM.format(before=before, each=each))
        usual = {"recording": drive.name, "command": "python algorithm.py"}
        fields = usual | (yaml.safe_load(textwrap.dedent(text)) or {}) | fields
        (tmp_path / "case.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
        return tmp_path / "case.yaml"

    return write


@pytest.fixture
def check(write_case, services):
    def run(*arguments, keep=None, **fields):
        return cases.check(write_case(*arguments, **fields), services, keep=keep)

    return run
