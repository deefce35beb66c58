import lzma
import socket
import struct
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.bridges.simulators.feed import Feed
from sensorloop.bridges.simulators.fragments import MAX_PAUSE_NS, Reassembly
from sensorloop.bridges.simulators.osi_udp import Messages
from sensorloop.formats.osi_messages import timestamp
from sensorloop_runtime.host import free_port
from tests.osi.worlds import standing
from tests.processes import COMMAND, failure, started, take

STEP_NS = 50_000_000


def records(path):
    data, at = lzma.decompress(path.read_bytes()), 0
    while at < len(data):
        (size,) = struct.unpack_from("<I", data, at)
        yield data[at + 4 : (at := at + 4 + size)]


@pytest.fixture(scope="module")
def esmini(real_data):
    """Its datagrams, and the trace that it wrote in the same run."""
    names = "esmini_udp_cut-in.datagrams.xz", "esmini_gt_cut-in.osi.xz"
    return [list(records(real_data / "osi" / name)) for name in names]


def fragments(message, size):
    parts = [message[at : at + size] for at in range(0, len(message), size)]
    counters = [*range(1, len(parts)), -len(parts)]
    return [struct.pack("<iI", n, len(p)) + p for n, p in zip(counters, parts, strict=True)]


def reassembled(timed, lossy=False):
    reassembly = Reassembly(lossy)
    done = [message for now, datagram in timed for message in reassembly.add(datagram, now)]
    return done + reassembly.settle(), reassembly.lost


def frame(number, **fields):
    fields = {"timestamp": timestamp(number * STEP_NS), **fields}
    return GroundTruth(moving_object=[{"id": {"value": 7}}], **fields).SerializeToString()


@pytest.mark.parametrize("times", [1, 2])
def test_esminis_datagrams_give_its_trace_even_if_each_comes_twice(esmini, times):
    datagrams, trace = esmini
    assert reassembled((0, d) for d in datagrams for _ in range(times)) == (trace, 0)


@pytest.mark.parametrize("lost", [0, 1, 13, 24, 25])
def test_a_lost_fragment_costs_its_message_alone(esmini, lost):
    datagrams, trace = esmini
    assert reassembled((0, d) for n, d in enumerate(datagrams) if n != lost) == (trace[1:], 1)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=8), st.booleans())
def test_whatever_is_lost_or_doubled_just_the_complete_messages_come(copies, same_tails):
    timed, complete = [(0, fragments(b"first", 8)[0])], [b"first"]
    for number, counts in enumerate(copies, 1):
        message = bytes([number]) + bytes([0 if same_tails else number]) * (len(counts) - 1)
        for datagram, times in zip(fragments(message, 1), counts, strict=True):
            timed += [(number * STEP_NS, datagram)] * times
        complete += [message] * all(counts)
    assert reassembled(timed)[0] == complete


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("late", range(3))
def test_a_repeat_that_comes_within_the_next_message_does_not_spoil_it(late, place):
    first, second = fragments(b"abc", 1), fragments(b"xyz", 1)
    second.insert(place, first[late])
    assert reassembled((0, d) for d in first + second) == ([b"abc", b"xyz"], 0)


def test_the_start_of_one_message_is_not_joined_to_the_end_of_another():
    a, b, c = (fragments(text, 1) for text in (b"abc", b"klm", b"xyz"))
    timed = [(0, d) for d in a + b[:2]] + [(MAX_PAUSE_NS + 1, c[2])]
    assert reassembled(timed)[0] == [b"abc"]


@pytest.mark.parametrize("period_ns", [4_000, 1_000_000, 20_000_000])
@pytest.mark.parametrize("kept", [1, 2])
def test_nor_is_it_for_a_fast_sender_on_a_network(period_ns, kept):
    sent = [bytes([n] * 3) for n in range(6)]
    timed = [
        (n * period_ns + place * 1000, datagram)
        for n, message in enumerate(sent)
        for place, datagram in enumerate(fragments(message, 1))
    ]
    del timed[9 + kept : 12 + kept]
    assert reassembled(timed, lossy=True)[0] == sent[:3] + sent[5:]


