import signal
import threading

import numpy as np
import pytest

import sensorloop
from tests.processes import PATIENCE, eventually, python, take


@pytest.fixture
def loop(own_bus, shared_memory):
    with sensorloop.connect(own_bus.address, shared_memory=shared_memory) as connection:
        yield connection


def test_both_ends_come_back_and_what_was_sent_meanwhile_arrives_once(loop, own_bus):
    samples = loop.subscribe("*")
    data = loop.publisher("data", encoding="raw")
    calibration = loop.publisher("calibration", encoding="raw", latched=True)
    calibration.send(b"K", time_ns=0)
    data.send(np.full(1 << 20, 1, np.uint8), time_ns=1)
    _, kept = take(samples, 2)
    own_bus.kill()
    for n in 2, 3:
        data.send(np.full(1 << 20, n, np.uint8), time_ns=n)
    own_bus.start()
    data.flush()
    data.send(b"\4", time_ns=4)
    assert [(s.channel, s.payload[-1], s.missed) for s in take(samples, 3)] == [
        ("data", n, 0) for n in (2, 3, 4)
    ]
    assert not samples.wait(0.05)
    assert (kept.array() == 1).all()
    assert take(loop.subscribe("calibration"), 1)[0].payload == b"K"


def test_a_kill_in_mid_stream_repeats_nothing_and_every_loss_is_counted(loop, own_bus):
    samples = loop.subscribe("stream", queue_bytes=1 << 20)
    publisher = loop.publisher("stream", encoding="raw")
    total = 600

    def send():
        for n in range(total):
            publisher.send(bytes([n % 256]) * (150_000 if n % 3 else 9), time_ns=n)

    sending = threading.Thread(target=send)
    sending.start()
    expected, restarted = 0, False
    while expected < total:
        sample = samples.receive(PATIENCE)
        assert sample.time_ns == expected + sample.missed
        assert (sample.array() == sample.time_ns % 256).all()
        expected = sample.time_ns + 1
        if expected > 100 and not restarted:
            restarted = True
            own_bus.kill()
            own_bus.start()
    sending.join()


def test_a_subscriber_that_was_away_reports_what_it_missed(loop, own_bus):
    code = """
        samples = sensorloop.connect(sys.argv[1]).subscribe("*")
        print(flush=True)
        for sample in samples:
            print(sample.channel, sample.time_ns, sample.missed, flush=True)
    """
    known = loop.publisher("known", encoding="raw")
    with python(code, own_bus.address) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        own_bus.kill()
        own_bus.start()
        fresh = loop.publisher("fresh", encoding="raw")
        for publisher, count in (known, 5), (fresh, 2):
            publisher.send_many([b""] * count, times_ns=range(count))
            publisher.flush()
        process.send_signal(signal.SIGCONT)
        eventually(lambda: loop.channels().subscribers)
        known.send(b"", time_ns=5)
        fresh.send(b"", time_ns=2)
        assert [process.stdout.readline() for _ in range(2)] == ["known 5 5\n", "fresh 2 2\n"]


def test_while_the_bus_is_away_a_live_sensor_drops_and_others_raise(own_bus):
    with sensorloop.connect(own_bus.address, stall_seconds=2) as loop:
        samples = loop.subscribe("live")
        live = loop.publisher("live", encoding="raw", live=True)
        patient = loop.publisher("patient", encoding="raw")
        own_bus.kill()
        for n in range(50):
            live.send(bytes(1 << 20), time_ns=n)
        patient.send(bytes(17 << 20), time_ns=0)
        with pytest.raises(sensorloop.UnavailableError, match="no bus answers"):
            patient.send(b"", time_ns=1)
        own_bus.start()
        first, *rest = take(samples, 16)
        assert (first.time_ns, first.missed, rest[-1].time_ns) == (34, 34, 49)


def test_close_says_so_when_samples_could_not_be_delivered(own_bus):
    loop = sensorloop.connect(own_bus.address, stall_seconds=0.2)
    publisher = loop.publisher("lost", encoding="raw")
    own_bus.kill()
    publisher.send(b"x", time_ns=0)
    with pytest.raises(sensorloop.UnavailableError, match="lost: no bus"):
        loop.close()


def test_sigterm_lets_subscribers_have_what_was_queued(loop, own_bus):
    samples = loop.subscribe("last")
    with loop.publisher("last", encoding="raw") as publisher:
        for n in range(200):
            publisher.send(bytes(50_000), time_ns=n)
    own_bus.process.terminate()
    assert take(samples, 200)[-1].time_ns == 199
    assert own_bus.process.wait(PATIENCE) == 0


def test_a_loss_that_cannot_be_counted_is_still_made_known(loop, own_bus):
    samples = loop.subscribe("*")
    staying = loop.publisher("staying", encoding="raw")
    code = """
        publisher = sensorloop.connect(sys.argv[1]).publisher("gone", encoding="raw")
        publisher.send(b"", time_ns=0)
        input()
    """
    with python(code, own_bus.address):
        take(samples, 1)
        own_bus.kill()
    own_bus.start()
    staying.send(b"", time_ns=0)
    take(samples, 1)
    assert samples.interrupted == {"gone"}


def test_interrupted_sends_lose_nothing_that_was_accepted(own_bus):
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sent = 0
        with sensorloop.connect(sys.argv[1]) as loop:
            publisher = loop.publisher("jumpy", encoding="raw")
            for round_ in range(40):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.0002 + round_ * 37e-6)
                    while True:
                        publisher.send(b"x", time_ns=sent)
                        sent += 1
                except KeyboardInterrupt:
                    pass
            publisher.send(b"", time_ns=sent)
    """
    with sensorloop.connect(own_bus.address) as loop:
        samples = loop.subscribe("jumpy")
        with python(code, own_bus.address) as process:
            seen = set()
            while (sample := samples.receive(PATIENCE)).payload:
                seen.add(sample.time_ns)
            assert process.wait() == 0
        assert seen >= set(range(sample.time_ns))
