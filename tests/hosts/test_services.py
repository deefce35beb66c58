"""Jobs, encoding and recordings on two hosts, each with all its services."""

import json

import numpy as np
import pytest

import sensorloop
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING, JOB_STATE_STOPPED
from tests.hosts.cluster import TOKEN, host, linked, received_bytes
from tests.processes import RedisServer, Up, eventually, failure, run, take

pytestmark = pytest.mark.slow

DECLARED = "jobs: [{name: declared, host: B, local: true, record: {channels: none}}]"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    with RedisServer() as redis:
        a, b = (host(folder, name, redis, DECLARED, kind=Up) for name in "ab")
        with a, b:
            linked(a, b)
            yield a, b


@pytest.fixture
def command(pair, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_TOKEN", TOKEN)
    monkeypatch.setenv("SENSORLOOP_ADDRESS", pair[0].address)

    def reported(*arguments):
        result = run(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return reported


def running(loop, **where):
    found = loop.jobs.list(**where)
    return sorted((s.host[0], s.job.name) for s in found if s.state == JOB_STATE_RUNNING)


def test_a_job_runs_on_its_host_and_is_listed_and_stopped_from_another(pair, here, there, command):
    assert running(here, all_hosts=True) == [("b", "declared")]
    assert running(here) == []
    (file := pair[0].data / "jobs.yaml").write_text("jobs: [{name: far, encode: {channels: cam}}]")
    assert command("jobs", "create", file, "--host", "b")[0]["host"] == pair[1].name
    assert ("b", "far") in running(there)
    samples = here.subscribe("cam/encoded")
    here.publisher("cam", encoding="bgr8", width=320, height=240).send(bytes(320 * 240 * 3), 1)
    assert take(samples, 1)[0].array().shape == (240, 320, 3)
    assert {job["name"] for job in command("jobs", "--all-hosts")} == {"declared", "far"}
    assert command("jobs", "stop", "far")["samples"] == 1
    assert here.jobs.stop("declared").state == JOB_STATE_STOPPED
    assert running(there) == []
    assert "there is no host 'c', only a:" in failure("jobs", "--host", "c")
    assert [row["host"] for row in command("hosts")] == [bus.name for bus in pair]


def test_pictures_cross_encoded_on_request_and_the_rest_as_it_is(here, there):
    ramp = np.broadcast_to(np.arange(640, dtype=np.uint16)[:, None] // 3, (480, 640, 3))
    frames = [(ramp + n).astype(np.uint8) for n in range(10)]
    camera = there.publisher("car/image", encoding="bgr8", width=640, height=480)
    imu, beside = there.publisher("car/imu", encoding="raw"), there.subscribe("*")
    before, samples = received_bytes(here), here.subscribe("car/*", encode="scene")
    second = here.subscribe("car/*", encode={"profile": "scene"})
    for number, frame in enumerate(frames):
        camera.send(frame, number)
    got = take(samples, 10)
    assert [(s.channel, s.time_ns, s.info.encoding) for s in got] == [
        ("car/image", number, "h264") for number in range(10)
    ]
    assert all(
        np.abs(s.array() - frame.astype(int)).mean() < 3
        for s, frame in zip(got, frames, strict=True)
    )
    assert [s.payload for s in take(second, 10)] == [s.payload for s in got]
    imu.send(b"x", 1)
    assert take(samples, 1)[0].payload == b"x"
    assert received_bytes(here) - before < frames[0].size / 4
    assert {s.channel for s in take(beside, 11)} == {"car/image", "car/imu"}
    assert len([name for _, name in running(there) if name.startswith("link-")]) == 1
    here.close()
    eventually(lambda: not [name for _, name in running(there) if name.startswith("link-")])


def test_wrong_encoder_settings_are_refused(here):
    with pytest.raises(sensorloop.InvalidError, match=r"the host [ab]:\d+: .*scenery"):
        here.subscribe("x", encode="scenery")


def test_a_recording_has_another_hosts_channels(here, there):
    here.recordings.start("plain", "far")
    with there.publisher("far", encoding="raw") as publisher, here.subscribe("far") as samples:
        publisher.send_many([b"x"] * 100, range(100))
        take(samples, 100)
    assert here.recordings.stop("plain").outputs["far"].samples == 100
    assert not here.recordings.describe("plain").interruptions


def test_parts_of_two_hosts_read_as_one_recording(pair, here, there, command, tmp_path):
    command("record", "two/*", "--name", "both", "--all-hosts", "--tag", "car=7", "--detach")
    for first, (loop, name) in enumerate([(here, "two/a"), (there, "two/b")]):
        with loop.publisher(name, encoding="raw", clock="simulation") as publisher:
            publisher.send_many([name.encode()] * 50, range(first, 100, 2))
    there.recordings.mark("both", "event")
    assert command("recordings", "stop", "both")["samples"] == 100
    for bus, name in zip(pair, ["two/a", "two/b"], strict=True):
        with sensorloop.Recording(bus.data / "recordings" / "both") as part:
            assert (list(part.channels), len(part.missing_parts)) == ([name], 1)
            assert "keep" in part.tags or part.marks

    info = command("info", "both")
    assert (info["samples"], info["interruptions"], info["problem"]) == (100, 0, "")
    assert [part["host"] for part in info["parts"]] == [bus.name for bus in pair]
    assert (
        info["tags"]
        == {"car": "7", "keep": ""}
        == command("recordings", "describe", "both")["tags"]
    )
    assert [command("verify", "both")[key] for key in ("ok", "samples")] == [True, 100]
    assert run("recordings", "download", "both", "-o", tmp_path / "copy").returncode == 0
    with sensorloop.Recording(tmp_path / "copy") as whole:
        assert [s.time_ns for s in whole.samples()] == list(range(100))
        assert [mark.name for mark in whole.marks] == ["event"]

    with here.subscribe("two/*") as samples:
        command("play", "both", "--address", pair[1].address)
        assert [s.time_ns for s in take(samples, 100)] == list(range(100))

    there.recordings.delete("both")
    assert not [path for bus in pair for path in bus.data.glob("*/both")]


def test_what_one_other_host_records_has_its_name_here_too(pair, here, there, command, tmp_path):
    here.recordings.start("far-off", "near", hosts="b")
    with here.publisher("near", encoding="raw") as publisher, there.subscribe("near") as samples:
        publisher.send(b"x", 1)
        take(samples, 1)
    here.recordings.stop("far-off")
    (draft := pair[0].data / "gathered/far-off/.of-a-killed-run").mkdir(parents=True)
    assert command("info", "far-off")["samples"] == 1
    draft.mkdir()
    command("cut", "far-off", "-o", tmp_path / "cut.rec")
    assert not draft.exists()
    with sensorloop.Recording(tmp_path / "cut.rec") as copy:
        assert copy.tags == {}
    there.recordings.delete("far-off")
    assert not [path for bus in pair for path in bus.data.glob("*/far-off")]


def test_if_one_host_cannot_record_none_does(here, there):
    there.recordings.start("clash", "none")
    there.recordings.stop("clash")
    with pytest.raises(sensorloop.ConflictError, match=r"nothing is recorded.* host b:"):
        here.recordings.start("clash", all_hosts=True)
    assert "clash" not in [info.name for info in here.recordings.list()]
    assert [info.name for info in there.recordings.list()].count("clash") == 1
