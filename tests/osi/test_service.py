import os
import queue
import signal
import sys
from itertools import islice

import grpc
import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

import sensorloop
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1.osi_pb2_grpc import OsiServiceStub
from tests.osi.test_streams import MODEL
from tests.osi.worlds import (
    ALL_ROUND,
    HOST,
    STEP_NS,
    car,
    drive,
    frame,
    measure,
    standing,
    true_ids,
)
from tests.processes import COMMAND, PATIENCE, eventually, run, started, take
from tests.test_examples import EXAMPLES

SENSORS = [
    {"name": "radar", "preset": "radar", "latency_ms": 80},
    {"name": "cam", "preset": "camera", "rate_hz": 7},
]
RIG = {"sensors": SENSORS, "seed": 9}
FRAMES = drive(car(1, 20), car(2, 30, 5), count=12)
EXPECTED = [(m.sensor, m.data, m.view) for m in measure(FRAMES, *SENSORS, seed=9, views=True)]
FIRST = frame(HOST, stationary_object=[standing(9, 5)])


def later(number):
    return frame(HOST, host=None, time_ns=number * 10**9).SerializeToString()


def fields(measurements):
    return [(m.sensor, m.sensor_data, m.sensor_view) for m in measurements]


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(f"127.0.0.1:{cluster.services()['osi'].port}") as channel:
        yield OsiServiceStub(channel)


def test_a_batch_a_stream_and_the_sdk_give_the_same_bytes(cluster, stub):
    frames = [{"ground_truth": truth.SerializeToString()} for truth in FRAMES]
    batch = stub.SenseBatch(pb.SenseBatchRequest(rig=RIG, frames=frames, views=True), PATIENCE)
    assert fields(batch.measurements) == EXPECTED
    requests = [pb.SenseRequest(rig=RIG, frames=[each], views=True) for each in frames]
    responses = list(stub.Sense(iter(requests), PATIENCE))
    assert len(responses) == len(frames) + 1
    assert [m for response in responses for m in fields(response.measurements)] == EXPECTED
    assert fields(cluster.sense(FRAMES, RIG, views=True)) == EXPECTED


def test_one_frame_is_measured_by_every_sensor_and_may_be_a_view(stub):
    view = SensorView(global_ground_truth=FRAMES[1]).SerializeToString()
    response = stub.SenseFrame(pb.SenseFrameRequest(rig=RIG, frame={"sensor_view": view}), PATIENCE)
    stamps = [SensorData.FromString(m.sensor_data).timestamp.nanos for m in response.measurements]
    assert stamps == [130_000_000, 50_000_000]
    with pytest.raises(grpc.RpcError, match=r"is an osi3\.SensorView, not"):
        stub.SenseFrame(pb.SenseFrameRequest(rig=RIG, frame={"ground_truth": view}), PATIENCE)


def test_a_stream_can_wait_for_each_answer_and_passes_errors_on(cluster):
    coming = queue.Queue()
    results = cluster.sense(iter(coming.get, None), {"sensors": [ALL_ROUND]})
    for truth in FRAMES[:3]:
        coming.put(truth)
        assert SensorData.FromString(next(results).sensor_data).timestamp == truth.timestamp
    coming.put(b"\xff")
    with pytest.raises(sensorloop.InvalidError, match="frame 4: the bytes are no"):
        next(results)
    coming.put(None)
    with pytest.raises(sensorloop.InvalidError, match="a frame is bytes"):
        list(cluster.sense([FRAMES[0], "text"], RIG))


def test_the_service_loads_models_from_its_data_folder_only(up, cluster):
    (up.data / "models").mkdir()
    for folder in up.data, up.data / "models":
        (folder / "mine.py").write_text(MODEL)

    def sense(model):
        sensor = {"name": "s", "model": model, "parameters": {"scale": 1}}
        return next(cluster.sense(FRAMES, {"sensors": [sensor]})).sensor_data

    assert len(SensorData.FromString(sense("mine.py:Counter")).moving_object) == 3
    for outside in "../mine.py:Counter", f"{up.data}/mine.py:Counter":
        with pytest.raises(sensorloop.InvalidError, match="is outside"):
            sense(outside)


def test_a_job_publishes_the_same_bytes_with_their_frames_numbers_and_times(cluster):
    cluster.jobs.create({"name": "s", "sense": {"channel": "truth", "rig": RIG, "views": True}})
    samples = cluster.subscribe("truth/*")
    with cluster.publisher(osi_channel("truth", GroundTruth)) as publisher:
        for number, truth in enumerate(FRAMES):
            publisher.send(truth.SerializeToString(), number * STEP_NS)
    cluster.jobs.stop("s")
    received = take(samples, 2 * len(EXPECTED))
    for name in "radar", "cam":
        for suffix, column in ("", 1), ("/view", 2):
            own = [bytes(s.payload) for s in received if s.channel == f"truth/{name}{suffix}"]
            assert own == [each[column] for each in EXPECTED if each[0] == name]
    slow = [(s.sequence, s.time_ns) for s in received if s.channel == "truth/cam"]
    assert slow == [(number, number * STEP_NS) for number in (0, 2, 5, 8)]


