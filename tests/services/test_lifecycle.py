import contextlib
import os
import signal
import socket
import urllib.request
from functools import partial
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.verify import verify
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_runtime.host import check_port, free_port, reserve_port
from tests.processes import Bus, Up, eventually, failure, python, run, take

LABELS = {"settings": {"profile": "labels"}}
GREY = {"encoding": "mono8", "width": 1024, "height": 1024}


def holds(folder, count):
    with contextlib.suppress(sensorloop.NotFoundError):
        return len(list(Recording(folder).samples())) == count


def gone(processes):
    return eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_leaves_no_process_and_no_shared_memory(tmp_path, how):
    before = set(Path("/dev/shm").iterdir())
    with Up(tmp_path, "jobs: [{name: always, record: }]") as up:
        children = psutil.Process(up.process.pid).children()
        assert {child.pid for child in children} == {s.pid for s in up.listed().values()}
        with sensorloop.connect(up.address) as loop:
            loop.publisher("frame", **GREY).send(bytes(1 << 20), time_ns=0)
        up.process.send_signal(how)
        assert up.process.wait(30) == (-how if how == signal.SIGKILL else 0)
        assert gone(children)
    assert set(Path("/dev/shm").iterdir()) <= before
    report = verify(tmp_path / "data" / "recordings" / "always")
    assert (report.samples, report.sealed, report.problems) == (1, True, [])


def test_a_client_that_dies_while_it_is_sent_to_is_no_error_of_the_bus(tmp_path):
    subscriber = """
        samples = sensorloop.connect(sys.argv[1], shared_memory=False).subscribe("frame")
        print(flush=True)
        for _ in samples:
            print(flush=True)
    """
    bus, frame = Bus(tmp_path), bytes(8 << 20)
    with (tmp_path / "log").open("w") as bus.stderr, bus, bus.connect() as loop:
        camera = loop.publisher("frame", encoding="raw", live=True)
        for _ in range(6):
            with python(subscriber, bus.address) as client:
                for _ in range(5):
                    client.stdout.readline()
                    camera.send(frame, time_ns=0)
                client.stdout.readline()
                client.send_signal(signal.SIGSTOP)
                camera.send_many([frame] * 10, times_ns=range(10))
                camera.flush()
            assert eventually(lambda: not loop.channels().subscribers)
    assert "ERROR" not in (tmp_path / "log").read_text()


def test_a_dead_service_is_started_again_and_its_jobs_go_on(cluster, up):
    cluster.jobs.create({"name": "e", "encode": {"channels": "grey", **LABELS}})
    cluster.jobs.create({"name": "through", "record": {"channels": "grey/encoded"}})
    samples, camera = cluster.subscribe("grey/encoded"), cluster.publisher("grey", **GREY)
    folder = up.data / "recordings" / "through"
    for n, name in enumerate(["encoder", "bus", "recorder", "osi"]):
        up.restart(name)
        eventually(lambda: len(cluster.channels().subscribers) == 3)
        camera.send(bytes([n]) * (1 << 20), time_ns=n)
        assert (take(samples, 1)[0].array() == n).all()
        eventually(partial(holds, folder, n + 1))
    cluster.jobs.stop("through")
    with Recording(folder) as rec:
        assert [sample.time_ns for sample in rec.samples()] == [0, 1, 2, 3]
        assert [segment.header.segment for segment in rec.segments] == [0, 1]
        assert rec.interruptions()


def test_a_replay_goes_on_from_where_its_service_was_stopped(cluster, up):
    with Writer(up.data / "long.rec") as out:
        out.channel("ticks", encoding="raw").send_many([b""] * 150, [n * 10**7 for n in range(150)])
    samples = cluster.subscribe("ticks")
    cluster.jobs.create({"name": "p", "replay": {"recording": "long.rec"}})
    first = take(samples, 5)
    up.restart("replay", signal.SIGTERM)
    assert [sample.sequence for sample in first + take(samples, 145)] == list(range(150))


def test_a_job_never_reads_its_own_output_and_a_cycle_is_refused(cluster):
    cluster.jobs.create({"name": "one", "encode": {"channels": "loop/*", **LABELS}})
    samples = cluster.subscribe("loop/a/encoded")
    cluster.publisher("loop/a", **GREY).send(bytes(1 << 20), time_ns=0)
    take(samples, 1)
    (output,) = (s for s in cluster.channels().channels if s.channel.name == "loop/a/encoded")
    assert len(output.subscribers) == 1
    with pytest.raises(sensorloop.InvalidError, match=r"feed each other: encoder job \w+ -> "):
        cluster.jobs.create({"name": "two", "encode": {"channels": "loop/*"}})
    with pytest.raises(sensorloop.ConflictError, match="already runs a job 'one'"):
        cluster.jobs.create({"name": "one", "encode": {"channels": "other"}})


