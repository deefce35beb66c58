import json
import time

import cv2
import numpy as np
import pytest

from sensorloop import Flag, Writer
from sensorloop.probe.timeline import FAULT
from tests.processes import COMMAND, eventually, failure, run, started

WINDOW = {"start_s": 1, "end_s": 2}
# Each on a channel of its own, so that one replay shows them all.
FAULTS = {
    "rear/depth/encoded": ({"type": "delay", "delay_us": 5000}, {"clock-mismatch"}),
    "truth/rear": (
        {"type": "delay", "delay_us": 50_000, "jitter_us": 900, **WINDOW},
        {"clock-mismatch"},
    ),
    "rear/labels/encoded": ({"type": "jitter", "jitter_us": 4000}, {"clock-mismatch"}),
    "front/labels/encoded": ({"type": "clock_offset", "offset_us": 3000}, {"clock-mismatch"}),
    "front/depth/encoded": ({"type": "clock_drift", "drift_ppm": 500}, {"drift"}),
    "can": ({"type": "drop", "probability": 0.05}, {"gap"}),
    "rear/image/encoded": ({"type": "outage", **WINDOW}, {"gap"}),
    "front/image/encoded": ({"type": "freeze", **WINDOW}, {"repeated"}),
    "imu": ({"type": "freeze", "probability": 0.1}, {"repeated"}),
    "lidar": ({"type": "freeze", **WINDOW}, {"repeated"}),
    "gnss": ({"type": "duplicate", **WINDOW}, {"sequence-reused"}),
    "truth/front": ({"type": "reorder", "probability": 0.2}, {"backwards"}),
}


@pytest.mark.slow
def test_the_demo_is_sound_and_each_fault_of_a_replay_is_found(cluster, up):
    assert run("demo", "--seconds", 3, "--out", up.data).returncode == 0
    result = run("probe", up.data / "demo.rec")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "no findings")

    def kinds(name, **options):
        cluster.recordings.start(name)
        cluster.replays.start("demo.rec", **options).wait(60)
        cluster.recordings.stop(name)
        found = {}
        for finding in json.loads(run("probe", name, "--json", "--address", up.address).stdout)[
            "findings"
        ]:
            found.setdefault(finding["channel"], set()).add(finding["kind"])
        return found

    assert kinds("clean", rate=2) == {}
    faults = [{"channel": name, **fault} for name, (fault, _) in FAULTS.items()]
    assert kinds("faulty", faults=faults) == {name: kinds for name, (_, kinds) in FAULTS.items()}


@pytest.fixture
def spoilt(tmp_path):
    with Writer(tmp_path / "x.rec") as out:
        imu = out.channel("imu", encoding="raw", rate_hz=100)
        for n in [*range(50), *range(60, 100)]:
            imu.send(b"x", n * 10**7, flags=Flag.INVALID * (n == 3))
        out.channel("silent", encoding="raw")
    return tmp_path / "x.rec"


def test_it_exits_1_on_a_finding_with_a_table_json_and_a_picture(spoilt, tmp_path):
    picture = tmp_path / "t.png"
    result = run("probe", spoilt, "--json", "--timeline", picture)
    assert (result.returncode, result.stderr) == (
        1,
        "error: the timing cannot be trusted: gap, invalid\n",
    )
    rows = [
        [f[key] for key in ("channel", "kind", "count", "first_ns")]
        for f in json.loads(result.stdout)["findings"]
    ]
    assert rows == [["imu", "gap", 1, 600_000_000], ["imu", "invalid", 1, 30_000_000]]
    marks = np.flatnonzero((cv2.imread(str(picture))[:, 330:] == FAULT).all(axis=2).any(axis=0))
    assert (marks[[0, -3]] / 1022).tolist() == pytest.approx([3 / 99, 60 / 99], abs=0.002)
    assert "--force" in failure("probe", spoilt, "--timeline", picture)
    result = run("probe", spoilt, "--ignore", "gap,Invalid")
    assert (result.returncode, result.stdout.splitlines()[1].split()[:3]) == (
        0,
        ["imu", "90", "89.9"],
    )


def test_a_channel_without_samples_does_not_pass(spoilt):
    assert "no sample on a channel that matches silent" in failure(
        "probe", spoilt, "--channel", "silent"
    )


def test_live_channels_have_their_latency_from_measurement_to_receipt(bus):
    with bus.connect() as loop:
        imu = loop.publisher("imu", encoding="raw", rate_hz=200)
        with started(
            COMMAND, "probe", "--json", "--seconds", 100, "--address", bus.address
        ) as probing:
            eventually(lambda: loop.channels().subscribers)
            start_ns = time.time_ns() - 30 * 10**6
            for n in range(40):
                time.sleep(max(0, start_ns + (30 + 5 * n) * 10**6 - time.time_ns()) / 1e9)
                imu.send(n.to_bytes(8), start_ns + n * 5 * 10**6, missed=2 * (n == 9))
            imu.close()
            eventually(lambda: not loop.channels().subscribers[0].backlog_bytes)
            probing.terminate()
            report = json.loads(probing.communicate()[0])
    (row,) = report["channels"]
    assert (row["samples"], row["distinct_hz"], row["latency_beside"]) == (40, 200, "host")
    assert row["latency_ms"]["p50"] >= 30
    assert row["receipt_ms"]["p50"] > 0
    assert [(f["kind"], f["count"]) for f in report["findings"]] == [("gap", 1)]


@pytest.mark.slow
def test_sensors_that_rest_in_a_real_trace_and_a_real_drive_give_no_finding(real_data, tmp_path):
    trace = real_data / "osi" / "esmini_gt_parking_demo.osi.xz"
    assert run("demo", "--osi", trace, "--seconds", 8, "--out", tmp_path).returncode == 0
    assert run("import", real_data / "comma2k19_rav4", "-o", tmp_path / "real.rec").returncode == 0
    for name in "demo.rec", "real.rec":
        result = run("probe", tmp_path / name)
        assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_the_load_of_feed_is_sound(cluster, up):
    with started(COMMAND, "feed", "--address", up.address) as feed:
        eventually(cluster.replays.list, seconds=60)
        # Over a lap's end. What waits for a busy host's cores is late, and has no wrong clock.
        limits = "--seconds", 4, "--max-latency-ms", 2000
        result = run("probe", *limits, "--no-decode", "--address", up.address)
        feed.terminate()
        feed.wait()
    assert "replay/imu" in result.stdout
    assert result.returncode == 0, result.stdout