def test_a_bad_frame_is_a_gap_for_each_sensor_whenever_it_next_measures(cluster):
    rig = {"sensors": [ALL_ROUND, {"name": "slow", "rate_hz": 0.25}]}
    cluster.jobs.create({"name": "s", "sense": {"channel": "truth", "rig": rig}})
    quick, slow = cluster.subscribe("truth/s"), cluster.subscribe("truth/slow")
    publisher = cluster.publisher("truth", encoding="raw")
    for number, payload in enumerate([FIRST.SerializeToString(), b"\xff", *map(later, (2, 3, 4))]):
        publisher.send(payload, number)
    assert [(s.sequence, s.missed) for s in take(quick, 4)] == [(0, 0), (2, 1), (3, 0), (4, 0)]
    assert [(s.sequence, s.missed) for s in take(slow, 2)] == [(0, 0), (4, 1)]
    assert "no osi3.GroundTruth" in cluster.jobs.status("s").message


def test_a_job_knows_the_first_frame_after_a_crash_and_forgets_it_for_a_new_simulation(cluster):
    cluster.jobs.create(
        {"name": "s", "sense": {"channel": "truth", "rig": {"sensors": [ALL_ROUND]}}}
    )
    samples = cluster.subscribe("truth/s")

    def posts():
        return len(SensorData.FromString(take(samples, 1)[0].payload).stationary_object)

    with cluster.publisher(osi_channel("truth", GroundTruth)) as publisher:
        publisher.send(FIRST.SerializeToString(), 0)
        assert posts() == 1
        pid = cluster.services()["osi"].pid
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: getattr(cluster.services().get("osi"), "pid", pid) != pid)
        publisher.send(later(1), 1)
        assert posts() == 1
    with cluster.publisher(osi_channel("truth", GroundTruth)) as publisher:
        publisher.send(frame(HOST).SerializeToString(), 0)
        assert posts() == 0


def test_a_bad_rig_is_refused_at_creation(cluster):
    rig = {"sensors": [ALL_ROUND], "weather": {"fog": "pea soup"}}
    with pytest.raises(sensorloop.InvalidError, match="unknown fog"):
        cluster.jobs.create({"name": "s", "sense": {"channel": "t", "rig": rig}})


def test_the_simulator_answers_commands_on_the_bus(cluster):
    updates, answers = map(cluster.subscribe, ("traffic/update", "traffic/command_update"))
    commands = cluster.publisher(osi_channel("traffic/command/test", TrafficCommand))
    with started(COMMAND, "simulate", "--truth-only", "--lockstep", "--address", cluster.address):
        take(updates, 1)
        actions = [
            {"teleport_action": {"position": {"x": 500, "y": 3.6}}},
            {"custom_action": {"action_header": {"action_id": {"value": 2}}}},
        ]
        commands.send(b"\xff", 0)
        commands.send(
            TrafficCommand(
                traffic_participant_id={"value": 100}, action=actions
            ).SerializeToString(),
            0,
        )
        (host,) = TrafficUpdate.FromString(take(updates, 1)[0].payload).update
        (dismissed,) = TrafficCommandUpdate.FromString(take(answers, 1)[0].payload).dismissed_action
    assert (host.base.position.x, dismissed.dismissed_action_id.value) == (500, 2)


def test_the_emergency_braking_example_stops_the_host_before_the_car_ahead(cluster, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", cluster.address)
    frames = cluster.subscribe("truth")
    with started(sys.executable, EXAMPLES / "emergency_braking.py") as example:
        assert example.stdout.readline() == "waiting for the simulator\n"
        assert run("simulate", "--truth-only", "--lockstep", "--seconds", 12).returncode == 0
        assert [line.split()[0] for line in example.communicate()[0].splitlines()] == [
            "braking",
            "standing",
        ]
    truth = GroundTruth.FromString(list(islice(frames, 240))[-1].payload)
    host, lead = (next(v.base for v in truth.moving_object if v.id.value == n) for n in (100, 110))
    assert host.velocity.x == lead.velocity.x == 0
    assert (
        1
        < lead.position.x - host.position.x - (lead.dimension.length + host.dimension.length) / 2
        < 15
    )


def test_a_stream_gives_all_that_came_before_an_error_in_responses_of_modest_size(cluster, stub):
    line = {"boundary_line": [{"position": {"x": n / 50, "y": 2}} for n in range(5000)]}
    frames = [
        frame(HOST, lane_boundary=[line]).SerializeToString(),
        *map(later, range(1, 20)),
        b"\xff",
    ]
    request = pb.SenseRequest(
        rig={"sensors": [ALL_ROUND]}, frames=[{"ground_truth": f} for f in frames]
    )
    counts = []
    with pytest.raises(grpc.RpcError, match="frame 21"):
        counts.extend(len(each.measurements) for each in stub.Sense(iter([request]), PATIENCE))
    assert (sum(counts), len(counts) > 4) == (20, True)


def test_a_gap_stays_in_its_place_behind_latency_and_a_bad_first_frame_recalls_nothing(cluster):
    rig = {"sensors": [ALL_ROUND | {"latency_ms": 1500}]}
    cluster.jobs.create({"name": "s", "sense": {"channel": "truth", "rig": rig}})
    samples = cluster.subscribe("truth/s")
    spoilt = frame(HOST, car(1, float("nan")), stationary_object=[standing(80, 5)])
    for first in FIRST, spoilt:
        with cluster.publisher(osi_channel("truth", GroundTruth)) as publisher:
            for payload in first.SerializeToString(), later(1), later(2), b"\xff", later(4):
                publisher.send(payload, 0)
    cluster.jobs.stop("s")
    found = [
        (s.sequence, s.missed, *true_ids(SensorData.FromString(s.payload).stationary_object))
        for s in take(samples, 7)
    ]
    assert found == [(0, 0, 9), (1, 0, 9), (2, 0, 9), (4, 1, 9), (1, 1, 80), (2, 0, 80), (4, 1, 80)]
