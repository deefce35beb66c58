"""What a restart costs reaches subscribers and recordings as a gap, and nothing comes twice."""

import signal
import threading
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop import Channel, Recording, Writer
from sensorloop.rec.verify import verify
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_encoder import Encoder
from sensorloop_runtime import checkpoint
from sensorloop_runtime.checkpoint import Checkpoint
from sensorloop_runtime.config import EncoderConfig
from tests.processes import Service, take

GREY = {"encoding": "mono8", "width": 64, "height": 64}
ENDINGS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])


def picture(n):
    return np.full((64, 64), n * 5 % 250, np.uint8)


def assert_accounted_for(samples):
    assert [b.sequence - a.sequence - 1 for a, b in pairwise(samples)] == [
        s.missed for s in samples[1:]
    ]


def video(count):
    with Encoder(EncoderConfig(backend="software")) as encoder:
        stream = encoder.stream(Channel("video", **GREY), {"codec": "h264", "gop": 40}, "v")
        return [stream.encode(picture(n)) for n in range(count)]


@ENDINGS
def test_a_job_counts_what_was_published_while_it_was_away(own_bus, how):
    with own_bus.connect() as loop, Service(own_bus, "encoder") as encoder:
        loop.jobs.create({"name": "e", "encode": {"channels": "cam?"}})
        samples = loop.subscribe("*/encoded")
        cameras = {name: loop.publisher(name, **GREY) for name in ("cam1", "cam2")}

        def send(name, *numbers):
            for n in numbers:
                cameras[name].send(picture(n), time_ns=n)
            cameras[name].flush()

        send("cam1", 0, 1, 2)
        take(samples, 3)
        for first in 3, 8:
            encoder.stop(how)
            send("cam1", *range(first, first + 4))
            encoder.start()
            send("cam1", first + 4)
            (sample,) = take(samples, 1)
            assert (sample.sequence, sample.missed) == (first + 4, 4)
            assert abs(int(sample.array().mean()) - picture(first + 4)[0, 0]) <= 2

        encoder.stop(how)
        cameras["cam1"].close()
        cameras |= {name: loop.publisher(name, **GREY) for name in ("cam1", "cam3")}
        for name in cameras:
            send(name, 0, 1)
        encoder.start()
        for name in cameras:
            send(name, 2)
            assert [(s.sequence, s.missed) for s in take(samples, 1)] == [(2, 2)]


def test_a_gap_is_counted_even_if_the_sample_that_reported_it_is_lost_too(own_bus):
    with (
        own_bus.connect() as loop,
        Service(own_bus, "encoder") as encoder,
        Service(own_bus, "recorder") as recorder,
    ):
        loop.jobs.create(
            {"name": "e", "encode": {"channels": "cam", "settings": {"profile": "labels"}}}
        )
        loop.recordings.start("r", "cam/encoded")
        samples, camera = loop.subscribe("cam/encoded"), loop.publisher("cam", **GREY)
        steps = recorder.stop, encoder.stop, bool, encoder.start, recorder.start, bool
        for n, step in enumerate(steps):
            camera.send(picture(n), time_ns=n)
            camera.flush()
            if n not in (2, 3):
                take(samples, 1)
            step()
        loop.recordings.stop("r")
    with Recording(own_bus.data / "recordings" / "r") as rec:
        assert [(s.sequence, s.missed) for s in rec.samples()] == [(0, 0), (5, 4)]


@pytest.mark.slow
def test_nothing_goes_uncounted_when_services_die_in_full_flight(own_bus):
    with (
        own_bus.connect() as loop,
        Service(own_bus, "encoder") as encoder,
        Service(own_bus, "recorder") as recorder,
    ):
        loop.jobs.create(
            {"name": "e", "encode": {"channels": "cam", "settings": {"profile": "labels"}}}
        )
        loop.recordings.start("r", segment_seconds=0.3)
        samples, stop = loop.subscribe("cam/encoded"), threading.Event()
        camera, imu = loop.publisher("cam", **GREY), loop.publisher("imu", encoding="raw")

        def publish():
            n = 0
            while not stop.wait(0.002):
                camera.send(picture(n), time_ns=n)
                imu.send_many([b"x"] * 5, [n] * 5)
                n += 1

        (thread := threading.Thread(target=publish)).start()
        got = take(samples, 50)
        try:
            for victim in encoder, recorder, encoder, recorder:
                victim.stop(signal.SIGKILL)
                victim.start()
                now = camera.counter
                while got[-1].sequence < now + 100:
                    got += take(samples, 1)
        finally:
            stop.set()
            thread.join()
        imu.flush()
        loop.recordings.stop("r")
    assert sum(sample.missed > 0 for sample in got) == 2
    assert_accounted_for(got)
    with Recording(own_bus.data / "recordings" / "r") as rec:
        for name in "cam", "cam/encoded", "imu":
            assert_accounted_for(list(rec.samples(name)))
        (summary,) = (s for s in rec.summary() if s.channel.name == "imu")
        assert summary.missed > 0
        assert summary.count + summary.missed == imu.counter


