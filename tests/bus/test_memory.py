import gc
import mmap
import os
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop.bus.access import Access
from sensorloop.bus.endpoint import Endpoint
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.pool import Pool
from tests.processes import PATIENCE, eventually, python, take

SIZE = 1 << 20


def frame(value):
    return np.full(SIZE, value % 256, np.uint8)


def churn(loop, frames=150):
    """Sends more than twice the pool through it, and returns how many came by reference."""
    by_reference = 0
    with loop.subscribe("churn") as samples, loop.publisher("churn", encoding="raw") as publisher:
        for n in range(frames):
            publisher.send(frame(n), time_ns=n)
            sample = samples.receive(PATIENCE)
            assert (sample.array() == n % 256).all()
            by_reference += not isinstance(sample.payload.obj, bytes)
    return by_reference


def test_an_array_outlives_its_sample_subscription_and_connection(own_bus):
    with sensorloop.connect(own_bus.address) as loop:
        samples = loop.subscribe("kept")
        with loop.publisher("kept", encoding="raw").lend(time_ns=0, size=SIZE) as lent:
            lent[:] = 201
        with loop.publisher("kept/2", encoding="raw").lend(time_ns=0, size=SIZE) as unread:
            unread[:] = 202
        corner = take(samples, 1)[0].array()[1000::7]
    del samples, lent
    gc.collect()
    with sensorloop.connect(own_bus.address) as loop:
        assert churn(loop) == 150
    assert (corner == 201).all()
    assert (unread == 202).all()
    eventually(lambda: own_bus.status().pool_used_bytes == 2 * SIZE)
    del corner, unread
    eventually(lambda: own_bus.status().pool_used_bytes == 0)


def test_slots_that_were_never_read_are_freed_while_one_is_kept(own_bus):
    with sensorloop.connect(own_bus.address) as loop:
        samples = loop.subscribe("unread")
        with loop.publisher("unread", encoding="raw") as publisher:
            for n in range(10):
                publisher.send(frame(n), time_ns=n)
        (kept,) = take(samples, 1)
        samples.close()
        eventually(lambda: loop.channels().pool_used_bytes == SIZE)
        assert (kept.array() == 0).all()


def test_a_hoarder_gets_copies_and_starves_nobody(own_bus):
    with sensorloop.connect(own_bus.address) as loop:
        samples, publisher = loop.subscribe("hoard"), loop.publisher("hoard", encoding="raw")
        hoard = []
        for n in range(100):
            publisher.send(frame(n), time_ns=n)
            hoard.append(samples.receive(PATIENCE))
        assert loop.channels().pool_used_bytes < 48 * SIZE
        assert churn(loop) == 150
        assert all((sample.array() == n).all() for n, sample in enumerate(hoard))


def test_a_payload_larger_than_the_pool_goes_inline(own_bus):
    with sensorloop.connect(own_bus.address) as loop:
        samples = loop.subscribe("huge")
        loop.publisher("huge", encoding="raw").send(b"\7" * (70 << 20), time_ns=0)
        assert take(samples, 1)[0].payload == b"\7" * (70 << 20)


def test_a_latched_sample_holds_no_slot(own_bus):
    with sensorloop.connect(own_bus.address) as loop:
        loop.publisher("map", encoding="raw", latched=True).send(frame(9), time_ns=0)
    eventually(lambda: own_bus.status().pool_used_bytes == 0)
    with sensorloop.connect(own_bus.address) as loop:
        churn(loop, 10)
        assert (take(loop.subscribe("map"), 1)[0].array() == 9).all()


def test_killing_a_publisher_frees_its_slots_and_its_channel(own_bus):
    code = """
        publisher = sensorloop.connect(sys.argv[1]).publisher("victim", encoding="raw")
        publisher.send(b"a" * 2**20, time_ns=0)
        with publisher.lend(time_ns=1, size=2**20):
            print(flush=True)
            input()
    """
    with sensorloop.connect(own_bus.address) as loop, python(code, own_bus.address) as process:
        process.stdout.readline()
        assert loop.channels().pool_used_bytes >= SIZE
        process.kill()
        eventually(lambda: loop.channels().pool_used_bytes == 0)
        loop.publisher("victim", encoding="raw")