def read(frames, **options):
    notes = []
    messages = Messages("truth", notes.append, **options)
    return [reading for data in frames for reading in messages.read(data)], notes


def test_a_restart_forgets_the_old_road_and_a_repeating_sender_can_remove_one():
    host, lane = {"host_vehicle_id": {"value": 7}}, {"lane": [{"id": {"value": 1}}]}
    frames = [frame(0, **host, **lane), frame(1), frame(0, **host), frame(1, **host, **lane)]
    frames += [frame(2, **host, **lane), frame(3, **host)]
    truths = [GroundTruth.FromString(reading.payload) for reading in read(frames)[0]]
    assert [len(truth.lane) for truth in truths] == [1, 1, 0, 1, 1, 0]
    assert {truth.host_vehicle_id.value for truth in truths} == {7}


def test_a_message_that_was_overtaken_is_no_restart():
    frames = [frame(0, host_vehicle_id={"value": 7}, lane=[{"id": {"value": 1}}])]
    readings = read(frames + [frame(number) for number in (1, 2, 1, 4, 3, 5)])[0]
    assert [reading.time_ns // STEP_NS for reading in readings] == [0, 1, 2, 4, 5]
    assert len(GroundTruth.FromString(readings[-1].payload).lane) == 1


@pytest.mark.parametrize("host_id", [None, 7])
@pytest.mark.parametrize(("frames", "lanes"), [(1, []), (2, [2])])
def test_the_latch_has_nothing_of_an_earlier_scenario(loop, host_id, frames, lanes):
    feed = Feed(loop, print, live=True)
    first, second = ([frame(0, lane=[{"id": {"value": n}}]), frame(1)] for n in (1, 2))
    for reading in read(first + second[:frames], as_sent=True, host_id=host_id)[0]:
        feed.publish(reading)
    (latched,) = take(loop.subscribe("truth/static"), 1)
    feed.unlatch()
    assert [lane.id.value for lane in GroundTruth.FromString(latched.payload).lane] == lanes


def test_frames_can_stay_as_they_were_sent(esmini):
    _, static, *frames = read(esmini[1][:3], as_sent=True)[0]
    assert [reading.payload for reading in frames] == esmini[1][1:3]
    assert (static.channel.name, static.channel.latched) == ("truth/static", True)
    assert GroundTruth.FromString(static.payload).lane == GroundTruth.FromString(esmini[1][0]).lane


def test_a_bridge_that_came_late_says_so_and_takes_a_host(esmini):
    assert "start the bridge before it" in read(esmini[1][5:7])[1][0]
    readings, notes = read(esmini[1][5:7], host_id=36)
    assert (GroundTruth.FromString(readings[0].payload).host_vehicle_id.value, notes) == (36, [])


def test_sensor_views_are_recognised_and_completed():
    truths = [frame(0, lane=[{"id": {"value": 1}}]), frame(1)]
    views = [
        SensorView(timestamp=t.timestamp, global_ground_truth=t).SerializeToString()
        for t in map(GroundTruth.FromString, truths)
    ]
    last = read(views)[0][-1]
    assert last.channel.schema.name == "osi3.SensorView"
    assert len(SensorView.FromString(last.payload).global_ground_truth.lane) == 1


def test_what_is_no_osi_is_left_out_and_a_known_rate_counts_whole_messages_that_are_lost():
    host = {"host_vehicle_id": {"value": 7}}
    readings, notes = read([b"hello", b"", frame(0, **host), frame(3, **host)], rate_hz=20)
    assert (len(notes), readings[-1].missed, readings[-1].channel.rate_hz) == (1, 2, 20)


@contextmanager
def bridge(loop, *options):
    port = free_port()
    command = COMMAND, "bridge", "esmini", port, "--address", loop.address, *options
    with started(*command) as process, socket.socket(type=socket.SOCK_DGRAM) as sender:
        assert process.stdout.readline() == f"ready: udp 127.0.0.1:{port}\n"
        sender.connect(("127.0.0.1", port))
        yield process, sender.send


def test_a_late_joiner_has_the_road_and_the_host_and_the_bridge_ends_with_esmini(loop, esmini):
    datagrams, trace = esmini
    early, first = loop.subscribe("truth"), GroundTruth.FromString(trace[0])
    with bridge(loop, "--reconnect", 0) as (process, send):
        for datagram in datagrams[:30]:
            send(datagram)
        take(early, 5)
        late = loop.subscribe("truth")
        for datagram in datagrams[30:40]:
            send(datagram)
        samples = take(late, 10)
        report = process.communicate()[0]
    assert (process.returncode, report.splitlines()[-1].split()) == (
        0,
        ["truth", "15", "20.0", "0", "0", "0"],
    )
    for sample, sent in zip(samples, trace[5:], strict=False):
        truth, own = GroundTruth.FromString(sample.payload), GroundTruth.FromString(sent)
        assert (truth.lane, truth.host_vehicle_id) == (first.lane, first.host_vehicle_id)
        assert (truth.moving_object, timestamp(sample.time_ns)) == (
            own.moving_object,
            own.timestamp,
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--as-sent"]])
def test_the_osi_service_can_join_late_and_keeps_nothing_of_an_earlier_scenario(cluster, options):
    host, truths = {"host_vehicle_id": {"value": 7}}, cluster.subscribe("truth")
    with bridge(cluster, *options, "--reconnect", "inf") as (process, send):
        send(frame(0, **host, stationary_object=[standing(20, 5)]))
        take(truths, 1)
        cluster.jobs.create(
            {"name": "s", "sense": {"channel": "truth", "rig": {"sensors": [{"name": "s"}]}}}
        )
        sensed = cluster.subscribe("truth/s")
        seen = []
        for data in frame(1), frame(0, **host):
            send(data)
            seen += [SensorData.FromString(sample.payload) for sample in take(sensed, 1)]
        assert [len(data.stationary_object) for data in seen] == [1, 0]
        process.terminate()
        assert process.wait() == 0


@pytest.mark.slow
def test_the_osi_service_keeps_nothing_of_an_earlier_scenario_as_sent(cluster):
    host = {"host_vehicle_id": {"value": 7}}
    cluster.jobs.create(
        {"name": "s", "sense": {"channel": "truth", "rig": {"sensors": [{"name": "s"}]}}}
    )
    sensed, seen = cluster.subscribe("truth/s"), []
    frames = frame(0, **host, stationary_object=[standing(20, 5)]), frame(1), frame(0, **host)
    with bridge(cluster, "--as-sent", "--reconnect", "inf") as (process, send):
        for data in frames:
            send(data)
            seen += [SensorData.FromString(sample.payload) for sample in take(sensed, 1)]
        process.terminate()
    assert [len(data.stationary_object) for data in seen] == [1, 1, 0]


@pytest.mark.slow
def test_the_latched_road_goes_with_the_bridge(loop):
    latch = loop.subscribe("road/static")
    with bridge(loop, "--as-sent", "--channel", "road") as (process, send):
        send(frame(0, lane=[{"id": {"value": 1}}]))
        send(frame(1))
        take(latch, 1)
        process.terminate()
        assert process.wait() == 0
    assert not loop.subscribe("road/static").wait(0.2)


@pytest.mark.slow
def test_a_port_that_is_taken_is_named(loop):
    with socket.socket(type=socket.SOCK_DGRAM) as other:
        other.bind(("127.0.0.1", 0))
        port = other.getsockname()[1]
        assert "cannot listen" in failure("bridge", "esmini", port, "--address", loop.address)