@ENDINGS
def test_video_that_the_bus_gives_again_is_recorded_once_and_decodes_throughout(own_bus, how):
    packets = video(12)
    with own_bus.connect() as loop, Service(own_bus, "recorder") as recorder:
        loop.recordings.start("r")
        camera = loop.publisher(packets[0].channel)

        def send(numbers):
            for n in numbers:
                camera.send(packets[n].payload, n, flags=packets[n].keyframe)
            camera.flush()

        for first in 0, 6:
            send(range(first, first + 3))
            loop.recordings.flush("r")
            recorder.stop(how)
            send(range(first + 3, first + 6))
            recorder.start()
        loop.recordings.stop("r")
    folder = own_bus.data / "recordings" / "r"
    assert not verify(folder).problems
    with Recording(folder) as rec:
        samples = list(rec.samples())
        assert [(s.sequence, s.missed) for s in samples] == [(n, 0) for n in range(12)]
        assert np.allclose([s.array().mean() for s in samples], range(0, 60, 5), atol=2)
    with Recording(folder / "000002.rec") as alone:
        assert list(alone.samples())[-1].array().mean() == pytest.approx(55, abs=2)


@ENDINGS
def test_a_replay_goes_on_from_its_position_and_repeats_nothing(own_bus, how):
    own_bus.data.mkdir(exist_ok=True)
    packets = video(100)
    with Writer(own_bus.data / "in.rec") as out:
        out.channel("map", encoding="raw", latched=True).send(b"map", 0)
        camera, imu = out.channel(packets[0].channel), out.channel("imu", encoding="raw")
        for n, packet in enumerate(packets):
            camera.send(packet.payload, n * 10**7, flags=packet.keyframe)
            imu.send_many([b""] * 2, [n * 10**7, n * 10**7 + 1])
    with own_bus.connect() as loop, Service(own_bus, "replay") as replay:
        samples = loop.subscribe()
        late = {"channel": "imu", "type": "delay", "delay_us": 50_000}
        loop.replays.start("in.rec", "p", faults=[late], loop=True)
        got = take(samples, 60)
        replay.stop(how)
        newcomer = loop.subscribe("map", "v")
        replay.start()
        while not any(sample.missed for sample in got):
            got += take(samples, 1)
        got += take(samples, 150)
        firsts = {s.channel: s for s in reversed(take(newcomer, 60))}
        assert (firsts["map"].payload, firsts["v"].flags) == (b"map", 1)
    by_channel = {name: [s for s in got if s.channel == name] for name in ("map", "v", "imu")}
    assert len({s.sequence for s in by_channel["map"]}) == len(by_channel["map"])
    assert_accounted_for(by_channel["imu"])
    # Those that the fault was holding back, and after a kill at most what was on its way.
    assert 0 < sum(sample.missed for sample in by_channel["imu"]) <= 30
    for n, sample in enumerate(by_channel["v"]):
        assert (sample.sequence, sample.missed) == (n, 0)
        assert sample.array().mean() == pytest.approx(n * 5 % 250, abs=3)


def test_after_a_crash_the_configurations_jobs_go_on_and_after_a_stop_they_begin_anew(own_bus):
    own_bus.data.mkdir(exist_ok=True)
    with Writer(own_bus.data / "in.rec") as out:
        out.channel("a", encoding="raw").send_many([b""] * 3, [0, 10**9, 2 * 10**9])
    own_bus.config.write_text("""jobs:
      - {name: p, replay: {recording: in.rec, paused: true}}
      - {name: q, replay: {recording: in.rec, paused: true, prefix: q}}
    """)
    with own_bus.connect() as loop, Service(own_bus, "replay") as replay:
        loop.replays.get("p").seek(to_s=1.5)
        loop.jobs.stop("q")
        for how, names, position in (signal.SIGKILL, "p", 1.5), (signal.SIGTERM, "pq", 0):
            replay.stop(how)
            replay.start()
            assert [s.job.name for s in loop.jobs.list() if s.state == JOB_STATE_RUNNING] == [
                *names
            ]
            assert loop.replays.get("p").status().position_s == position


@given(st.lists(st.lists(st.integers(0, 2**64) | st.text(max_size=3000)), min_size=1, max_size=8))
def test_a_checkpoint_gives_what_was_saved_last(tmp_path_factory, states):
    path = tmp_path_factory.mktemp("checkpoint") / "job" / "state"
    writer = Checkpoint(path)
    for state in states:
        writer.save(state)
        assert Checkpoint(path).load() == state


def test_a_checkpoint_that_is_damaged_or_from_another_boot_counts_as_empty(tmp_path, monkeypatch):
    Checkpoint(path := tmp_path / "state").save([1])
    whole = path.read_bytes()
    for content in b"", whole[:9], b"\7" + whole[1:], bytes(len(whole)):
        path.write_bytes(content)
        assert Checkpoint(path).load() is None
    path.write_bytes(whole)
    assert Checkpoint(path).load() == [1]
    monkeypatch.setattr(checkpoint, "boot_id", lambda: "another")
    assert Checkpoint(path).load() is None
