"""A subscriber here, and a publisher there."""

import queue
import time

import numpy as np
import pytest

import sensorloop
from sensorloop.bus.access import Access
from sensorloop.sample import Flag
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.bus_pb2_grpc import BusServiceStub
from tests.hosts.cluster import TOKEN, listed, received_bytes
from tests.processes import PATIENCE, eventually, take

MIB = 1 << 20


def test_a_subscription_misses_nothing_of_channels_old_or_new(pair, here, there):
    old = there.publisher("both/old", encoding="raw")
    old.send(b"before", time_ns=0)
    old.flush()
    samples = here.subscribe("both/*")
    new = there.publisher("both/new", encoding="raw")
    for number in range(1, 2001):
        (old, new)[number % 2].send(b"%d" % number, time_ns=number)
    got = take(samples, 2000)
    assert [(s.time_ns, bytes(s.payload)) for s in got] == [(n, b"%d" % n) for n in range(1, 2001)]
    assert samples.hosts == {"both/old": pair[1].name, "both/new": pair[1].name}
    assert not samples.missed.total()
    assert not samples.interrupted
    there.close()
    eventually(lambda: not samples.wait(0) and samples.ended)


def test_many_subscribers_cost_one_copy_and_none_cost_nothing(pair, here, there):
    frames = np.random.default_rng(0).integers(0, 256, (8, MIB), np.uint8)
    camera, before = there.publisher("one-copy", encoding="raw"), received_bytes(here)
    camera.send(frames[0], time_ns=0)
    camera.flush()
    with pair[0].connect(shared_memory=False) as inline:
        subscriptions = [loop.subscribe("one-copy") for loop in (here, here, inline, there)]
        camera.send_many(frames, times_ns=range(8))
        for samples in subscriptions:
            assert [s.payload for s in take(samples, 8)] == [frame.data for frame in frames]
            assert not samples.wait(0.02)
            samples.close()
    eventually(lambda: not listed(there, "one-copy").subscribers)
    assert 8 * MIB < received_bytes(here) - before < 8.1 * MIB


def test_plain_grpc_gets_another_hosts_channel(pair, there):
    requests = queue.SimpleQueue()
    requests.put(pb.SubscribeRequest(start={"patterns": ["plain"]}))
    with Access(TOKEN).channel(pair[0].address) as channel:
        responses = BusServiceStub(channel).Subscribe(iter(requests.get, None), timeout=PATIENCE)
        next(responses)
        there.publisher("plain", encoding="raw").send(b"x" * MIB, time_ns=7)
        assert next(responses).announcements[0].host == pair[1].name
        (batch,) = next(responses).batches
        assert (batch.time_ns, batch.payload) == ([7], b"x" * MIB)
        requests.put(None)


