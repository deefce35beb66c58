import gzip
import lzma
import math
import struct

import cv2
import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

import sensorloop
from sensorloop.formats.osi_trace import read_ground_truth
from sensorloop.formats.osi_world import schema_of
from sensorloop.geometry import angles_of, rotation_of
from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1.osi_pb2_grpc import OsiServiceStub
from sensorloop_osi.sessions import RigSession
from tests.processes import PATIENCE, eventually, take

ALL_ROUND = {"name": "s", "range": 1e4, "fov_deg": [360, 180]}
vectors = st.tuples(*[st.floats(-100, 100)] * 3).map(np.array)
turns = st.tuples(st.floats(-3, 3), st.floats(-1.4, 1.4), st.floats(-3, 3)).map(np.array)


def xyz(values):
    return dict(zip("xyz", values, strict=True))


def rpy(values):
    return dict(zip(("roll", "pitch", "yaw"), values, strict=True))


def numbers(message):
    return np.array([getattr(message, field.name) for field in message.DESCRIPTOR.fields])


def thing(number, position, angles=(0, 0, 0), size=(4, 2, 1.5), **more):
    dimension = dict(zip(("length", "width", "height"), size, strict=True))
    base = {"position": xyz(position), "orientation": rpy(angles), "dimension": dimension}
    return {"id": {"value": number}, "base": base | more}


def frame(*vehicles, host=7, seconds=0, **more):
    named = {} if host is None else {"host_vehicle_id": {"value": host}}
    return GroundTruth(moving_object=vehicles, timestamp={"seconds": seconds}, **named, **more)


def sense(truth, **sensor):
    session = RigSession(pb.Rig(sensors=[ALL_ROUND | sensor]))
    return SensorData.FromString(session.sense(truth.SerializeToString())[0])


def reference_rotation(angles):
    x, y, z = (
        cv2.Rodrigues(angle * axis)[0] for angle, axis in zip(angles, np.eye(3), strict=True)
    )
    return z @ y @ x


@given(turns | st.sampled_from([np.array([0.3, side * math.pi / 2, 1.0]) for side in (-1, 1)]))
def test_rotations_are_yaw_pitch_roll_and_can_be_undone(angles):
    assert np.allclose(rotation_of(angles), reference_rotation(angles))
    assert np.allclose(rotation_of(angles_of(rotation_of(angles))), rotation_of(angles))


def test_an_offset_seen_from_a_quarter_turn():
    data = sense(frame(thing(7, (10, 20, 0), (0, 0, math.pi / 2)), thing(0, (15, 23, 0))))
    (seen,) = data.moving_object
    assert np.allclose(numbers(seen.base.position), (3, -5, 0))
    assert seen.base.orientation.yaw == pytest.approx(-math.pi / 2)
    assert [i.value for i in seen.header.ground_truth_id] == [0]
    assert not seen.base.HasField("velocity")
    assert (data.version.version_minor, data.sensor_id.value) == (8, 1)


@given(vectors, turns, vectors, vectors, turns, vectors, turns)
def test_a_detection_leads_back_to_the_object(place, turn, axle, mount, aim, target, facing):
    host = thing(7, place + 5000, turn) | {"vehicle_attributes": {"bbcenter_to_rear": xyz(axle)}}
    truth = frame(
        host, thing(1, target + 5000, facing), stationary_object=[thing(2, target + 5000, facing)]
    )
    data = sense(truth, position=mount, orientation_deg=np.degrees(aim))
    body, sensor = reference_rotation(turn), reference_rotation(aim)
    assert np.allclose(numbers(data.mounting_position.orientation), aim)
    for (seen,) in data.moving_object, data.stationary_object:
        assert np.allclose(
            place + body @ (axle + mount + sensor @ numbers(seen.base.position)), target, atol=1e-6
        )
        orientation = reference_rotation(numbers(seen.base.orientation))
        assert np.allclose(body @ sensor @ orientation, reference_rotation(facing), atol=1e-6)


@given(turns, turns, vectors, vectors, vectors, vectors)
def test_velocity_is_the_rate_at_which_the_position_changes(
    turn, rates, ours, theirs, target, mount
):
    def seen_at(seconds):
        host = thing(
            7,
            ours * seconds,
            turn + rates * seconds,
            velocity=xyz(ours),
            orientation_rate=rpy(rates),
        )
        other = thing(1, target + theirs * seconds, velocity=xyz(theirs))
        return (
            sense(frame(host, other), position=mount, orientation_deg=[10, 20, 30])
            .moving_object[0]
            .base
        )

    moved = numbers(seen_at(1e-5).position) - numbers(seen_at(-1e-5).position)
    assert np.allclose(numbers(seen_at(0).velocity), moved / 2e-5, atol=1e-3)


