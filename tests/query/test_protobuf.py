import math

import numpy as np
import pytest
from google.protobuf.struct_pb2 import Struct
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView
from osi3.osi_trafficcommand_pb2 import TrafficCommand

from sensorloop import Channel, InvalidError, NotFoundError
from sensorloop.formats.osi_messages import osi_channel, schema_of
from sensorloop.query.osi import gap_between
from tests.query.recordings import MS, record, values


def track(name, messages, *times):
    return osi_channel(name, type(messages[0])), [m.SerializeToString() for m in messages], *times


def base(x, y, z=0, yaw=0, **more):
    size = {"length": 4, "width": 2, "height": 2}
    return {
        "position": {"x": x, "y": y, "z": z},
        "orientation": {"yaw": yaw},
        "dimension": size,
        **more,
    }


def world(*others, **fields):
    """The host heads north from (100, 50), at 20 m/s."""
    host = {"id": {"value": 7}, "base": base(100, 50, yaw=math.pi / 2, velocity={"y": 20})}
    return GroundTruth(moving_object=[*others[:1], host, *others[1:]], **fields)


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    def car(y, z=0):
        return {
            "id": {"value": 1},
            "type": 2,
            "base": base(100, y, z, math.pi / 2, velocity={"y": 5}),
        }

    walker = {"id": {"value": 2}, "type": 3, "base": base(94, 50)}
    once = {"host_vehicle_id": {"value": 7}, "stationary_object": [{"base": base(110, 50)}]}
    truths = [world(car(80), walker, **once), world(), world(car(53)), world(car(50, z=7))]
    seen = {
        "header": {"tracking_id": {"value": 9}, "existence_probability": 0.5},
        "base": base(8, 0),
    }
    actions = [], [{"lane_change_action": {}}], [{}, {"speed_action": {"absolute_target_speed": 0}}]
    commands = [TrafficCommand(traffic_participant_id={"value": 100}, action=a) for a in actions]
    settings = Struct(fields={"gain": {"number_value": 2}, "name": {"string_value": "a"}})
    return record(
        tmp_path_factory.mktemp("protobuf") / "drive.rec",
        track("truth", truths, [n * 10**5 * MS for n in range(4)]),
        track("view", [SensorView(global_ground_truth=truth) for truth in truths]),
        track("hostless", truths[1:]),
        track("truth/radar", [SensorData(), SensorData(moving_object=[seen])]),
        track("traffic/command", commands),
        (
            Channel("settings", "protobuf", schema=schema_of(Struct)),
            [settings.SerializeToString(), b""],
        ),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("min(truth.objects.distance)", [6, math.inf, 3, 7]),
        ("min(view.objects.gap)", [3, math.inf, 0, 5]),
        ("min(truth.stationary.gap)", [7] * 4),
        ("count(truth.objects)", [2, 0, 1, 1]),
        ("truth.host.speed + truth.host.base.position.y", [70] * 4),
        ("truth.objects[0].x", [30, None, 3, 0]),
        ("sum(o.y for o in truth.objects if o.type == 'pedestrian')", [6, 0, 0, 0]),
        ("min(o.gap / -o.vx for o in truth.objects if o.id == 1)", [26 / 15, math.inf, 0, 1 / 3]),
        ("sum(view.objects.base.velocity.y)", [5, 0, 5, 5]),
        ("count(truth.moving_object.type == 'TYPE_VEHICLE')", [1, 0, 1, 1]),
        ("any(truth/radar.objects.distance < 10)", [False, True]),
        (
            "sum(o.gap * o.header.existence_probability + o.id for o in truth/radar.objects)",
            [0, 12],
        ),
        ("traffic/command.traffic_participant_id.value == 100", [True] * 3),
        (
            "any(traffic/command.action.speed_action.absolute_target_speed == 0)",
            [False, False, True],
        ),
        ("count(has(a.lane_change_action) for a in traffic/command.action)", [0, 1, 0]),
        ("any(has(traffic/command.action.speed_action.duration))", [False] * 3),
        ("traffic/command.timestamp.seconds", [None] * 3),
        ("settings.fields.gain.number_value", [2, None]),
        ("settings.fields['name'].number_value", [None, None]),
    ],
)
def test_an_expression_has_its_value_in_each_message(drive, text, expected):
    assert values(drive, text) == pytest.approx(expected)


def test_a_window_knows_the_host_that_was_named_long_before(drive):
    assert values(drive, "min(truth.stationary.gap)", start_ns=3 * 10**5 * MS) == pytest.approx([7])


def test_mistakes_are_named(drive):
    with pytest.raises(NotFoundError, match="no field gab; it has gap"):
        values(drive, "min(truth.objects.gab)")
    with pytest.raises(NotFoundError, match=r"no value car; it has .*TYPE_VEHICLE"):
        values(drive, "any(truth.objects.type == 'car')")
    with pytest.raises(InvalidError, match=r"hostless: the ground truth names no host$"):
        values(drive, "min(hostless.objects.gap) > 0")


@given(*[st.floats(-6, 6)] * 3, st.tuples(*[st.floats(0.1, 8)] * 4))
def test_the_gap_is_the_least_distance_between_the_boxes(x, y, yaw, sides):
    """A convex shape's distance from another is their greatest separation in any direction."""
    angles = np.linspace(0, 2 * np.pi, 20_000)

    def reach(length, width, angles):
        return (length * abs(np.cos(angles)) + width * abs(np.sin(angles))) / 2

    apart = x * np.cos(angles) + y * np.sin(angles)
    apart -= reach(*sides[:2], angles) + reach(*sides[2:], angles - yaw)
    boxes = np.array([[sides[:2]], [sides[2:]]]).view([("length", "f8"), ("width", "f8")])[..., 0]
    (gap,) = gap_between(*np.array([[x], [y], [yaw]]), *boxes)
    assert gap == pytest.approx(max(apart.max(), 0), abs=0.003)
