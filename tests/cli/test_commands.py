import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import sensorloop
from sensorloop_runtime.host import free_port
from tests.processes import COMMAND, eventually, failure, run, started, take


@pytest.fixture(autouse=True)
def _address(up, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", up.address)


def reported(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_status_passes_only_when_all_services_are_ready(own_bus):
    assert [service["ready"] for service in reported("status")["services"]] == [True] * 6
    assert "not ready: encoder, osi, preprocess, recorder, replay" in failure(
        "status", "--address", own_bus.address
    )


@pytest.mark.parametrize(
    "command",
    [["status"], ["channels"], ["echo"], ["jobs"], ["play", "x"], ["record", "--name", "x"]],
)
def test_without_a_bus_each_command_says_so(command):
    assert "no bus answers" in failure(*command, "--address", f"127.0.0.1:{free_port()}")


def test_wrong_usage_exits_2():
    assert [
        run(*words).returncode for words in (["record"], ["nonsense"], ["demo", "--seconds", "x"])
    ] == [2] * 3


def test_help_and_import_load_nothing_heavy():
    code = (
        "import sys, sensorloop_cli.main; print(*{'numpy', 'grpc', 'av', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_channels_and_echo_show_what_is_published(cluster):
    dtype = np.dtype([("accel", "f4", 2), ("ok", "?")])
    imu = cluster.publisher("imu", encoding="struct", dtype=dtype, latched=True)
    imu.send(np.array([((1.5, np.nan), True)], dtype), time_ns=42)
    note = cluster.publisher("note", encoding="json", latched=True)
    note.send(b'"[red]\x1b[2J"', time_ns=1)
    note.flush()
    assert [(c["encoding"], c["samples"]) for c in reported("channels")] == [
        ("struct", 1),
        ("json", 1),
    ]
    assert "struct" in run("channels").stdout
    shown = reported("echo", "imu*", "-n", 1)
    assert (shown["time_ns"], shown["value"]) == (42, {"accel": [1.5, None], "ok": True})
    assert run("echo", "note", "-n", 1).stdout == 'note #0  t=1 ns  11 B  "[red]\\x1b[2J"\n'
    for publisher in imu, note:
        publisher.close(unlatch=True)


def test_record_info_verify_and_play(cluster, up):
    with started(COMMAND, "record", "wheel", "--name", "lap", "--json") as recording:
        eventually(cluster.jobs.list)
        with cluster.publisher("wheel", encoding="raw") as wheel:
            wheel.send_many([b"a", b"bc"], times_ns=[0, 10**8])
        recording.send_signal(signal.SIGINT)
        assert json.load(recording.stdout)["samples"] == 2
        assert recording.wait() == 0
    info = reported("info", "lap")
    assert (
        info["samples"],
        [(c["name"], c["encoding"], c["count"]) for c in info["channels"]],
    ) == (2, [("wheel", "raw", 2)])
    assert "2 samples" in run("info", up.data / "recordings" / "lap").stdout
    assert reported("verify", "lap")["sealed"]
    samples = cluster.subscribe("wheel")
    assert reported("play", "lap", "--rate", 5, "--wait-for-subscribers", 1)["state"] == "finished"
    assert run("play", "./000000.rec", cwd=up.data / "recordings" / "lap").returncode == 0
    assert [sample.payload for sample in take(samples, 4)] == [b"a", b"bc"] * 2
    assert "already" in failure("record", "--name", "lap")


def test_jobs_are_created_listed_and_stopped(tmp_path):
    (tmp_path / "jobs.yaml").write_text(
        "jobs: [{name: twin, record: }, {name: twin, encode: {channels: a}}]"
    )
    assert run("jobs", "create", tmp_path / "jobs.yaml").returncode == 0
    assert [job["service"] for job in reported("jobs") if job["state"] == "running"] == [
        "encoder",
        "recorder",
    ]
    assert "name the service" in failure("jobs", "stop", "twin")
    assert reported("jobs", "stop", "twin", "--service", "encoder")["state"] == "stopped"
    assert reported("jobs", "stop", "twin")["service"] == "recorder"
    assert "no job 'other'" in failure("jobs", "stop", "other")


def test_verify_and_info_name_what_is_wrong(tmp_path):
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        out.channel("a", encoding="raw").send(b"evidence", time_ns=0)
    (tmp_path / "b.rec").write_bytes((tmp_path / "a.rec").read_bytes().replace(b"evid", b"evil"))
    assert "are damaged" in failure("verify", tmp_path / "b.rec")
    assert not json.loads(run("verify", tmp_path / "b.rec", "--json").stdout)["ok"]
    for command in "info", "verify":
        assert "no such file" in failure(command, tmp_path / "c.rec")
        assert "not an ADAS-REC file" in failure(command, __file__)