def test_an_object_is_seen_when_part_of_it_is_within_range_and_view():
    places = {
        1: (50, 0, 0),
        2: (101.9, 0, 0),
        3: (102.1, 0, 0),
        4: (-20, 0, 0),
        5: (10, 9.3, 0),
        6: (10, 9.5, 0),
        8: (10, 0, 5),
    }
    truth = frame(thing(7, (0, 0, 0)), *(thing(number, at) for number, at in places.items()))
    data = sense(truth, range=100, fov_deg=[70, 30])
    assert [seen.header.tracking_id.value for seen in data.moving_object] == [1, 2, 5]


@pytest.mark.parametrize(
    ("sensors", "message"),
    [
        ([], "1 to 64 sensors"),
        ([{"name": "a"}, {"name": "a"}], "several sensors"),
        ([{"name": "a", "preset": "sonar"}], "unknown preset"),
        ([{"name": "a", "position": [1, 2]}], "position needs 3"),
        ([{"name": "a", "range": 0}], "above 0"),
        ([{"name": "a", "fov_deg": [400, 30]}], "at most 360"),
    ],
)
def test_a_bad_rig_is_refused_at_creation(cluster, sensors, message):
    with pytest.raises(sensorloop.InvalidError, match=message):
        cluster.jobs.create({"name": "s", "sense": {"channel": "t", "rig": {"sensors": sensors}}})


def test_a_job_remembers_the_first_frame_and_survives_a_bad_one(cluster):
    cluster.jobs.create(
        {"name": "s", "sense": {"channel": "truth", "rig": {"sensors": [ALL_ROUND]}}}
    )
    samples = cluster.subscribe("truth/s")
    publisher = cluster.publisher("truth", encoding="protobuf", schema=schema_of(GroundTruth))
    host = thing(7, (0, 0, 0))
    publisher.send(
        frame(host, stationary_object=[thing(9, (5, 0, 0))]).SerializeToString(), time_ns=0
    )
    publisher.send(b"\xff\xff", time_ns=1)
    publisher.send(frame(host, host=None, seconds=2).SerializeToString(), time_ns=2)
    last = take(samples, 2)[-1]
    data = SensorData.FromString(last.payload)
    assert (last.sequence, last.missed, last.info.schema.name) == (2, 1, "osi3.SensorData")
    assert (data.timestamp.seconds, data.stationary_object[0].header.age) == (2, 2)
    assert "not an osi3.GroundTruth" in eventually(lambda: cluster.jobs.status("s").message)


def test_the_streaming_call_lists_candidates_for_a_host_that_is_not_named(cluster):
    truth = frame(thing(7, (0, 0, 0)), thing(8, (9, 0, 0)), host=None).SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{cluster.services()['osi'].port}") as channel:

        def call(**rig):
            request = pb.SenseRequest(rig={"sensors": [ALL_ROUND], **rig}, ground_truth=truth)
            return list(OsiServiceStub(channel).Sense(iter([request]), timeout=PATIENCE))

        with pytest.raises(grpc.RpcError, match=r"names no host.*one of: 7, 8"):
            call()
        (response,) = call(host_id=8)
    assert SensorData.FromString(response.sensor_data[0]).moving_object[0].base.position.x == -9


def trace(*messages):
    bodies = [message.SerializeToString() for message in messages]
    return b"".join(struct.pack("<I", len(body)) + body for body in bodies)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_traces_are_read_by_their_content_and_a_cut_is_an_error(tmp_path, pack):
    frames = [frame(thing(7, (n, 0, 0)), seconds=n) for n in range(3)]
    path = tmp_path / "trace.osi"
    for messages in frames, [SensorView(global_ground_truth=truth) for truth in frames]:
        path.write_bytes(pack(trace(*messages)))
        assert list(read_ground_truth(path)) == frames
        path.write_bytes(pack(trace(*messages))[:-3])
        with pytest.raises(sensorloop.InvalidError, match="cut off"):
            list(read_ground_truth(path))


def test_a_file_of_another_type_is_never_read_as_empty(tmp_path):
    detections = sense(frame(thing(7, (0, 0, 0)), thing(1, (9, 0, 0))))
    for content, message in (
        (trace(detections), "neither"),
        (b"", "empty"),
        (b"text " * 9, "no OSI trace"),
    ):
        (tmp_path / "t.osi").write_bytes(content)
        with pytest.raises(sensorloop.InvalidError, match=message):
            list(read_ground_truth(tmp_path / "t.osi"))


def test_on_a_real_banked_track_distances_are_kept(real_data):
    session, detections = RigSession(pb.Rig(sensors=[ALL_ROUND])), 0
    for truth in read_ground_truth(real_data / "osi" / "esmini_gt_velodrome.osi.xz"):
        data = SensorData.FromString(session.sense(truth.SerializeToString())[0])
        by_id = {vehicle.id.value: vehicle for vehicle in truth.moving_object}
        host = by_id[8]
        body = reference_rotation(numbers(host.base.orientation))
        for seen in data.moving_object:
            local = numbers(host.vehicle_attributes.bbcenter_to_rear) + numbers(seen.base.position)
            actual = numbers(by_id[seen.header.tracking_id.value].base.position)
            assert np.allclose(numbers(host.base.position) + body @ local, actual)
            detections += 1
    assert detections == 2 * 931
