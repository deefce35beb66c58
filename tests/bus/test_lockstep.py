"""Lockstep on the bus alone. tests/replay has it with jobs and recordings."""

import queue

import grpc
import pytest

import sensorloop
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.bus_pb2_grpc import BusServiceStub
from tests.processes import PATIENCE, eventually, take


def test_a_client_in_another_language_takes_part_by_reporting_each_response(bus, loop):
    requests = queue.SimpleQueue()
    requests.put(pb.SubscribeRequest(start={"patterns": ["steps"], "acknowledges": True}))
    with grpc.insecure_channel(bus.address) as channel:
        responses = BusServiceStub(channel).Subscribe(iter(requests.get, None), timeout=PATIENCE)
        next(responses)
        steps = loop.publisher("steps", encoding="raw")
        loop.begin_lockstep()
        steps.send_many([b"a", b"b"], [0, 1])
        assert next(responses).announcements
        for count, payload in (3, b"a"), (4, b"b"):
            response = next(responses)
            assert (response.lockstep, [b.payload for b in response.batches]) == (True, [payload])
            assert not loop.settle(0.05)
            requests.put(pb.SubscribeRequest(finished=count))
        assert loop.settle(PATIENCE)
        requests.put(None)


def test_an_output_whose_publisher_closes_within_the_step_keeps_its_place(bus, loop):
    with sensorloop.connect(bus.address, name="algorithm") as algorithm:
        inputs, outputs = algorithm.subscribe("in"), loop.subscribe("out/*")
        source = loop.publisher("in", encoding="raw")
        loop.begin_lockstep()
        source.send(b"", time_ns=0)
        take(inputs, 1)
        for name in "out/b", "out/a":
            with algorithm.publisher(name, encoding="raw") as output:
                output.send(b"", time_ns=0)
        assert not outputs.wait(0.05)
    assert [sample.channel for sample in take(outputs, 2)] == ["out/a", "out/b"]


def test_a_steps_outputs_can_be_larger_than_the_queue_that_they_go_to(bus, loop):
    with sensorloop.connect(bus.address, name="algorithm") as algorithm:
        inputs, outputs = algorithm.subscribe("in"), loop.subscribe("out", queue_bytes=1)
        source = loop.publisher("in", encoding="raw")
        output = algorithm.publisher("out", encoding="raw")
        loop.begin_lockstep()
        source.send(b"", time_ns=0)
        take(inputs, 1)
        for n in range(6):
            output.send(bytes(6 << 20), time_ns=n)
        inputs.close()
        assert [sample.time_ns for sample in take(outputs, 6)] == list(range(6))


def test_a_lockstep_does_not_outlive_the_bus(own_bus):
    loop = sensorloop.connect(own_bus.address)
    samples, source = loop.subscribe(), loop.publisher("in", encoding="raw")
    loop.begin_lockstep()
    source.send(b"", time_ns=0)
    take(samples, 1)
    own_bus.kill()
    for call in lambda: loop.settle(PATIENCE), loop.close:
        with pytest.raises(sensorloop.Error, match="and the lockstep with it"):
            call()
    own_bus.start()


def test_the_bus_knows_when_a_subscriber_first_asks_for_a_sample(loop):
    def asking():
        (own,) = [s for s in loop.channels().subscribers if s.start.patterns == ["ready"]]
        return own.asking

    with loop.subscribe("ready") as samples:
        assert not asking()
        assert not samples.wait(0)
        eventually(asking)
    eventually(lambda: not [s for s in loop.channels().subscribers if "ready" in s.start.patterns])
