"""The command, on real Dask clusters."""

import csv
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

import sensorloop
from sensorloop_runtime.host import free_port
from sensorloop_sim.highway import Highway
from sensorloop_sim.simulator import Simulator
from tests.batch.conftest import batch, drive, write
from tests.processes import COMMAND, PATIENCE, eventually, failure, run, started

FUNCTIONS = """
    import os, re, signal, subprocess, time
    from pathlib import Path

    def work(path, out):
        print("a word on stdout")
        (out / "half.txt").write_text("half")
        with open("started", "a") as started:
            print(path.stem, os.getpid(), file=started)
        if path.stem.startswith("poison"):
            os.kill(os.getpid(), signal.SIGKILL)
        if path.stem == "hog":
            Path("child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
            re.match("(a+)+$", "a" * 40 + "b")
        while path.stem.startswith("held") and not Path("go").exists():
            time.sleep(0.01)
        (out / "half.txt").write_text("whole")
        return {"name": path.stem}
    """
ARGUMENTS = COMMAND, "batch", "pipeline.yaml", "in", "-o", "out"


def inputs(*names, options=""):
    write("mine.py", FUNCTIONS)
    write("pipeline.yaml", f"steps: [verify, {{function: mine.py:work, {options}}}]")
    write("started", "")
    for name in names:
        drive(f"in/{name}.rec")


def begun(name):
    """The processes that have begun on it."""
    lines = map(str.split, Path("started").read_text().splitlines())
    return [int(pid) for stem, pid in lines if stem == name]


def failures(rows):
    return {name: row["failures"] for name, row in rows.items() if not row["ok"]}


def test_a_bad_file_fails_alone_and_all_end_in_one_table():
    write("pipeline.yaml", "steps: [verify, find: imu.accel.x < -4]")
    drive("in/a.rec", braking=6), drive("in/=b.rec")
    write("in/bad.rec", "no recording")
    result = run(*ARGUMENTS[1:], "gone.rec")
    assert result.returncode == 1
    assert result.stderr.startswith("error: 2 of 4 failed; bad.rec: verify: ")
    assert "2 of 4 passed" in result.stdout
    with Path("out/results.csv").open() as file:
        rows = [(r["input"], r["result"], r["find.events"]) for r in csv.DictReader(file)]
    assert rows == [
        ("'=b.rec", "passed", "0"),
        ("a.rec", "passed", "1"),
        ("bad.rec", "failed", ""),
        ("gone.rec", "failed", ""),
    ]
    assert [row["resumed"] for row in batch("in/?.rec", "in/=*").values()] == [2, 2]


@pytest.mark.slow
def test_the_steps_give_what_the_commands_give():
    simulator = Simulator()
    with sensorloop.Writer("drive.rec") as out:
        senders = {name: out.channel(channel) for name, channel in simulator.channels.items()}
        for step in simulator.run(islice(Highway(0), 4)):
            for name, time_ns, payload in step.readings:
                senders[name].send(payload, time_ns=time_ns)
    write("chain.yaml", "white_balance: {}")
    write("rig.yaml", "sensors: [{name: front, preset: radar}]")
    write(
        "pipeline.yaml",
        """
        steps:
          - verify
          - osi validate
          - osi sense: {rig: rig.yaml, seed: 3}
          - osi evaluate: {detections: osi-sense}
          - encode: {qp: 20}
          - diff: {min_psnr: 25, channel: '*/image'}
          - probe: {max_latency_ms: 1.0e+6}
          - export: {format: mp4, channel: front/image, overlay: lidar}
          - export: {format: mcap, channel: imu, extra_topics: no, name: bag}
          - preprocess: {config: chain.yaml, channel: front/image}
          - import: {input: bag}
        """,
    )
    (row,) = batch("drive.rec").values()

    def said(*arguments):
        return json.loads(run(*arguments, "--json").stdout)

    def made(name):
        return Path("out/drive.rec", name)

    def content(path):
        return [
            (s.channel, s.time_ns, bytes(s.payload)) for s in sensorloop.Recording(path).samples()
        ]

    assert len(row["values"]) == 11
    assert row["failures"].keys() <= {"probe"}
    said("osi", "sense", "drive.rec", "-o", "s.mcap", "--rig", "rig.yaml", "--seed", 3)
    scores = said("osi", "evaluate", "drive.rec", "s.mcap")
    assert json.loads(made("osi-evaluate/report.json").read_text()) == scores
    assert row["values"]["osi-evaluate"]["recall"] == scores["sensors"][0]["recall"] > 0
    said("encode", "drive.rec", "-o", "e.rec", "--qp", 20)
    assert content(made("encode/drive.rec")) == content("e.rec")
    probed = said("probe", made("encode/drive.rec"), "--max-latency-ms", 1e6)
    assert json.loads(made("probe/report.json").read_text()) == probed
    said("preprocess", "e.rec", "-o", "p.rec", "--config", "chain.yaml", "--channel", "front/image")
    assert content(made("preprocess/drive.rec")) == content("p.rec")
    assert content(made("import/drive.rec"))[-1] in content("drive.rec")
    assert row["values"]["export"] == {"samples": 4, "skipped": 0}


