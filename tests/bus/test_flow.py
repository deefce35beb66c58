import threading
import time

import numpy as np
import pytest

import sensorloop
from tests.processes import PATIENCE, eventually, take

MEGABYTE = bytes(1 << 20)


@pytest.fixture
def impatient(bus, shared_memory):
    with sensorloop.connect(bus.address, shared_memory=shared_memory, stall_seconds=0.7) as loop:
        yield loop


def fill(publisher):
    """Sends until the publisher gives up; returns how many went, and the error."""
    for sent in range(1000):
        try:
            publisher.send(MEGABYTE, time_ns=sent)
        except sensorloop.WaitError as error:
            return sent, error
    raise AssertionError("the queue is not bounded")


def test_a_stalled_subscriber_is_named_loses_nothing_and_disturbs_no_other_channel(impatient, bus):
    with sensorloop.connect(bus.address, name="sleepy-planner") as other:
        stalled = other.subscribe("held", queue_bytes=4 << 20)
        publisher = impatient.publisher("held", encoding="raw")
        sent, error = fill(publisher)
        assert "sleepy-planner" in str(error)
        assert sent <= 4 + 16

        free = impatient.subscribe("free")
        impatient.publisher("free", encoding="raw").send(b"ok", time_ns=0)
        assert take(free, 1)[0].payload == b"ok"

        assert [sample.time_ns for sample in take(stalled, sent)] == list(range(sent))
        publisher.send(b"", time_ns=-1)
        (sample,) = take(stalled, 1)
        assert (sample.sequence, sample.missed) == (sent, 0)


def test_a_slow_subscriber_paces_the_publisher(loop):
    samples = loop.subscribe("paced", queue_bytes=1 << 20)
    publisher = loop.publisher("paced", encoding="raw")
    sending = threading.Thread(target=lambda: [publisher.send(MEGABYTE, n) for n in range(200)])
    sending.start()
    for expected in range(200):
        assert samples.receive(PATIENCE)[1:3] == (expected, expected)
        assert publisher.counter <= expected + 20
    sending.join()
    assert not samples.missed


def test_working_through_one_large_batch_counts_as_progress(impatient):
    samples = impatient.subscribe("grinding", queue_bytes=1)
    publisher = impatient.publisher("grinding", encoding="raw")
    publisher.send_many([b"x"] * 40, times_ns=range(40))

    def grind():
        for sample in samples:
            if len(sample.payload) == 1:
                time.sleep(0.05)

    grinding = threading.Thread(target=grind)
    grinding.start()
    started = time.monotonic()
    for n in range(20):
        publisher.send(MEGABYTE, time_ns=n)
    assert time.monotonic() - started > 1.4
    samples.close()
    grinding.join()


@pytest.mark.parametrize("how", ["close", "forget"])
def test_a_subscriber_that_leaves_frees_the_publisher(impatient, how):
    samples = impatient.subscribe("left", queue_bytes=1)
    publisher = impatient.publisher("left", encoding="raw")
    fill(publisher)
    if how == "close":
        samples.close()
    del samples
    for n in range(50):
        publisher.send(MEGABYTE, time_ns=n)
    assert not impatient.channels().subscribers


def test_a_live_sensor_goes_on_and_only_the_full_subscriber_loses_samples(loop):
    full, roomy = loop.subscribe("live", queue_bytes=5 << 20), loop.subscribe("live")
    sensor = loop.publisher("live", encoding="raw", live=True)
    for n in range(60):
        sensor.send(MEGABYTE, time_ns=n)
    sensor.flush()
    assert [sample.time_ns for sample in take(roomy, 60)] == list(range(60))
    assert [sample.time_ns for sample in take(full, 4)] == [0, 1, 2, 3]
    eventually(lambda: not full.wait(0.01) and full.missed["live"] == 56)
    assert [status.dropped for status in loop.channels().channels if status.publisher] == [56]
    sensor.send(b"", time_ns=60)
    assert take(full, 1)[0].missed == 56
    assert (full.missed["live"], roomy.missed["live"]) == (56, 0)


def test_a_full_subscriber_still_gets_a_live_latched_channels_last_sample(loop):
    full = loop.subscribe("state", queue_bytes=3 << 20)
    sensor = loop.publisher("state", encoding="raw", live=True, latched=True)
    for n in range(10):
        sensor.send(MEGABYTE, time_ns=n)
    sensor.flush()
    assert [(s.time_ns, s.missed) for s in take(full, 3)] == [(0, 0), (1, 0), (9, 7)]
    sensor.close(unlatch=True)


def test_latest_gives_the_newest_of_each_channel_and_holds_nobody_back(impatient):
    latest = impatient.subscribe("new/*", latest=True, queue_bytes=1)
    big, small = (impatient.publisher(f"new/{n}", encoding="raw") for n in ("big", "small"))
    for round_ in range(3):
        for n in range(40):
            big.send(MEGABYTE, time_ns=100 * round_ + n)
        rows = np.arange(100_000, dtype=np.uint8).reshape(100, -1)
        small.send_many(rows, times_ns=100 * round_ + np.arange(100))
        small.flush()
        newest = {sample.channel: sample for sample in take(latest, 2)}
        assert (newest["new/big"].time_ns, newest["new/big"].missed) == (100 * round_ + 39, 39)
        assert (newest["new/small"].payload, newest["new/small"].missed) == (rows[-1].data, 99)
        assert not latest.wait(0.01)
    assert latest.missed == {"new/big": 3 * 39, "new/small": 3 * 99}


def test_losses_upstream_are_passed_on(loop):
    samples = loop.subscribe("upstream")
    loop.publisher("upstream", encoding="raw").send(b"", time_ns=0, missed=3)
    assert take(samples, 1)[0].missed == samples.missed["upstream"] == 3


def test_short_lived_publishers_are_held_back_like_any_other(loop):
    samples = loop.subscribe("brief", queue_bytes=2 << 20)

    def send():
        for n in range(20):
            with loop.publisher("brief", encoding="raw") as publisher:
                publisher.send_many([MEGABYTE] * 4, times_ns=[n] * 4)

    sending = threading.Thread(target=send)
    sending.start()
    for n in range(80):
        assert samples.receive(PATIENCE).time_ns == n // 4
        assert loop.channels().subscribers[-1].backlog_bytes < 8 << 20
    sending.join()


def test_a_poll_brings_the_last_loss_with_it(loop):
    batches = loop.batches("behind", queue_bytes=3 << 20)
    sensor = loop.publisher("behind", encoding="raw", live=True)
    sensor.send_many([MEGABYTE] * 10, times_ns=range(10))
    sensor.flush()
    batches.poll()
    while batches.polls:
        batches.receive(PATIENCE)
    assert [count for _, count in batches.trailing_gaps()] == [8]


def test_late_and_latest_subscribers_of_video_start_at_a_keyframe(loop):
    video = loop.publisher("video", encoding="h264")
    latest = loop.batches("video", latest=True)
    for n in range(8):
        video.send(bytes([n]) * 100_000, time_ns=n, flags=sensorloop.Flag.KEYFRAME * (n % 5 == 0))
    video.flush()
    late = take(loop.subscribe("video"), 3)
    assert [(s.time_ns, s.payload[-1], s.missed) for s in late] == [(n, n, 0) for n in (5, 6, 7)]
    assert [batch.data[0] for batch in eventually(lambda: latest.receive(PATIENCE))] == [5, 6, 7]
    video.close()
    assert not loop.subscribe("video").wait(0.02)
