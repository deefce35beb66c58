"""The API as another language sees it: generated stubs and no SDK."""

import queue
import struct

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop.bus.wire import Frames
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.bus_pb2_grpc import BusServiceStub
from tests.processes import PATIENCE, eventually, take

GREY = {"name": "grey", "encoding": "mono8", "image": {"width": 2, "height": 2}}


@pytest.fixture
def channel(bus):
    with grpc.insecure_channel(bus.address) as opened:
        yield opened


def publish(channel, *requests):
    messages = [pb.PublishRequest(**request) for request in requests]
    responses = BusServiceStub(channel).Publish(iter(messages), timeout=PATIENCE)
    return {s.stream: s.failure.message for r in responses for s in r.states if s.failure.message}


def test_times_and_payloads_are_all_that_a_publisher_has_to_give(channel, loop):
    samples = loop.subscribe("grey")
    batches = [{"time_ns": [5, 6], "payload": b"aaaabbbb"}, {"time_ns": [7], "payload": b"cccc"}]
    assert publish(channel, {"open": [{"channel": GREY}]}, {"batches": batches}) == {}
    assert [(s.sequence, s.time_ns, s.array().tobytes()) for s in take(samples, 3)] == [
        (0, 5, b"aaaa"),
        (1, 6, b"bbbb"),
        (2, 7, b"cccc"),
    ]


def test_a_subscriber_needs_one_request_and_gets_shared_memory_inline(channel, bus):
    start = pb.SubscribeRequest(start={"patterns": ["frames"], "queue_bytes": 1})
    responses = BusServiceStub(channel).Subscribe(iter([start]), timeout=PATIENCE)
    next(responses)
    with sensorloop.connect(bus.address) as loop:
        publisher = loop.publisher("frames", encoding="raw")
        assert next(responses).announcements[0].channel.name == "frames"
        for n in range(40):
            publisher.send(bytes([n]) * (1 << 20), time_ns=n)
            (batch,) = next(responses).batches
            assert (batch.counter, batch.payload) == (n, bytes([n]) * (1 << 20))
    responses.cancel()


@pytest.mark.parametrize(
    ("description", "batch", "message"),
    [
        (GREY, {"time_ns": [0], "payload": b"abc"}, "4 bytes, not 3"),
        (GREY, {"time_ns": [0], "size": [4], "payload": b"abcde"}, "add to 4"),
        (GREY, {"time_ns": [0], "flags": [1, 1], "payload": b"abcd"}, "2 entries in flags"),
        (GREY, {"time_ns": [0], "due_ns": [2**62], "payload": b"abcd"}, "the limit is 60 s"),
        (GREY, {"time_ns": [0], "counter": 2**63, "payload": b"abcd"}, "counter"),
        ({"name": "grey", "encoding": "raw"}, {"time_ns": [0, 0], "size": [-1, 1]}, "-1 bytes"),
        ({"name": "grey", "encoding": "mp3"}, {"time_ns": [0]}, "unknown encoding 'mp3'"),
    ],
)
def test_a_bad_stream_gets_one_error_and_the_other_goes_on(
    channel, bus, description, batch, message
):
    good = {"stream": 2, "channel": {"name": "good", "encoding": "raw"}}
    with sensorloop.connect(bus.address) as loop:
        samples = loop.subscribe("good", "grey")
        failures = publish(
            channel,
            {
                "open": [{"stream": 1, "channel": description}, good],
                "batches": [{"stream": 1, **batch}, {"stream": 2, "time_ns": [9]}],
            },
        )
        assert list(failures) == [1]
        assert message in failures[1]
        assert take(samples, 1)[0].channel == "good"


def test_a_publisher_that_ignores_acknowledgements_is_held_back_by_the_transport(channel, bus):
    with sensorloop.connect(bus.address) as loop:
        samples = loop.subscribe("flood", queue_bytes=1)
        requests = queue.SimpleQueue()
        requests.put(pb.PublishRequest(open=[{"channel": {"name": "flood", "encoding": "raw"}}]))
        request = pb.PublishRequest(batches=[{"time_ns": [0], "payload": bytes(2 << 20)}])
        for _ in range(150):
            requests.put(request)
        requests.put(None)
        responses = BusServiceStub(channel).Publish(iter(requests.get, None))
        eventually(lambda: loop.channels().subscribers[0].backlog_bytes >= 160 << 20)
        for n in range(150):
            assert loop.channels().subscribers[0].backlog_bytes < 170 << 20
            assert samples.receive(PATIENCE).sequence == n
        assert max(response.handled for response in responses) == 151


def test_a_refusal_is_a_status_code(channel):
    responses = BusServiceStub(channel).Subscribe(iter([pb.SubscribeRequest()]), timeout=PATIENCE)
    with pytest.raises(grpc.RpcError) as refusal:
        list(responses)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_health_and_reflection_answer(channel):
    request = health_pb2.HealthCheckRequest(service="sensorloop.v1.BusService")
    assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "sensorloop.v1.BusService" in database.get_services()
    assert database.FindFileContainingSymbol("sensorloop.v1.SampleBatch").message_type


@given(st.lists(st.sampled_from([0, 1, 100, 262_140, 262_144, 600_000]), max_size=8), st.randoms())
def test_frames_are_found_however_the_bytes_are_cut(sizes, random):
    bodies = [bytes([n]) * size for n, size in enumerate(sizes)]
    stream = memoryview(b"".join(struct.pack("<I", len(body)) + body for body in bodies))
    frames, found = Frames(), []
    while stream:
        space = frames.space()
        size = min(len(space), len(stream), random.choice([1, 3, 90_000, 10**6]))
        assert size
        space[:size], stream = stream[:size], stream[size:]
        frames.filled(size)
        found += [bytes(body) for body in iter(frames.take, None)]
    assert found == bodies
