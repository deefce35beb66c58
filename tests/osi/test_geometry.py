import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from sensorloop import geometry
from sensorloop.formats.osi_trace import read_ground_truth
from sensorloop.geometry import angles_of, rotation_of
from tests.osi.worlds import (
    ALL_ROUND,
    frame,
    numbers,
    reference_rotation,
    rpy,
    sense,
    sense_all,
    thing,
    xyz,
)

vectors = st.tuples(*[st.floats(-100, 100)] * 3).map(np.array)
turns = st.tuples(st.floats(-3, 3), st.floats(-1.4, 1.4), st.floats(-3, 3)).map(np.array)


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
    assert data.version.version_minor == 8


@given(vectors, turns, vectors, vectors, turns, vectors, turns)
def test_a_detection_leads_back_to_the_object(place, turn, axle, mount, aim, target, facing):
    host = thing(7, place + 5000, turn) | {"vehicle_attributes": {"bbcenter_to_rear": xyz(axle)}}
    other = thing(1, target + 5000, facing)
    truth = frame(host, other, stationary_object=[other])
    data = sense(truth, position=list(mount), orientation_deg=list(np.degrees(aim)))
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
            sense(frame(host, other), position=list(mount), orientation_deg=[10, 20, 30])
            .moving_object[0]
            .base
        )

    moved = numbers(seen_at(1e-5).position) - numbers(seen_at(-1e-5).position)
    assert np.allclose(numbers(seen_at(0).velocity), moved / 2e-5, atol=1e-3)


def test_on_a_real_banked_track_detections_lead_back_to_their_objects(real_data):
    frames, count = list(read_ground_truth(real_data / "osi/esmini_gt_velodrome.osi.xz")), 0
    for truth, data in zip(frames, sense_all(frames, **ALL_ROUND), strict=True):
        by_id = {vehicle.id.value: vehicle for vehicle in truth.moving_object}
        host = by_id[8]
        body = reference_rotation(numbers(host.base.orientation))
        for seen in data.moving_object:
            local = numbers(host.vehicle_attributes.bbcenter_to_rear) + numbers(seen.base.position)
            actual = numbers(by_id[seen.header.tracking_id.value].base.position)
            assert np.allclose(numbers(host.base.position) + body @ local, actual)
            count += 1
    assert count > 1.5 * len(frames)


@given(turns, st.floats(0.1, 9))
def test_a_quaternion_gives_the_angles_of_its_rotation(angles, length):
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles / 2), np.sin(angles / 2)
    parts = {
        "w": cr * cp * cy + sr * sp * sy,
        "x": sr * cp * cy - cr * sp * sy,
        "y": cr * sp * cy + sr * cp * sy,
        "z": cr * cp * sy - sr * sp * cy,
    }
    found = geometry.quaternion_to_angles(**{n: [v * length, -v] for n, v in parts.items()})
    assert np.allclose(found, [angles, angles])


def test_a_quaternion_of_zeros_is_refused():
    with pytest.raises(sensorloop.InvalidError, match="zeros"):
        geometry.quaternion_to_angles(w=0, x=0, y=0, z=0)


def test_the_centre_of_a_car_that_faces_north_is_north_of_its_rear_axle():
    centre = geometry.rear_axle_to_centre((10, 20, 0.3), (0, 0, math.pi / 2), (-1.4, 0, -0.4))
    assert np.allclose(centre, (10, 21.4, 0.7))


def test_a_climb_towards_the_north_is_a_negative_pitch_and_a_quarter_turn():
    assert np.allclose(geometry.ned_to_enu((1, 2, 3)), (2, 1, -3))
    assert np.allclose(geometry.ned_to_enu_angles((0.1, 0.2, 0)), (0.1, -0.2, math.pi / 2))


@given(turns, vectors)
def test_a_point_on_a_body_is_in_the_same_place_in_ned_and_enu(angles, point):
    in_enu = reference_rotation(geometry.ned_to_enu_angles(angles)) @ (point * (1, -1, -1))
    assert np.allclose(geometry.ned_to_enu(reference_rotation(angles) @ point), in_enu)
