"""What a restart costs reaches subscribers and recordings as a gap, and nothing comes twice."""

import signal
import threading
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop import Flag, Recording, Writer
from sensorloop.bus.wire import Position
from sensorloop.rec.verify import verify
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_runtime import checkpoint
from sensorloop_runtime.checkpoint import Checkpoint
from tests.encoder.pictures import ramp
from tests.osi.worlds import HOST, frame
from tests.processes import Service, eventually, take

GREY = {"encoding": "mono8", "width": 64, "height": 64}
ENDINGS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])


def picture(n):
    return np.full((64, 64), n * 5 % 250, np.uint8)


def assert_accounted_for(samples):
    assert [b.sequence - a.sequence - 1 for a, b in pairwise(samples)] == [
        s.missed for s in samples[1:]
    ]


@ENDINGS
@pytest.mark.slow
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


@pytest.mark.slow
def test_an_input_that_had_gone_for_a_while_goes_on_without_a_gap(own_bus):
    with own_bus.connect() as loop, Service(own_bus, "encoder") as encoder:
        loop.jobs.create({"name": "e", "encode": {"channels": "cam"}})
        samples = loop.subscribe("cam/encoded")
        with loop.publisher("cam", **GREY) as camera:
            for n in range(20):
                camera.send(picture(n), time_ns=n)
            take(samples, 20)
        # As the replay service leaves it, which is the first to stop and the last to start.
        eventually(lambda: not loop.channels().channels)
        encoder.stop()
        encoder.start()
        again = loop.publisher(camera.channel, start=Position(camera.epoch, camera.counter))
        again.send(picture(20), time_ns=20, sequence=20)
        assert [(s.sequence, s.missed) for s in take(samples, 1)] == [(20, 0)]


@pytest.mark.slow
def test_what_a_job_has_made_of_a_latched_sample_does_not_come_twice(own_bus):
    with own_bus.connect() as loop, Service(own_bus, "encoder") as encoder:
        loop.jobs.create({"name": "e", "encode": {"channels": "map"}})
        samples, source = loop.subscribe("map/*"), loop.publisher("map", **GREY, latched=True)
        source.send(picture(0), time_ns=0)
        source.send(picture(1), time_ns=1)
        take(samples, 2)
        for how in signal.SIGKILL, signal.SIGTERM:
            encoder.stop(how)
            encoder.start()
            eventually(lambda: loop.jobs.list()[0].outputs)
        assert [s.sequence for s in take(loop.subscribe("map/*"), 1)] == [1]
        source.send(picture(2), time_ns=2)
        (sample,) = take(samples, 1)
        assert (sample.sequence, sample.missed, sample.flags) == (2, 0, Flag.KEYFRAME)


@pytest.mark.slow
def test_a_sensor_with_a_rate_and_a_latency_has_no_gap_where_a_stop_has_cost_nothing(own_bus):
    sensors = [{"name": "fast"}, {"name": "slow", "rate_hz": 10, "latency_ms": 30}]
    with own_bus.connect() as loop, Service(own_bus, "osi") as osi:
        loop.jobs.create({"name": "s", "sense": {"channel": "truth", "rig": {"sensors": sensors}}})
        fast, slow = loop.subscribe("truth/fast"), loop.subscribe("truth/slow")
        truth = loop.publisher("truth", encoding="raw")

        def send(numbers):
            for n in numbers:
                truth.send(frame(HOST, time_ns=n * 10**7).SerializeToString(), n * 10**7)
            truth.flush()

        send(range(18))
        take(fast, 18)
        for first, missed in (18, 0), (38, 3):
            osi.stop()
            send(range(first - missed, first))
            osi.start()
            send(range(first, first + 17))
            assert [s.missed for s in take(fast, 17)] == [missed] + [0] * 16
        osi.stop()
        osi.start()
        assert [s.missed for s in take(slow, 6)] == [0, 0, 0, 0, 3, 0]


@pytest.mark.slow
def test_a_job_on_video_goes_on_at_the_keyframe_after_a_gap(own_bus):
    packets = ramp(42)
    with own_bus.connect() as loop, Service(own_bus, "preprocess"):
        chain = {"resize": {"width": 32, "height": 32}}
        loop.jobs.create({"name": "p", "preprocess": {"channels": "v", "chain": chain}})
        samples, camera = loop.subscribe("v/*"), loop.publisher(packets[0].channel)
        for n in 0, 38, 39, 40, 41:
            flags, missed = packets[n].keyframe, 37 * (n == 38)
            camera.send(packets[n].payload, n, sequence=n, flags=flags, missed=missed)
        got = [(s.sequence, s.missed, round(s.array().mean() / 5)) for s in take(samples, 3)]
        assert got == [(0, 0, 0), (40, 39, 40), (41, 0, 41)]


@pytest.mark.slow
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
@pytest.mark.slow
def test_video_that_the_bus_gives_again_is_recorded_once_and_decodes_throughout(own_bus, how):
    packets = ramp(12)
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
    packets = ramp(100)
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


@pytest.mark.slow
def test_video_that_a_fault_had_encoded_anew_is_right_after_a_restart(own_bus):
    own_bus.data.mkdir(exist_ok=True)
    packets = ramp(20)
    with Writer(own_bus.data / "in.rec") as out:
        camera = out.channel(packets[0].channel)
        for n, packet in enumerate(packets):
            camera.send(packet.payload, n * 10**7, flags=packet.keyframe)
    with own_bus.connect() as loop, Service(own_bus, "replay") as replay:
        samples = loop.subscribe()
        player = loop.replays.start("in.rec", "p", paused=True)
        player.add_fault("v", "blackout")
        player.step(5)
        player.remove_fault()
        player.step(2)
        take(samples, 7)
        replay.stop(signal.SIGKILL)
        replay.start()
        player.resume()
        while (sample := take(samples, 1)[0]).sequence < 19:
            assert not sample.missed
            assert np.abs(sample.array() - picture(sample.sequence).astype(int)).max() <= 3


@pytest.mark.slow
def test_video_whose_last_packets_a_fault_had_dropped_does_not_come_twice(own_bus):
    own_bus.data.mkdir(exist_ok=True)
    packets = ramp(40)
    with Writer(own_bus.data / "in.rec") as out:
        camera = out.channel(packets[0].channel)
        for n, packet in enumerate(packets):
            camera.send(packet.payload, n * 10**8, flags=packet.keyframe)
    with own_bus.connect() as loop, Service(own_bus, "replay") as replay:
        samples = loop.subscribe()
        outage = {"channel": "v", "type": "drop", "start_s": 0.25}
        player = loop.replays.start("in.rec", "p", faults=[outage])
        assert [s.sequence for s in take(samples, 3)] == [0, 1, 2]
        eventually(lambda: player.status().position_s > 0.45)
        player.pause()
        player.remove_fault()
        replay.stop(signal.SIGKILL)
        replay.start()
        player.resume()
        assert [s.sequence for s in take(samples, 2)] == [3, 4]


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


def test_a_job_goes_on_though_the_disk_is_full(own_bus):
    with own_bus.connect() as loop, Service(own_bus, "replay") as replay:
        with Writer(own_bus.data / "in.rec") as out:
            out.channel("a", encoding="raw").send(b"", 0)
        loop.replays.start("in.rec", "p", wait_for_subscribers=1)
        replay.stop(signal.SIGKILL)
        (own_bus.data / "jobs/replay/p.new").symlink_to("/dev/full")
        replay.start()
        assert [status.state for status in loop.jobs.list()] == [JOB_STATE_RUNNING]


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
