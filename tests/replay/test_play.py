import json
import os
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from sensorloop import Recording
from sensorloop.v1.replay_pb2 import ReplayReport
from sensorloop_cli.replay_commands import print_report
from tests.processes import COMMAND, PATIENCE, eventually, failure, run, take
from tests.replay.playing import MS, flagged, played, sequences, to_the_end


@pytest.fixture(autouse=True)
def _address(monkeypatch, up):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", up.address)


def test_the_report_has_the_seal_the_faults_and_what_subscribers_measured(cluster, up, drive):
    fault = {"channel": "cam0", "type": "delay", "delay_us": 1000}
    played(cluster, drive, "cam0", rate=10, seed=3, faults=[fault])
    stored = json.loads(Path(cluster.replays.get().report().file).read_text())
    assert stored["seals"] == [Recording(up.data / drive).segments[0].header.seal.hex()]
    assert (stored["seed"], stored["tolerance_us"], stored["faults"][0]["samples"]) == (3, 1000, 20)
    rows = {row["name"]: row for row in stored["channels"]}
    assert (rows["cam0"]["samples"], rows["imu"]["measured"]) == (20, 0)
    assert 0 < rows["cam0"]["measured"] <= 20
    assert rows["cam0"]["max_us"] > 0
    assert rows["cam0"]["p50_us"] <= rows["cam0"]["p99_us"] <= rows["cam0"]["max_us"]
    assert stored["verdict"] == ("fail" if stored["failures"] else "pass")


@pytest.mark.parametrize(("accuracy_ns", "verdict"), [(1, "fail"), (10**11, "pass")])
def test_the_tolerance_is_one_and_a_half_times_the_declared_accuracy(
    cluster, write, accuracy_ns, verdict
):
    with write() as out:
        ptp = out.channel("ptp", encoding="raw", clock="ptp", clock_accuracy_ns=accuracy_ns)
        ptp.send_many([b""] * 5, [n * MS for n in range(5)])
    played(cluster, out.path, rate=1)
    report = cluster.replays.get().report()
    assert report.tolerance_us == accuracy_ns * 1.5 / 1000
    assert report.verdict == verdict or report.slowed_s
    result = run("replay", "report")
    assert (result.returncode, f"{report.verdict}: phase" in result.stdout) == (
        bool(report.failures),
        True,
    )


@pytest.mark.parametrize("measured", [0, 5])
def test_a_pass_that_no_subscriber_has_measured_says_so(capsys, measured):
    print_report(ReplayReport(verdict="pass", channels=[{"name": "imu", "measured": measured}]))
    assert ("no subscriber measured" in capsys.readouterr().out) == (not measured)


def test_a_scenario_gives_faults_and_settings_and_options_win(cluster, drive, tmp_path):
    (scenario := tmp_path / "late.yaml").write_text(
        "rate: 0.1\nstart_ns: 0\nfaults:\n"
        "  - {channel: imu, type: Clock-Offset, offset_us: 1e3, start_s: 0.99}\n"
    )
    samples = cluster.subscribe("car/gyro")
    options = "--rate", "max", "--start", 0.95, "--prefix", "car", "--rename", "imu=gyro"
    result = run("play", drive, "imu", "--scenario", scenario, "--strict", *options)
    assert "clock_offset on imu" in result.stdout
    taken = to_the_end(samples)
    assert (sequences(taken), flagged(taken)) == (list(range(190, 200)), [198, 199])
    scenario.write_text("fault:\n  - {channel: imu}\n")
    assert 'no field named "fault"' in failure("play", drive, "--scenario", scenario)


def test_a_detached_replay_is_steered_by_commands(cluster, drive):
    samples = cluster.subscribe("lidar0")
    assert run("play", drive, "--paused", "--detach", "--name", "lap").stdout == "lap\n"
    run("replay", "inject", "lidar0", "insert_points", "position=9,0,0", "points=4")
    run("replay", "seek", 0.5)
    assert "1: insert_points on lidar0" in run("replay", "step", "--channel", "lidar0").stdout
    (sample,) = take(samples, 1)
    assert (sample.sequence, len(sample.array())) == (5, 10)
    assert json.loads(run("replay", "clear", "--json").stdout)["faults"] == []
    assert json.loads(run("replay", "stop", "--json").stdout)["recording"] == str(drive)
    assert not cluster.replays.list()


def test_keys_steer_play_and_the_terminal_is_left_as_it_was(cluster, drive):
    keys, terminal = os.openpty()
    before, replay = termios.tcgetattr(terminal), cluster.replays.get()
    on_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", on_terminal, COMMAND, "play", drive, "--paused", "--loop"]
    with subprocess.Popen(command, stdin=terminal) as process:
        try:
            eventually(lambda: termios.tcgetattr(terminal) != before)
            for key, holds in (
                (b"sss", lambda status: status.position_s == 0.001),
                (b"\x1b[A", lambda status: status.rate == 2),
                (b"\x1b[C", lambda status: status.position_s == 0.995),
                (b" ", lambda status: not status.paused),
            ):
                os.write(keys, key)
                eventually(lambda: holds(replay.status()))  # noqa: B023
            os.write(keys, b"q")
            shown = b""
            while b"stopped" not in shown:
                shown += os.read(keys, 1 << 16)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert b"space: pause" in shown
    assert termios.tcgetattr(keys) == before
    os.close(keys)
    os.close(terminal)
