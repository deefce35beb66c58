import secrets

import numpy as np
import pytest

from sensorloop import Writer, layouts
from tests.processes import Up
from tests.replay.playing import MS, POINTS


@pytest.fixture(scope="session")
def up(tmp_path_factory):
    """One set of services for all files here."""
    with Up(tmp_path_factory.mktemp("up")) as running:
        yield running


@pytest.fixture
def write(up):
    """Opens a writer in the data folder. Its `path` is what a replay takes."""
    return lambda **options: Writer(up.data / f"{secrets.token_hex(4)}.rec", **options)


@pytest.fixture(scope="session")
def drive(up):
    """One second, from 100 s on: IMU at 200 Hz, a camera at 20, lidar at 10, a calibration."""
    with Writer(up.data / "second.rec") as out:
        out.channel("calibration", encoding="raw", latched=True).send(b"K", time_ns=0)
        imu = out.channel("imu", encoding="raw")
        camera = out.channel("cam0", encoding="mono8", width=4, height=2)
        lidar = out.channel("lidar0", encoding="struct", dtype=POINTS.dtype, kind="lidar")
        for n in range(200):
            time_ns = (100_000 + 5 * n) * MS
            imu.send(b"%03d" % n, time_ns=time_ns)
            if n % 10 == 0:
                camera.send(bytes([n // 10 + 1]) * 8, time_ns=time_ns + MS)
            if n % 20 == 0:
                lidar.send(POINTS, time_ns=time_ns + 2 * MS)
    return "second.rec"


@pytest.fixture(scope="session")
def two_clocks(up):
    """400 ms of two IMUs at 1 kHz, which arrive in turns. One's clock is 30 ms behind."""
    with Writer(up.data / "clocks.rec") as out:
        out.relate_clock("gps", 0, 0)
        out.relate_clock("ptp", 10**12, 0)
        imus = [
            (out.channel(name, encoding="struct", dtype=layouts.IMU, clock=clock), zero_ns)
            for name, clock, zero_ns in (("ahead", "gps", 30 * MS), ("behind", "ptp", 10**12))
        ]
        for n in range(400):
            for imu, zero_ns in imus:
                imu.send(np.zeros(1, layouts.IMU), time_ns=zero_ns + n * MS)
    return "clocks.rec"