@pytest.mark.parametrize("size", [300, MIB])
def test_compression_shrinks_the_link_and_changes_nothing(here, there, size):
    noise = np.random.default_rng(0).bytes(size)
    payloads = [bytes([n % 256]) * size for n in range(min(2000, 8 * MIB // size))]
    samples, before = here.subscribe(f"zip{size}", compress=True), received_bytes(here)
    there.publisher(f"zip{size}", encoding="raw").send_many(
        [*payloads, noise, b""], range(len(payloads) + 2)
    )
    assert [s.payload for s in take(samples, len(payloads) + 2)] == [*payloads, noise, b""]
    assert received_bytes(here) - before < size * len(payloads) / 4


def test_a_latched_sample_outlives_its_publisher_until_it_is_replaced(here, there):
    with there.publisher("map", encoding="raw", latched=True) as first:
        first.send(b"old", time_ns=1)
    early = here.subscribe("map")
    assert take(early, 1)[0].payload == b"old" == take(here.subscribe("map"), 1)[0].payload
    second = there.publisher("map", encoding="raw", latched=True)
    second.send(b"new", time_ns=2)
    assert take(early, 1)[0].payload == b"new" == take(here.subscribe("map"), 1)[0].payload
    second.close(unlatch=True)
    eventually(lambda: not listed(here, "map"))
    assert not here.subscribe("map").wait(0.05)


def test_late_subscribers_of_video_start_at_its_keyframe(here, there):
    video = there.publisher("video", encoding="h264", width=64, height=64)
    for number in range(5):
        video.send(b"%d" % number, number, flags=Flag.KEYFRAME * (number % 3 == 0))
    video.flush()
    first = here.subscribe("video")
    assert [s.time_ns for s in take(first, 2)] == [3, 4]
    video.send(b"5", 5)
    assert take(first, 1)[0].time_ns == 5
    assert [s.time_ns for s in take(here.subscribe("video"), 3)] == [3, 4, 5]


def test_a_full_subscriber_holds_back_its_publisher_and_no_other_channel(here, there):
    stalled, other = here.subscribe("full", queue_bytes=MIB), here.subscribe("free")
    full, sent = there.publisher("full", encoding="raw"), 0

    def flood():
        nonlocal sent
        for sent in range(200):
            full.send(bytes(MIB), sent)

    with pytest.raises(sensorloop.WaitError, match=r"\(pid \d+ on .* on the host a:\d+ is full"):
        flood()
    there.publisher("free", encoding="raw").send(b"x", 1)
    assert take(other, 1)[0].payload == b"x"
    assert [stalled.receive(PATIENCE).time_ns for _ in range(sent)] == list(range(sent))
    assert not stalled.missed.total()


@pytest.mark.parametrize(("live", "latest"), [(True, False), (False, True)])
def test_a_live_publisher_or_a_latest_subscriber_never_waits(here, there, live, latest):
    name = f"fast{live}"
    samples = here.subscribe(name, queue_bytes=4 * MIB, latest=latest)
    camera = there.publisher(name, encoding="raw", live=live)
    for number in range(150):
        camera.send(bytes(MIB), number)
    camera.close()
    count = 0
    while count + samples.missed[name] < 150:
        count += samples.wait(0.05) and bool(samples.receive())
    assert count + samples.missed[name] == 150
    assert 0 < count < 150


def test_a_lossless_subscriber_beside_a_latest_one_gets_all(here, there):
    newest, imu = here.subscribe("mixed", latest=True), there.publisher("mixed", encoding="raw")
    imu.send_many([b""] * 100, range(100))
    eventually(lambda: newest.receive(PATIENCE).time_ns == 99)
    every = here.subscribe("mixed")
    imu.send_many([b""] * 100, range(100, 200))
    assert [s.time_ns for s in take(every, 100)] == list(range(100, 200))
    assert not every.missed.total()


def test_a_due_time_is_kept_and_stays_on_its_host(here, there):
    samples, due_ns = here.subscribe("due"), time.monotonic_ns() + 200_000_000
    with there.publisher("due", encoding="raw") as publisher:
        publisher.send(b"", 1, due_ns=due_ns)
    assert take(samples, 1)[0].due_ns == 0
    assert time.monotonic_ns() >= due_ns


@pytest.mark.parametrize("step_ns", [1, 100_000])
def test_samples_that_were_held_keep_their_order_across_channels(here, there, step_ns):
    samples, due_ns = here.subscribe("held/*"), time.monotonic_ns() + 500_000_000
    publishers = [there.publisher(f"held/{n}", encoding="raw") for n in range(4)]
    for n in range(400):
        publishers[n % 4].send(b"", n, due_ns=due_ns + n * step_ns)
    for publisher in publishers:
        publisher.close()
    assert [s.time_ns for s in take(samples, 400)] == list(range(400))


def test_lockstep_does_not_wait_for_another_host(here, there):
    samples, steps = here.subscribe("steps"), there.publisher("steps", encoding="raw")
    there.begin_lockstep()
    steps.send_many([b""] * 5, range(5))
    assert there.settle(PATIENCE)
    assert [s.time_ns for s in take(samples, 5)] == list(range(5))


def test_a_name_has_one_publisher_among_all_hosts(pair, here, there):
    with there.publisher("taken", encoding="raw"):
        assert eventually(lambda: listed(here, "taken")).host == pair[1].name
        with pytest.raises(sensorloop.ConflictError, match=f"taken is already .* {pair[1].name}"):
            here.publisher("taken", encoding="raw")
    eventually(lambda: not listed(here, "taken"))
    here.publisher("taken", encoding="raw")


def test_a_description_can_change_without_a_loss(here, there):
    samples, first = here.subscribe("changing"), there.publisher("changing", encoding="raw")
    first.send(b"1", 1)
    there.publisher("changing", encoding="json", replacing=first).send(b"2", 2)
    assert [s.info.encoding for s in take(samples, 2)] == ["raw", "json"]
    assert not samples.interrupted


def test_a_local_connection_hears_no_other_host(pair, here, there):
    with pair[0].connect(local=True) as loop:
        own, both = loop.subscribe("near/*"), here.subscribe("near/*")
        there.publisher("near/far", encoding="raw").send(b"", 1)
        take(both, 1)
        here.publisher("near/own", encoding="raw").send(b"", 2)
        assert take(own, 1)[0].channel == "near/own"


def test_jobs_on_two_hosts_cannot_feed_each_other(pair):
    with pair[0].connect(job="one") as one, pair[1].connect(job="two") as two:
        _kept = one.batches("x", outputs=["y"])
        with pytest.raises(sensorloop.InvalidError, match="would feed each other"):
            two.batches("y", outputs=["x"])


def test_pictures_from_a_host_without_an_encoder_are_a_clear_error(here, there):
    there.publisher("bare", encoding="bgr8", width=64, height=64)
    with pytest.raises(sensorloop.Error, match=r"the host b:\d+: the encoder service is not"):
        here.subscribe("bare", encode="scene")


def test_a_latched_sample_goes_when_another_host_takes_the_channel(here, there):
    for loop, payload in (there, b"old"), (here, b"new"):
        with loop.publisher("moved", encoding="raw", latched=True) as publisher:
            publisher.send(payload, 1)
        eventually(lambda: (status := listed(here, "moved")) and not status.publisher)
    eventually(lambda: listed(there, "moved").host)
    for loop in here, there:
        samples = loop.subscribe("moved")
        assert take(samples, 1)[0].payload == b"new"
        assert not samples.wait(0.05)