def test_killing_a_subscriber_frees_its_slots(own_bus):
    code = """
        samples = sensorloop.connect(sys.argv[1]).subscribe("victim")
        print(flush=True)
        kept = [next(samples) for _ in range(5)]
        print(flush=True)
        input()
    """
    with sensorloop.connect(own_bus.address) as loop, python(code, own_bus.address) as process:
        process.stdout.readline()
        with loop.publisher("victim", encoding="raw") as publisher:
            for n in range(10):
                publisher.send(frame(n), time_ns=n)
        process.stdout.readline()
        eventually(lambda: loop.channels().pool_used_bytes == 10 * SIZE)
        process.kill()
        eventually(lambda: loop.channels().pool_used_bytes == 0)


def test_a_forked_child_does_not_release_its_parents_slots(own_bus):
    code = """
        import os
        loop = sensorloop.connect(sys.argv[1])
        samples = loop.subscribe("forked")
        loop.publisher("forked", encoding="raw").send(b"a" * 2**20, time_ns=0)
        kept = next(samples).array()
        loop.close()
        if not os.fork():
            del kept
            os._exit(0)
        os.wait()
        print(flush=True)
        input()
        print((kept == ord("a")).all())
    """
    with python(code, own_bus.address) as process, sensorloop.connect(own_bus.address) as loop:
        process.stdout.readline()
        churn(loop, 20)
        assert process.communicate("\n")[0] == "True\n"


def test_a_client_cannot_name_a_slot_that_is_not_lent_to_it(own_bus, shared_memory):
    with sensorloop.connect(own_bus.address) as loop:
        loop.publisher("other", encoding="raw").send(frame(1), time_ns=0)
        link = Endpoint(own_bus.address, shared_memory, Access()).publish()
        opening = {"stream": 1, "channel": {"name": "mine", "encoding": "raw"}}
        batch = {"stream": 1, "time_ns": [0], "slot": {"id": 1, "size": SIZE}}
        link.send(pb.PublishRequest(open=[opening], batches=[batch]))
        (state,) = link.receive(PATIENCE).states
        assert "not lent to this client" in state.failure.message
        link.close()


def test_the_pool_needs_a_ticket_that_works_once_and_cannot_be_resized(own_bus):
    endpoint = Endpoint(own_bus.address, True, Access())
    ticket = endpoint.stub.Attach(pb.AttachRequest())

    def descriptors(secret):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lease:
            lease.connect("\0" + ticket.socket)
            lease.send(secret)
            return socket.recv_fds(lease, 1, 2)[1]

    assert descriptors(bytes(32)) == []
    pool, stream = descriptors(ticket.ticket)
    assert descriptors(ticket.ticket) == []
    with pytest.raises(PermissionError):
        os.ftruncate(pool, 0)
    os.close(pool)
    os.close(stream)
    endpoint.close()


@given(st.lists(st.integers(-20, 40), max_size=100))
def test_slots_never_overlap_and_the_pool_becomes_whole_again(steps):
    pool, slots = Pool(100 * mmap.PAGESIZE), []
    for step in steps:
        if step > 0:
            slots += filter(None, [pool.allocate(step * mmap.PAGESIZE - 1)])
        elif slots:
            slots.pop(step % len(slots))
        pages = [p for s in slots for p in range(s.offset, s.offset + s.size, mmap.PAGESIZE)]
        assert len(set(pages)) * mmap.PAGESIZE == pool.used == sum(s.size for s in slots)
        assert max(pages, default=0) < pool.size
    slots.clear()
    assert pool.allocate(pool.size)
    os.close(pool.fd)


def test_a_forked_worker_does_not_keep_its_dead_parents_channel(own_bus):
    code = """
        import os
        loop = sensorloop.connect(sys.argv[1])
        held = loop.publisher("parent", encoding="raw"), loop.subscribe("*")
        if not os.fork():
            print(flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with python(code, own_bus.address) as process:
        process.stdout.readline()
        process.kill()
        eventually(lambda: not (now := own_bus.status()).channels and not now.subscribers)
