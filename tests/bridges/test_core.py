"""Each way in which simulator bridges are known to go wrong."""

import math
import re
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import sensorloop
from sensorloop import Channel, Flag
from sensorloop.bridges.simulators.feed import PLACEHOLDER, Feed, Reading
from sensorloop.bridges.simulators.running import Gone, follow
from sensorloop.bridges.simulators.stepped import Step, Stepped, drive
from tests.processes import PATIENCE, take

MS = 1_000_000
IMU = Channel("imu", "raw", "imu", clock="internal", rate_hz=100)
CAMERA = Channel("camera", "mono8", width=512, height=256, clock="gps", rate_hz=20)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def feed(loop, notes):
    return Feed(loop, notes.append, live=False)


class OneBuffer(Stepped):
    """Draws every frame into the same memory."""

    step_ns = 50 * MS

    def __init__(self, inputs=()):
        self.inputs = inputs

    def steps(self):
        frame = np.zeros((256, 512), np.uint8)
        for number in count():
            frame[:] = number
            yield Step(number * self.step_ns, [Reading(CAMERA, number * self.step_ns, frame)])


def test_frames_from_one_buffer_are_neither_torn_nor_repeated(loop, feed):
    samples = loop.subscribe("camera")
    drive(OneBuffer(), feed, threading.Event(), seconds=2, speed=math.inf)
    assert [np.unique(s.array()).tolist() for s in take(samples, 40)] == [[n] for n in range(40)]
    assert feed.tallies["camera"].samples == 40


def test_the_stamp_and_the_exposure_are_the_simulators_and_all_share_its_clock(loop, feed):
    samples = loop.subscribe("camera", "imu")
    feed.publish(Reading(CAMERA, 40 * MS, bytes(CAMERA.sample_bytes), exposure_ns=8 * MS))
    feed.publish(Reading(IMU, 45 * MS, b"a"))
    assert [(s.time_ns, s.exposure_ns) for s in take(samples, 2)] == [
        (40 * MS, 8 * MS),
        (45 * MS, 0),
    ]
    described = [Channel.from_proto(c.channel) for c in loop.channels().channels]
    assert {(c.clock, c.simulated) for c in described} == {("simulation", True)}


def test_a_sample_that_is_read_five_times_is_sent_once_and_its_true_rate_is_told(loop, feed, notes):
    samples = loop.subscribe("imu")
    for tick in range(60):
        for _ in range(5):
            feed.publish(Reading(IMU, tick * 50 * MS, b"at rest"))
    assert [(s.sequence, s.time_ns) for s in take(samples, 60)] == [
        (n, n * 50 * MS) for n in range(60)
    ]
    tally = feed.tallies["imu"]
    assert (tally.samples, tally.repeats, tally.rate_hz) == (60, 240, 20)
    assert notes == ["imu comes at 20 Hz, not at 100 Hz"]


def test_a_placeholder_is_never_healthy(loop, feed):
    samples, made_up = loop.subscribe("imu", "fake"), Channel("fake", "raw", metadata=PLACEHOLDER)
    for reading in (
        Reading(made_up, 0, b""),
        Reading(IMU, 0, b"", valid=False),
        Reading(IMU, 1, b""),
    ):
        feed.publish(reading)
    assert [s.flags for s in take(samples, 3)] == [Flag.INVALID, Flag.INVALID, 0]


def test_the_id_of_a_frame_whose_send_failed_is_not_used_again(loop, feed):
    samples, frame = loop.subscribe("camera"), bytes(CAMERA.sample_bytes)
    feed.publish(Reading(CAMERA, 0, frame))
    with pytest.raises(sensorloop.InvalidError):
        feed.publish(Reading(CAMERA, 1, frame[: len(frame) // 2]))
    feed.publish(Reading(CAMERA, 2, frame))
    assert [(s.sequence, s.missed) for s in take(samples, 2)] == [(0, 0), (2, 1)]
    assert (feed.tallies["camera"].samples, feed.tallies["camera"].missed) == (2, 1)


def test_ids_go_on_when_the_simulator_starts_again(loop, feed, notes):
    samples, runs = loop.subscribe("imu"), iter([(5, 6), (), (1, 2)])

    def stream(stop):
        yield from (Reading(IMU, time_ns, b"") for time_ns in next(runs, ()))
        raise Gone("it has gone")

    follow([stream], feed, threading.Event(), reconnect_seconds=0.3)
    assert [(s.sequence, s.time_ns) for s in take(samples, 4)] == [(0, 5), (1, 6), (2, 1), (3, 2)]
    assert notes == [
        "imu: the simulation has started again",
        "the simulator has stopped: it has gone",
    ]


def test_a_stream_that_fails_ends_the_others(feed):
    def idle(stop):
        stop.wait()
        yield from ()

    def absent(stop):
        yield from ()
        raise Gone("it never came")

    with pytest.raises(sensorloop.UnavailableError, match="never came"):
        follow([idle, absent], feed, threading.Event(), reconnect_seconds=0)


@pytest.mark.parametrize("how", [{"lockstep": True}, {"speed": 1e-6}])
def test_no_wait_holds_the_end_up(loop, feed, how):
    samples, stop = loop.subscribe("camera"), threading.Event()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(drive, OneBuffer(["control"]), feed, stop, **how)
        take(samples, 1)
        stop.set()
        run.result(PATIENCE)
    assert feed.tallies["camera"].samples == 1


def test_a_simulator_is_never_ahead_of_its_time(feed):
    started = time.monotonic()
    drive(OneBuffer(), feed, threading.Event(), seconds=1, speed=10)
    assert time.monotonic() - started >= 0.095


def test_the_adapter_in_the_manual_runs(loop, monkeypatch, tmp_path):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", loop.address)
    manual = (Path(__file__).parents[2] / "docs" / "bridges.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "adapter.py").write_text(program)
    samples = loop.subscribe("ball")
    runpy.run_path(str(tmp_path / "adapter.py"))
    heights = [float(s.array()["height"][0]) for s in take(samples, 100)]
    assert heights[0] == 10 > 5.2 > heights[-1] > 5


def test_a_subscription_does_not_end_when_the_simulation_starts_again(loop, feed, monkeypatch):
    samples, channel = loop.subscribe("again"), Channel("again", "raw")
    feed.publish(Reading(channel, 100, b"x"))
    assert samples.receive(PATIENCE).time_ns == 100
    open_publisher, ended_between = loop.publisher, []

    def watched(*arguments, **options):
        samples.wait(0.2)
        ended_between.append(samples.ended)
        return open_publisher(*arguments, **options)

    monkeypatch.setattr(loop, "publisher", watched)
    feed.publish(Reading(channel, 0, b"x"))
    assert samples.receive(PATIENCE).time_ns == 0
    assert ended_between == [False]
