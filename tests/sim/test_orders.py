import math
from itertools import islice

import numpy as np
import pytest
from osi3.osi_trafficcommand_pb2 import TrafficCommand

from sensorloop.formats.osi_messages import timestamp
from sensorloop_sim.highway import HOST_ID, Highway


class Drive:
    def __init__(self):
        self.highway = Highway(0)
        self._frames = iter(self.highway)
        self.start = next(self._frames).moving_object[0].base

    def command(self, vehicle=HOST_ID, **actions):
        """The reasons for what was dismissed. The actions have the ids 1, 2 and so on."""
        command = TrafficCommand(traffic_participant_id={"value": vehicle})
        for number, (name, fields) in enumerate(actions.items(), 1):
            header = {"action_id": {"value": number}}
            command.action.add(**{f"{name}_action": {"action_header": header, **fields}})
        dismissed = self.highway.command(command).dismissed_action
        return {each.dismissed_action_id.value: each.failure_reason for each in dismissed}

    def after(self, seconds):
        *_, truth = islice(self._frames, round(seconds / 0.05))
        assert self.highway.update().update[0] == truth.moving_object[0]
        return truth.moving_object[0].base


@pytest.fixture
def drive():
    return Drive()


def points(*rows):
    return [
        {
            "timestamp": timestamp(round(t * 1e9)),
            "position": {"x": x, "y": y},
            "orientation": {"yaw": 0.1},
        }
        for t, x, y in rows
    ]


@pytest.mark.parametrize(
    ("shape", "quarter"), [("LINEAR", 0.25), ("CUBIC", 5 / 32), ("SINUSOIDAL", 0.1464), ("STEP", 1)]
)
def test_a_speed_is_reached_in_its_shape_and_time_and_then_held(drive, shape, quarter):
    change = {
        "absolute_target_speed": 6,
        "duration": 4,
        "dynamics_shape": f"DYNAMICS_SHAPE_{shape}",
    }
    assert drive.command(speed=change) == {}
    assert drive.after(1).velocity.x == pytest.approx(26 - 20 * quarter, abs=0.01)
    assert drive.after(3).velocity.x == drive.after(2).velocity.x == pytest.approx(6)


def test_a_stop_takes_the_distance_that_is_given_and_ends_when_aborted(drive):
    drive.command(speed={"absolute_target_speed": 0, "distance": 52})
    assert drive.after(5).position.x == pytest.approx(52)
    drive.command(abort_actions={"target_action_id": [{"value": 1}]})
    assert drive.after(1).velocity.x > 1


def test_a_lane_change_of_plus_one_goes_right_beside_a_change_of_speed(drive):
    drive.command(lane_change={"relative_target_lane": 1}, speed={"absolute_target_speed": 20})
    halfway, end = drive.after(1.5), drive.after(2)
    assert halfway.position.y == pytest.approx(-1.8)
    assert halfway.orientation.yaw == pytest.approx(
        math.atan2(halfway.velocity.y, halfway.velocity.x)
    )
    assert halfway.velocity.y < -1
    assert (end.position.y, end.orientation.yaw, end.velocity.x) == pytest.approx((-3.6, 0, 20))
    assert drive.command(lane_change={"relative_target_lane": 1}) == {
        1: "there is no lane 1 to the right"
    }


def test_a_teleported_vehicle_is_there_in_the_next_frame_and_goes_on_as_it_faces(drive):
    drive.command(teleport={"position": {"x": 900, "y": -20}, "orientation": {"yaw": math.pi / 2}})
    there = drive.after(0.05).position
    assert (there.x, there.y, there.z) == (900, -20, drive.start.position.z)
    assert drive.after(0.5).position.y == pytest.approx(-7)


@pytest.mark.parametrize(("constrained", "yaw"), [(False, math.atan2(2, 10)), (True, 0.1)])
def test_a_trajectory_is_followed_on_time(drive, constrained, yaw):
    path = points((1, 20, 0), (2, 30, 2), (3, 35, 2), (3.5, 35, 2))
    drive.command(
        follow_trajectory={"trajectory_point": path, "constrain_orientation": constrained}
    )
    assert drive.after(0.5).position.x == pytest.approx(10)
    base = drive.after(1)
    found = base.position.x, base.position.y, base.velocity.x, base.velocity.y, base.orientation.yaw
    assert found == pytest.approx((25, 1, 10, 2, yaw))
    assert drive.after(4).position.x == 35


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ({"follow_path": {}}, "follow_path_action is not supported"),
        ({"speed": {"absolute_target_speed": -3}}, "from 0 to 100"),
        ({"speed": {"absolute_target_speed": np.nan}}, "from 0 to 100"),
        ({"speed": {"duration": -1}}, "0 or more"),
        ({"speed": {"duration": 2, "distance": 500}}, "it goes 26 m"),
        ({"lane_change": {"relative_target_lane": -2}}, "no lane 2 to the left"),
        ({"teleport": {}}, "needs a position"),
        ({"teleport": {"position": {"x": np.inf}}}, "needs a position"),
        ({"follow_trajectory": {"trajectory_point": points((0, 1, 1))}}, "no point after 0 s"),
        ({"follow_trajectory": {"trajectory_point": points((2, 1, 1), (1, 2, 2))}}, "have to rise"),
        ({"follow_trajectory": {"trajectory_point": points((1, 0, 0), (2, 900, 0))}}, "faster"),
        ({"vehicle": 5, "speed": {}}, "there is no vehicle 5"),
    ],
)
def test_what_cannot_be_done_is_dismissed_and_changes_nothing(drive, action, reason):
    assert reason in drive.command(**action)[1]
    assert drive.after(1) == Drive().after(1)


def test_a_commanded_vehicle_is_in_the_update(drive):
    drive.command(104, speed={"absolute_target_speed": 0, "dynamics_shape": "DYNAMICS_SHAPE_STEP"})
    drive.after(20)
    _, other = drive.highway.update().update
    assert (other.id.value, other.base.velocity.x) == (104, 0)


def test_a_vehicle_that_stops_in_a_lane_change_does_not_slide(drive):
    drive.command(lane_change={"relative_target_lane": 1}, speed={"duration": 1})
    assert drive.after(1.2).position.y == pytest.approx(drive.after(1).position.y)
