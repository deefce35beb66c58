"""Tests that each have a recorder of their own, to kill it or to configure it."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.verify import verify
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED
from sensorloop.v1.recorder_pb2 import Annotations, RecordingInfo
from sensorloop_recorder import recorder, retention
from sensorloop_runtime.config import RecorderConfig, RetentionConfig
from tests.processes import PATIENCE, eventually, python
from tests.recorder.service import Service


def test_after_kill_all_that_was_acknowledged_is_there_and_sealed_and_jobs_go_on(
    bus, client, tmp_path
):
    with Service(bus, tmp_path) as service:
        client.recordings.start("drive", "imu", tags={"car": "7"})
        client.recordings.start("ring", "imu", ring={"before_seconds": 600})
        imu, direct = client.publisher("imu", encoding="raw"), client.recordings.writer("direct")
        sender = direct.channel("imu", encoding="raw")
        for target in imu, sender:
            target.send_many([b"before"] * 100, range(100))
        imu.flush()
        direct.flush()
        assert [client.recordings.flush(name) for name in ("drive", "ring")] == [100, 100]
        service.stop(kill=True)
        with pytest.raises(sensorloop.UnavailableError, match="direct has ended"):
            direct.close()
        assert direct.durable == 100
        with (service.recordings / "drive" / "000000.rec").open("ab") as file:
            file.write(b"half a block")
        (service.recordings / "drive" / "000001.rec").touch()
        service.start()
        imu.send(b"after", time_ns=100)
        imu.flush()
        for name in "drive", "ring":
            client.recordings.stop(name)
        eventually(lambda: all(info.sealed for info in client.recordings.list()))
        infos = {info.name[:5]: info for info in client.recordings.list()}
        assert {
            name: (i.samples, i.crashed, i.interruptions)
            for name, i in infos.items()
            if name != "ring-"
        } == {
            "drive": (101, True, 1),
            "ring": (101, True, 1),
            "direc": (100, True, 0),
        }
        saved = client.recordings.describe(infos["ring-"].name)
        assert ([mark.name for mark in saved.marks], saved.samples >= 100) == (["crash"], True)
        assert infos["drive"].tags == {"car": "7"}
        for info in infos.values():
            report = verify(service.recordings / info.name)
            assert (report.sealed, report.problems) == (True, [])

        # SIGTERM is no crash.
        client.recordings.start("next", "imu")
        direct = client.recordings.writer("open")
        direct.channel("a", encoding="raw").send(b"", time_ns=0)
        direct.flush()
        imu.send(b"last", time_ns=101)
        imu.flush()
    for name in "next", "open":
        report = verify(service.recordings / name)
        assert (report.samples, report.sealed, report.crashed) == (1, True, False)
    with pytest.raises(sensorloop.UnavailableError):
        direct.close()


def test_a_recording_ends_cleanly_at_the_floor_and_says_so(bus, client, tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("this user cannot have mounts of their own")
    (tmp_path / "data").mkdir()
    script = 'mount -t tmpfs -o size=60m none "$0" && exec "$@"'
    wrapper = [*own_mounts, "sh", "-c", script, tmp_path / "data"]
    with Service(bus, tmp_path, "recorder: {min_free_gb: 0.03}", wrapper):
        with pytest.raises(sensorloop.WrongKeyError, match="there is no key"):
            client.recordings.start("full", encrypt=True)
        client.recordings.start("full", "camera")
        with client.publisher("camera", encoding="raw") as camera:
            camera.send_many([bytes(1_000_000)] * 60, range(60))
        status = client.jobs.wait("full", timeout=PATIENCE)
        assert (status.state, "the disk is full" in status.message) == (JOB_STATE_FAILED, True)
        info = client.recordings.describe("full")
        assert (info.sealed, info.crashed, info.problem) == (True, False, status.message)
        assert info.samples == status.outputs["camera"].samples > 0
        assert client.recordings.status().free_bytes >= 30_000_000
        client.recordings.tag("full", {"keep": ""})
        assert client.recordings.describe("full").problem == status.message
        assert verify(client.recordings.download("full", tmp_path / "copy")).sealed


def test_retention_takes_the_oldest_and_spares_the_marked_and_tuning_holds(bus, client, tmp_path):
    (folder := tmp_path / "data" / "recordings").mkdir(parents=True)
    for name in "marked", "kept", "damaged", "old", "new":
        with Writer(folder / name, segment_seconds=60) as out:
            out.channel("a", encoding="raw").send(bytes(1_000_000), time_ns=0)
            out.tag({"keep": ""} if name == "kept" else {})
            if name == "marked":
                out.mark("event")
    (folder / "damaged" / "000001.rec").write_bytes(b"not a recording")
    cpu = max(os.sched_getaffinity(0))
    config = f"recorder: {{retention: {{max_gb: 0.0045}}, cpus: [{cpu}]}}"
    with Service(bus, tmp_path, config) as service:
        eventually(lambda: "retention took old" in service.log.read_text())
        listed = {info.name: bool(info.problem) for info in client.recordings.list()}
        assert listed == {"marked": False, "kept": False, "damaged": True, "new": False}
        threads = Path(f"/proc/{service.process.pid}/task").iterdir()
        assert {frozenset(os.sched_getaffinity(int(t.name))) for t in threads} == {frozenset([cpu])}
    assert Recording(folder / "new").summary()[0].count == 1


def test_retention_by_age_and_by_free_space_and_never_by_default():
    day = retention.DAY_NS
    recordings = [
        RecordingInfo(name="running", closed=False),
        RecordingInfo(name="a", closed=True),
        RecordingInfo(name="b", closed=True),
    ]

    def next_to_go(**limits):
        choice = retention.next_to_go(
            recordings, [0, 8 * day, 2 * day], RetentionConfig(**limits), 10 * day, 5e9
        )
        return choice and choice[0]

    assert [next_to_go(), next_to_go(max_days=9), next_to_go(keep_free_gb=4)] == [None] * 3
    assert [next_to_go(max_days=7), next_to_go(keep_free_gb=6)] == ["b", "a"]


def test_real_time_and_locked_memory_are_had_or_refused_with_their_cure():
    code = """
        import os, pathlib
        from sensorloop_recorder.tuning import tune
        from sensorloop_runtime.config import RecorderConfig
        status = lambda: pathlib.Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0]
        for setting, had in (
            ({"cpus": [60_000]}, None),
            ({"lock_memory": True}, lambda: int(status()) > 0),
            ({"realtime_priority": 3}, lambda: os.sched_getparam(0).sched_priority == 3),
        ):
            try:
                tune(RecorderConfig(**setting))
                print(had())
            except sensorloop.Error as error:
                print(error)
    """
    with python(code) as process:
        cpus, memory, priority = process.stdout.read().splitlines()
    assert cpus == "recorder.cpus: this host has no CPU 60000"
    assert memory == "True" or memory.endswith("CAP_IPC_LOCK or `ulimit -l unlimited`")
    assert priority == "True" or priority.endswith("CAP_SYS_NICE or `ulimit -r 3`")


def test_retention_takes_no_more_than_it_needs_where_space_comes_back_late(tmp_path, monkeypatch):
    (tmp_path / "recordings").mkdir()
    for name in "abcd":
        with Writer(tmp_path / "recordings" / name, segment_seconds=60) as out:
            out.channel("a", encoding="raw").send(bytes(1_000_000), time_ns=0)
    monkeypatch.setattr(recorder, "spare_bytes", lambda *_: (10**9 - 1_500_000, 0))
    config = RecorderConfig(retention={"keep_free_gb": 1})
    with closing(recorder.Recorder(tmp_path, config)) as running:
        running.retain()
        assert running.library.names() == ["c", "d"]


def test_retention_reads_the_folder_once_and_still_spares_what_is_marked_meanwhile(
    tmp_path, monkeypatch
):
    (tmp_path / "recordings").mkdir()
    for name in "abcdef":
        with Writer(tmp_path / "recordings" / name, segment_seconds=60) as out:
            out.channel("a", encoding="raw").send(b"x", time_ns=0)
    monkeypatch.setattr(recorder, "RETENTION_SECONDS", 1000)
    config = RecorderConfig(retention={"max_gb": 1e-9})
    with closing(recorder.Recorder(tmp_path, config)) as running:
        library = running.library
        library.briefs, purge = Mock(wraps=library.briefs), library.purge

        def purge_and_mark(discarded):
            purge(discarded)
            if library.names() == ["d", "e", "f"]:
                running.annotate("d", Annotations(marks=[{"name": "event"}]))

        library.purge = purge_and_mark
        running.retain()
        assert (library.names(), library.briefs.call_count) == (["d"], 2)


def test_a_restart_does_not_store_a_latched_sample_twice(bus, client, tmp_path):
    calibration = client.publisher("calibration", encoding="raw", latched=True)
    calibration.send(b"K", time_ns=0)
    calibration.flush()
    with Service(bus, tmp_path) as service:
        client.recordings.start("drive", "calibration")
        service.stop()
        service.start()
        client.recordings.stop("drive")
    calibration.close(unlatch=True)
    for path in service.recordings / "drive", service.recordings / "drive" / "000001.rec":
        assert [bytes(sample.payload) for sample in Recording(path).samples()] == [b"K"]