@pytest.mark.slow
def test_a_case_is_checked_on_each_recording_and_again_for_another_build():
    algorithm = """
        import sensorloop

        with sensorloop.connect() as loop:
            alarm = loop.publisher("alarm", encoding="json", clock="simulation")
            for sample in loop.subscribe("imu"):
                if sample.array()["accel"][0, 0] < {}:
                    alarm.send(b'{{"on": true}}', time_ns=sample.time_ns)
        """
    write("alarm.py", algorithm.format(-4))
    write("twin.py", algorithm.format(-4))
    write(
        "case.yaml", "command: python alarm.py\nassertions: {name: alarms, count: alarm.on, min: 1}"
    )
    write(
        "pipeline.yaml",
        """
        steps:
          - check: {case: case.yaml, keep: true}
          - check: {case: case.yaml, keep: true, name: twin, set: {command: python twin.py}}
          - diff: {against: case, input: twin}
        """,
    )
    drive("in/hard.rec", braking=9), drive("in/soft.rec", braking=5)
    assert not failures(rows := batch("in"))
    assert rows["soft.rec"]["values"]["case"] == {"passed": True, "alarms": 3}
    write("alarm.py", algorithm.format(-7))
    rows = batch("in")
    assert {name: [*why] for name, why in failures(rows).items()} == {"soft.rec": ["case", "diff"]}
    assert rows["hard.rec"]["resumed"] == 1
    assert "alarms" in Path("out/soft.rec/case/report.html").read_text()


@pytest.mark.slow
def test_files_that_kill_their_workers_or_hang_fail_alone():
    inputs("poison1", "poison2", "held", "hog", *"abcdef", options="timeout_s: 3")
    killed = {"work": "it killed its worker, which may have run out of memory"}
    assert failures(rows := batch("in", "--workers", 2)) == {
        "poison1.rec": killed,
        "poison2.rec": killed,
        "held.rec": {"work": "it took over 3 s"},
        "hog.rec": {"work": "it took over 3 s"},
    }
    assert len(rows) == 10
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(Path("child").read_text())).status() == "zombie"
    assert len(begun("held")) == 1
    assert [path.read_text() for path in Path("out").rglob("half.txt")] == ["whole"] * 6


@pytest.mark.slow
def test_a_lost_worker_loses_no_input_and_all_ports_are_guarded():
    inputs("held", "a", "b")
    with started(*ARGUMENTS, "--workers", 2) as process:
        (worker,) = eventually(lambda: begun("held"), 60)
        assert "another batch is at work" in failure(*ARGUMENTS[1:])
        own = psutil.Process(process.pid)
        ports = [
            connection.laddr
            for each in (own, *own.children(recursive=True))
            for connection in each.net_connections()
            if connection.status == "LISTEN"
        ]
        assert {host for host, _ in ports} == {"127.0.0.1"}
        for address in ports:
            # A Dask port without TLS greets whoever comes, and a dashboard has pages.
            with socket.create_connection(address, PATIENCE) as plain, suppress(ConnectionError):
                plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                answer = plain.recv(100)
                assert answer[:1] in (b"", b"\x15") or b" 404 " in answer
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: len(begun("held")) == 2, 60)
        write("go", "")
        assert process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_ended_leaves_nothing_half_done_and_is_resumed(how):
    inputs("held", "a")
    with subprocess.Popen([*ARGUMENTS, "--workers", "2"], stderr=subprocess.PIPE) as process:
        eventually(lambda: begun("held") and Path("out/a.rec/work").exists(), 60)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
    eventually(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert not Path("out/held.rec/work").exists()
    assert not Path("out/results.json").exists()
    write("go", "")
    assert {name: row["resumed"] for name, row in batch("in").items()} == {
        "a.rec": 2,
        "held.rec": 1,
    }
    assert [path.read_text() for path in Path("out").rglob("half.txt")] == ["whole"] * 2


@pytest.mark.slow
def test_any_scheduler_does_the_work_and_its_loss_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    inputs(*"abc")
    address, dask = f"127.0.0.1:{free_port()}", Path(sys.executable).with_name("dask")
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with ExitStack() as stack:
        scheduler = stack.enter_context(started(dask, "scheduler", *local, "--port", address[10:]))
        worker = stack.enter_context(
            started(dask, "worker", address, *local, "--no-nanny", "--nthreads", 2)
        )
        assert not failures(batch("in", "--scheduler", address))
        assert begun("a") == begun("c") == [worker.pid]
        drive("in/held.rec")
        command = [*ARGUMENTS, "--scheduler", address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda: begun("held"))
            scheduler.kill()
            said = process.communicate(timeout=60)[1]
        assert said == "error: the scheduler was lost; the same command resumes\n"


@pytest.mark.slow
def test_a_terminal_shows_progress():
    inputs("a")
    ours, theirs = pty.openpty()
    shown, environment = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(ARGUMENTS, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert b"1 inputs" in shown
    assert b"100%" in shown
