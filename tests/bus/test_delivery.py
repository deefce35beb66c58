import threading
import time

import numpy as np
import pytest

import sensorloop
from sensorloop import Flag
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from tests.processes import eventually, python, take

VGA = {"encoding": "bgr8", "width": 640, "height": 480}


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (480, 640, 3), np.uint8)


def test_a_sample_arrives_with_all_that_was_said_of_it(loop):
    samples = loop.subscribe("front/*")
    camera = loop.publisher("front/image", clock="ptp", metadata={"lens": "wide"}, **VGA)
    before = time.time_ns()
    camera.send(picture(1), time_ns=-5, sequence=70, exposure_ns=8, flags=Flag.INVALID)
    camera.send(picture(2).tobytes(), time_ns=2**62)
    first, second = take(samples, 2)
    assert first[:3] == ("front/image", 70, -5)
    assert (first.exposure_ns, first.flags, first.missed) == (8, Flag.INVALID, 0)
    assert before <= first.publish_ns <= second.publish_ns <= time.time_ns()
    assert first.info == camera.channel
    assert first.payload.readonly
    assert np.array_equal(first.array(), picture(1))
    assert (second.sequence, second.time_ns) == (71, 2**62)
    assert np.array_equal(second.array(), picture(2))


def test_large_payloads_use_shared_memory_only_where_it_is_allowed(loop, shared_memory):
    eventually(lambda: loop.channels().pool_used_bytes == 0)
    samples = loop.subscribe("big")
    loop.publisher("big", encoding="raw").send(bytes(1 << 20), time_ns=0)
    (sample,) = take(samples, 1)
    assert isinstance(sample.payload.obj, bytes) != shared_memory
    assert (loop.channels().pool_used_bytes > 0) == shared_memory


def test_the_callers_buffer_is_free_when_send_returns(loop):
    samples = loop.subscribe("reused")
    publisher = loop.publisher("reused", encoding="raw")
    for size in 10, 200_000:
        buffer = bytearray(size)
        for value in range(20):
            buffer[:] = bytes([value]) * size
            publisher.send(buffer, time_ns=value)
        assert [set(s.payload) for s in take(samples, 20)] == [{value} for value in range(20)]


def test_sizes_from_nothing_to_megabytes_keep_their_order(loop):
    random = np.random.default_rng(0)
    sizes = [0, 1, 65535, 65536, 3_000_000, 0, *random.integers(0, 200_000, 60)]
    payloads = [random.bytes(size) for size in sizes]
    samples = loop.subscribe("mixed")
    publisher = loop.publisher("mixed", encoding="raw")
    for time_ns, payload in enumerate(payloads):
        publisher.send(payload, time_ns=time_ns)
    publisher.send_many(payloads, times_ns=range(len(payloads)))
    received = take(samples, 2 * len(payloads))
    assert [bytes(sample.payload) for sample in received] == payloads * 2
    assert [sample.sequence for sample in received] == list(range(len(received)))


def test_send_many_takes_rows(loop):
    rows = np.arange(50_000 * 6, dtype=np.float32).reshape(-1, 6)
    samples = loop.subscribe("rows")
    publisher = loop.publisher("rows", encoding="raw")
    publisher.send_many(rows[:0], times_ns=[])
    publisher.send_many(rows, times_ns=np.arange(len(rows)) * 1000)
    received = take(samples, len(rows))
    assert b"".join(sample.payload for sample in received) == rows.tobytes()
    assert [sample.time_ns for sample in received] == list(range(0, 50_000_000, 1000))


def test_the_order_of_one_connections_sends_holds_across_channels(loop):
    samples = loop.subscribe("order/*")
    publishers = [loop.publisher(f"order/{n}", encoding="raw") for n in range(5)]
    choices = np.random.default_rng(0).integers(0, 5, 5000)
    for index, choice in enumerate(choices):
        publishers[choice].send(bytes(70_000 if index % 997 == 0 else 8), time_ns=index)
    assert [sample.time_ns for sample in take(samples, 5000)] == list(range(5000))


