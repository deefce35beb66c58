import time
from dataclasses import replace

import numpy as np

from tests.encoder.pictures import ramp
from tests.processes import PATIENCE, eventually, take

MS = 1_000_000


def timed(samples, count):
    return [(samples.receive(PATIENCE), time.monotonic_ns()) for _ in range(count)]


def test_samples_come_in_due_order_and_never_early(loop):
    samples = loop.subscribe("due/*")
    start = time.monotonic_ns() + 200 * MS
    for number in range(3):
        due = start + (np.arange(50) * 3 + 2 - number) * MS
        rows = np.full((50, 2000), number, np.uint8)
        loop.publisher(f"due/{number}", encoding="raw").send_many(rows, times_ns=due, due_ns=due)
    received = timed(samples, 150)
    assert [sample.due_ns for sample, _ in received] == [start + n * MS for n in range(150)]
    assert all(at >= sample.due_ns for sample, at in received)
    assert all(set(sample.payload) == {int(sample.channel[-1])} for sample, _ in received)
    assert not samples.missed


def test_video_gives_right_pictures_whichever_way_its_samples_were_held(loop):
    samples, packets = loop.subscribe("held/*"), ramp(6)
    camera = loop.publisher(replace(packets[0].channel, name="held/video"))
    due = time.monotonic_ns() - 200 * MS
    for n, packet in enumerate(packets):
        # Every other one is due no later than the last, and so is held as a finished sample.
        camera.send(packet.payload, n, flags=packet.keyframe, due_ns=due + n // 2 * MS)
        camera.flush()
    assert [round(s.array().mean() / 5) for s in take(samples, 6)] == list(range(6))


def test_a_subscriber_that_reads_late_still_gets_due_order(loop):
    samples = loop.subscribe("late/*")
    first, second = (loop.publisher(f"late/{n}", encoding="raw") for n in range(2))
    now = time.monotonic_ns()
    second.send(b"", time_ns=2, due_ns=now + 109 * MS)
    first.send(b"", time_ns=1, due_ns=now + 101 * MS)
    time.sleep(0.15)
    assert [sample.time_ns for sample in take(samples, 2)] == [1, 2]


def test_a_held_sample_delays_its_own_channel_alone(loop):
    samples = loop.subscribe("hold/*")
    held, other = (loop.publisher(f"hold/{name}", encoding="raw") for name in ("a", "b"))
    due = time.monotonic_ns() + 500 * MS
    held.send(b"", time_ns=1, due_ns=due)
    held.send(b"", time_ns=2)
    held.close()
    other.send(b"", time_ns=0)
    received = timed(samples, 3)
    assert [sample.time_ns for sample, _ in received] == [0, 1, 2]
    assert received[1][1] >= due


def test_the_bus_itself_holds_samples_for_those_who_do_not_release_them(loop):
    batches = loop.batches("plain")
    due = time.monotonic_ns() + 50 * MS
    loop.publisher("plain", encoding="raw").send(b"", time_ns=0, due_ns=due)
    while not batches.receive(PATIENCE):
        pass
    assert time.monotonic_ns() >= due


def test_a_short_wait_before_the_due_time_ends_empty_and_loses_nothing(loop):
    samples = loop.subscribe("polled")
    due = time.monotonic_ns() + 30 * MS
    loop.publisher("polled", encoding="raw").send(b"", time_ns=0, due_ns=due)
    while not samples.wait(0.0002):
        pass
    assert next(samples).due_ns == due <= time.monotonic_ns()


def test_a_subscriber_that_polls_reports_all_of_a_samples_lateness(loop):
    samples, imu = loop.subscribe("polled"), loop.publisher("polled", encoding="raw")
    due_ns = time.monotonic_ns()
    while time.monotonic_ns() < due_ns + 300_000_000:
        assert not samples.wait(0.001)
    assert not samples.wait(0)
    imu.send(b"", time_ns=0, due_ns=due_ns)
    eventually(lambda: samples.wait(0))
    next(samples)
    samples.close()

    def reported_ns():
        (status,) = (c for c in loop.channels().channels if c.channel.name == "polled")
        return status.lateness.max_ns

    assert eventually(reported_ns) >= 300_000_000