def test_a_job_that_is_held_back_says_by_whom_and_waits_on(cluster, up):
    cluster.jobs.create({"name": "held", "encode": {"channels": "noise", **LABELS}})
    with sensorloop.connect(up.address, name="dawdler") as other:
        samples, camera = (
            other.subscribe("noise/encoded", queue_bytes=1),
            cluster.publisher("noise", **GREY),
        )
        for n in range(30):
            camera.send(os.urandom(1 << 20), time_ns=n)
        assert "dawdler" in eventually(lambda: cluster.jobs.status("held").message)
        assert [(s.time_ns, s.missed) for s in take(samples, 30)] == [(n, 0) for n in range(30)]
    status = cluster.jobs.status("held")
    assert (status.state, status.message) == (JOB_STATE_RUNNING, "")


def test_one_address_has_every_services_metrics(cluster, up):
    cluster.jobs.create({"name": "m", "encode": {"channels": 'a "b"', **LABELS}})
    samples = cluster.subscribe("*/encoded")
    cluster.publisher('a "b"', **GREY).send_many([bytes(1 << 20)] * 3, times_ns=range(3))
    take(samples, 3)

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            up.metrics_url
        ) as page:
            families = text_string_to_metric_families(page.read().decode())
            return {
                (s.name, s.labels["service"], s.labels.get("channel")): s.value
                for f in families
                for s in f.samples
            }

    eventually(
        lambda: (
            scrape().get(("sensorloop_job_latency_seconds_count", "encoder", 'a "b"/encoded')) == 3
        )
    )
    values = scrape()
    assert values["sensorloop_bus_samples_total", "bus", 'a "b"'] == 3
    assert values["sensorloop_job_samples_total", "encoder", 'a "b"/encoded'] == 3
    assert [values["sensorloop_up", name, None] for name in up.listed()] == [1] * up.services


def test_everything_listens_on_loopback(up):
    processes = [psutil.Process(up.process.pid), *psutil.Process(up.process.pid).children()]
    listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) == up.services + 1
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


@pytest.mark.slow
def test_a_port_or_a_data_folder_in_use_is_one_clear_error(up, tmp_path):
    assert f"port {up.port} is in use" in failure("up", "--port", up.port, "--http-port", 0)
    assert f"port {up.port} is in use" in failure("serve", "bus", "--port", up.port)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--http-port" in failure(
            "up", "--port", free_port(), "--http-port", taken.getsockname()[1]
        )
    assert "choose another folder" in last_line_of_up("--data", up.data)
    assert run("status", "--address", up.address).returncode == 0


def test_a_declared_job_that_cannot_start_fails_up(tmp_path):
    (tmp_path / "c.yaml").write_text("jobs: [{name: e, encode: {channels: a, settings: {qp: 99}}}]")
    assert "the job 'e': qp is from 1 to 51" in last_line_of_up("--config", tmp_path / "c.yaml")


def last_line_of_up(*options):
    result = run("up", "--port", free_port(), "--http-port", 0, *options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_declared_jobs_start_together_and_go_on_like_any_other(tmp_path):
    (tmp_path / "data").mkdir()
    with Writer(tmp_path / "data" / "in.rec") as out:
        frames = out.channel("grey", encoding="mono8", width=1, height=1)
        old = out.channel("grey/encoded", encoding="raw", source="grey")
        for sender in frames, old:
            sender.send_many([b"x"] * 200, [n * 10**7 for n in range(200)])
    config = """jobs:
      - {name: p, replay: {recording: in.rec, wait_for_subscribers: 3}}
      - {name: e, encode: {channels: grey, settings: {profile: labels}}}
      - {name: r, record: {channels: grey}}
    """
    with Up(tmp_path, config) as up, sensorloop.connect(up.address) as loop:
        samples = loop.subscribe("grey")
        first = take(samples, 5)
        assert "afresh: grey/encoded" in loop.jobs.status("p").message
        up.restart("replay", signal.SIGTERM)
        assert [sample.sequence for sample in first + take(samples, 195)] == list(range(200))
        assert loop.jobs.stop("r").outputs["grey"].samples == 200
        up.restart("recorder")
        assert not loop.jobs.list("recorder")
    with up, sensorloop.connect(up.address) as loop:
        assert take(loop.subscribe("grey"), 1)[0].sequence == 0
        assert loop.jobs.stop("r").outputs["grey"].samples
        assert loop.recordings.describe("r").segments == 2
        loop.recordings.start("mine")
        loop.recordings.stop("mine")
    up.config.write_text("jobs: [{name: mine, record: }]")
    assert "recording 'mine' already" in last_line_of_up("--config", up.config, "--data", up.data)


def test_a_reserved_port_can_be_taken_by_a_server_and_by_nothing_else():
    port = free_port()
    assert port < 32768
    with reserve_port(port):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        check_port(port, "--port")