def test_threads_can_share_a_publisher(loop):
    samples = loop.subscribe("threads")
    publisher = loop.publisher("threads", encoding="raw")

    def send(number):
        for index in range(300):
            publisher.send(bytes([number]) * (100_000 if index % 10 else 5), time_ns=index)

    threads = [threading.Thread(target=send, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    seen = [(s.sequence, s.payload[0], s.payload[-1], s.time_ns) for s in take(samples, 900)]
    assert [sequence for sequence, *_ in seen] == list(range(900))
    for number in range(3):
        assert [t for _, a, b, t in seen if a == b == number] == list(range(300))


def test_a_publisher_renders_into_a_lent_buffer(loop):
    samples = loop.subscribe("lent")
    camera = loop.publisher("lent", **VGA)
    with pytest.raises(KeyError), camera.lend(time_ns=1):
        raise KeyError
    with camera.lend(time_ns=2) as frame:
        frame[:] = picture(3)
    (sample,) = take(samples, 1)
    assert (sample.sequence, sample.time_ns, sample.missed) == (0, 2, 0)
    assert np.array_equal(sample.array(), picture(3))
    assert not frame.flags.writeable


def test_leaving_a_loop_and_coming_back_loses_nothing(loop):
    samples = loop.subscribe("resume")
    loop.publisher("resume", encoding="raw").send_many([b"x"] * 100, times_ns=range(100))
    for sample in samples:
        if sample.time_ns == 9:
            break
    assert next(samples).time_ns == 10
    seen = []
    for sample in samples:
        seen.append(sample.time_ns)
        if len(seen) == 5:
            samples.close()
    assert seen == [11, 12, 13, 14, 15]


def test_closing_from_another_thread_ends_the_iteration(loop):
    samples = loop.subscribe("silent")
    with pytest.raises(sensorloop.WaitError):
        samples.receive(0.01)
    threading.Timer(0.05, samples.close).start()
    assert list(samples) == []


def test_a_script_that_ends_without_closing_loses_nothing(loop, bus):
    samples = loop.subscribe("script")
    code = """
        publisher = sensorloop.connect(sys.argv[1]).publisher("script", encoding="raw")
        for n in range(20000):
            publisher.send(b"x", time_ns=n)
    """
    with python(code, bus.address) as process:
        assert process.wait() == 0
    assert take(samples, 20000)[-1].time_ns == 19999


def test_a_latched_sample_reaches_late_subscribers_even_after_its_publisher(loop):
    publisher = loop.publisher("calibration", encoding="raw", latched=True)
    publisher.send_many([b"old", bytes(100_000) + b"new"], times_ns=[1, 2])
    publisher.flush()
    for _ in range(2):
        with loop.subscribe("calibration") as samples:
            (sample,) = take(samples, 1)
            assert (sample.payload[-3:], sample.time_ns, sample.missed) == (b"new", 2, 0)
            assert not samples.wait(0.02)
        publisher.close()
    loop.publisher("calibration", encoding="raw").close()
    assert not loop.subscribe("calibration").wait(0.02)


def test_a_second_publisher_is_told_who_the_first_is(loop, bus):
    samples = loop.subscribe("taken")
    with sensorloop.connect(bus.address, name="first-program") as other:
        first = other.publisher("taken", encoding="raw")
        with pytest.raises(sensorloop.ConflictError, match=r"taken .* by first-program \(pid"):
            loop.publisher("taken", encoding="raw")
        first.send(b"1", time_ns=0)
    loop.publisher("taken", encoding="raw").send(b"2", time_ns=0)
    assert [(s.payload, s.missed) for s in take(samples, 2)] == [(b"1", 0), (b"2", 0)]


@pytest.mark.parametrize(
    ("send", "message"),
    [
        (lambda c: c.send(bytes(10), time_ns=0), "921600 bytes, not 10"),
        (lambda c: c.send(np.zeros((640, 480, 3), np.uint8), time_ns=0), r"\(480, 640, 3\)"),
        (lambda c: c.send(np.zeros((480, 640, 3)), time_ns=0), "not float64"),
        (lambda c: c.send("text", time_ns=0), "not str"),
        (lambda c: c.send(picture(0), time_ns=1.5), "time_ns=1.5"),
        (lambda c: c.send(picture(0), time_ns=2**63), "64-bit integers"),
        (lambda c: c.send(picture(0), time_ns=0, missed=-1), "missed"),
        (lambda c: c.send(picture(0), time_ns=0, due_ns=time.time_ns()), "monotonic"),
        (lambda c: c.send(bytes(MAX_PAYLOAD_BYTES + 1), time_ns=0), "over the limit"),
        (lambda c: c.send_many([picture(0)], times_ns=[1, 2]), "1 samples, but times_ns"),
        (lambda c: c.send_many([picture(0)], times_ns=[0.1]), "integers, not float64"),
        (lambda c: c.send_many([picture(0), b"x"], times_ns=[1, 2]), "not 1"),
    ],
)
def test_a_bad_send_is_refused_and_leaves_no_trace(loop, send, message):
    samples = loop.subscribe("strict")
    camera = loop.publisher("strict", **VGA)
    with pytest.raises(sensorloop.Error, match=message):
        send(camera)
    camera.send(picture(0), time_ns=7)
    (sample,) = take(samples, 1)
    assert (sample.sequence, sample.time_ns, sample.missed) == (0, 7, 0)


def test_a_payload_at_the_limit_gets_through(loop):
    samples = loop.subscribe("largest")
    loop.publisher("largest", encoding="raw").send(bytes(MAX_PAYLOAD_BYTES), time_ns=0)
    assert len(take(samples, 1)[0].payload) == MAX_PAYLOAD_BYTES


def test_without_a_bus_the_error_says_what_to_do(own_bus):
    own_bus.kill()
    with pytest.raises(sensorloop.UnavailableError, match=f"{own_bus.address}.*sensorloop up"):
        sensorloop.connect(own_bus.address)
    with pytest.raises(sensorloop.InvalidError, match="HOST:PORT"):
        sensorloop.connect("localhost")


def test_arguments_of_the_wrong_sort_are_our_errors(bus):
    with sensorloop.connect(bus.address, stall_seconds=float("inf")) as loop:
        publisher, samples = loop.publisher("odd", encoding="raw"), loop.subscribe({"odd"})
        for call in (
            lambda: sensorloop.connect(50051),
            lambda: sensorloop.connect(bus.address, stall_seconds=None),
            lambda: loop.subscribe(queue_bytes=None),
            lambda: loop.subscribe("\udcff"),
            lambda: loop.join("a", "b", max_age_ns=None),
            lambda: publisher.send(b"", time_ns=0, due_ns=np.arange(2)),
            lambda: publisher.send_many([b"", b""], times_ns=[1, [2]]),
        ):
            with pytest.raises(sensorloop.Error):
                call()
        publisher.send(b"", time_ns=0)
        assert samples.receive(1e9).sequence == 0


def test_a_channel_changes_its_description_without_ending_a_subscription(loop):
    samples, publisher = loop.subscribe("changing"), loop.publisher("changing", encoding="raw")

    def change(publisher):
        for width in range(1, 101):
            layout = {"encoding": "mono8", "width": width, "height": 1}
            publisher = loop.publisher("changing", replacing=publisher, **layout)
            publisher.send(bytes(width), time_ns=width)
        publisher.close()

    (thread := threading.Thread(target=change, args=(publisher,))).start()
    widths = []
    while not samples.ended:
        if samples.wait(0):
            widths.append(next(samples).info.width)
    thread.join()
    assert widths == list(range(1, 101))
    with pytest.raises(sensorloop.InvalidError, match="closed"):
        publisher.send(b"", time_ns=0)
