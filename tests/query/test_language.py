import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop import Channel, Error, InvalidError, NotFoundError, layouts
from sensorloop.query import Expression
from tests.messages import bags
from tests.query.recordings import DBC, MS, documents, frames, record, records, values
from tests.test_examples import code_in


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    imu = np.array([((n, -2 * n, 0.1), (3, 4, 0)) for n in range(3)], layouts.IMU)
    small = np.array([(200, [7], 2**63 + 1)] * 3, [("n", "u1"), ("one", "f8", 1), ("big", "u8")])
    clouds = [
        np.array([(x, 0, 0, 0) for x in xs], layouts.POINT) for xs in ([1, math.nan, 5], [], [2])
    ]
    can = frames((256, b"\x14\0\1"), (257, b"\1\7"), (257, b"\2\7"), (256, b"\x28\0\2"), (9, b""))
    ros = [bags.imu((n, 0, 0)) for n in range(3)]
    cloud = bags.cloud(np.zeros(2, [("x", "f4"), ("ring", "u2")]))
    states = [
        {"mode": "on", "in": {"a b": 1}, "at": [1, 2], "cars": [{"v": 1, "ids": [1, 2]}, {"v": 4}]},
        {"mode": "off", "at": [3, 4], "cars": []},
        {"mode": None, "in": {"a b": 2.5}},
    ]
    return record(
        tmp_path_factory.mktemp("language") / "drive.rec",
        records("imu", imu),
        records("/car/front-1.5", small),
        records("car/0/small", small),
        records("lidar", clouds),
        records("can", can),
        (bags.channel_for(ros[0], "/imu/data"), list(map(bags.serialized, ros))),
        (bags.channel_for(cloud, "cloud"), [bags.serialized(cloud)]),
        documents("state", states),
        (Channel("camera", "raw"), [b"a", b"bc", b""], [0, 5 * MS, 6 * MS]),
        (Channel("silent", "struct", dtype=layouts.IMU), []),
        dbc=DBC,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("imu.accel.y < -1", [False, True, True]),
        ("imu.accel[0] + imu.accel[-2]/2", [0, 0, 0]),
        ("imu.accel.z == 0.1", [True] * 3),
        ("0 < imu.accel.x <= 1", [False, True, False]),
        ("not imu.accel.x or imu.accel.x in [2, 5]", [True, False, True]),
        ("abs(imu.accel.y) if imu.accel.x not in (1,) else -1", [0, -1, 4]),
        ("norm(imu.gyro) + max(imu.accel.x, 1, -inf)", [6, 6, 7]),
        ("1/imu.accel.x", [math.inf, 1, 0.5]),
        ("imu.accel.y/imu.gyro.y", [0, -0.5, -1]),
        ("car/0/small.n + car/0/small.n - 401", [-1] * 3),
        ("car/0/small.n >> 3 & 3", [1] * 3),
        ("car/0/small.n > -1 and car/0/small.n < 1000", [True] * 3),
        ("car/0/small.big == 9223372036854775808", [False] * 3),
        ("`/car/front-1.5`.one", [7] * 3),
        ("min(lidar.x)", [1, math.inf, 2]),
        ("mean(lidar.x) > 2.5", [True, False, False]),
        ("count(lidar.x > 1) + 10 * len(lidar) + 100 * count(lidar)", [331, 0, 111]),
        ("all(p.x > 1 for p in lidar if not isnan(p.x))", [False, True, True]),
        ("lidar[2].x", [5, None, None]),
        ("can.WHEELS.SPEED", [10, 20]),
        ("can.PAGES.BRAKE", [7]),
        ("can.WHEELS.SPEED + can.PAGES.BRAKE", [None, 17, 27]),
        ("can.id == 9 and can.WHEELS.SPEED == 20", [False] * 4 + [True]),
        ("interval(can.WHEELS.SPEED)", [None, 0.003]),
        ("/imu/data.linear_acceleration.x/2", [0, 0.5, 1]),
        ("2 * /imu/data.linear_acceleration_covariance[4]", [8] * 3),
        ("/imu/data.header.frame_id == 'sensor'", [True] * 3),
        ("max(f.offset for f in cloud.fields if f.name != 'x')", [4]),
        ("state.mode != 'on'", [False, True, None]),
        ("'ff' in state.mode", [False, True, None]),
        ("state.in.`a b` + state['in']['a b']", [2, None, 5]),
        ("state.at.y", [2, 4, None]),
        ("state.at.y > 3 or state.in['a b'] > 2", [False, True, True]),
        ("state.at.y > 3 and state.in['a b'] > 2", [False, None, None]),
        ("has(state.in) or has(state.error)", [True, False, True]),
        ("sum(state.cars.v) + count(state.cars)", [7, 0, 0]),
        ("sum(c.v * i for c in state.cars for i in c.ids)", [3, 0, 0]),
        ("sum(state.cars.v * state.cars.ids)", [3, 0, 0]),
        ("sum(v/2 for v in state.at)", [1.5, 3.5, 0]),
        ("max(count(state.at < c.v) for c in state.cars)", [2, -math.inf, -math.inf]),
        ("camera", [True] * 3),
        ("size(camera) + sequence(camera) + missed(camera)", [1, 3, 2]),
        ("time(camera) == time_ns(camera) / 1e9 and not invalid(camera)", [True] * 3),
        ("age(imu) + 0 * size(camera)", [0, 0, 0, 0, 0.003, 0.004]),
        ("imu.accel.x\n  < 1", [True, False, False]),
        ("imu.accel.x > silent.accel.x", [None] * 3),
    ],
)
def test_an_expression_has_its_value_in_each_sample(drive, text, expected):
    assert values(drive, text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("imv.accel.x", "no channel imv; it has imu, "),
        ("imu.acel.x", "imu has no field acel; it has accel, gyro"),
        ("imu.accel.w", "no field w; it has x, y, z"),
        ("silent.acel.x", "no field acel"),
        ("can.WHEEL.SPEED", "no message or field WHEEL; it has WHEELS, "),
        ("can.WHEELS.SPED", "no signal SPED; it has SPEED, COUNTER"),
        ("/imu/data.header.stamp.secs", "no field secs; it has sec, nanosec"),
        ("state.mod == 'on'", "state has no field mod; it has mode, "),
        ("any(state.cars.w > 0)", "no field w"),
        ("camera.x", r"camera \(raw\) has no field x"),
    ],
)
def test_an_unknown_name_is_answered_with_those_that_there_are(drive, text, cause):
    with pytest.raises(NotFoundError, match=cause):
        values(drive, text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no expression"),
        ("imu.accel.x = 1", "write == for ="),
        ("imu.accel.x < 1 && true", "joined with and"),
        ("cam-1.x > 0", "backquotes"),
        ("min(lidar.x, default=1)", "by name"),
        ("imu.accel.x # < 1", "#"),
        ("imu.accel.x; 1", "no expression"),
        ("1 < 2", "names no channel"),
        ("open('x')", "no function open"),
        ("imu.accel.tolist()", "no function"),
        ("(lambda: imu)", "cannot be used"),
        ("[imu.accel.x]", "cannot be used"),
        ("abs(imu.accel.x, 1)", "takes 1"),
        ("imu.accel.x < " + "9" * 30, "64 bits"),
        ("imu.accel.x" + " " * 4000, "at most 4000"),
        ("(" * 1000 + "imu" + ")" * 1000, "no expression"),
        ("-" * 3000 + "imu", "nested 50"),
        ("imu" + ".x" * 60, "nested 50"),
        ("lidar.x > 1", "lidar is a list"),
        ("imu.accel > 1", "imu.accel is a list"),
        ("imu > 1", "fields accel, gyro"),
        ("any(imu.accel > imu.gyro)", "different lists"),
        ("imu.accel[3]", "has 3 items"),
        ("imu.accel[0.5]", "whole number"),
        ("state.mode > 1", "is text"),
        ("imu.accel.x == 'a'", "is text"),
        ("len(state.mode)", "no list"),
        ("imu.accel.x < 1 & imu.accel.y", "write and"),
    ],
)
def test_what_makes_no_sense_is_refused(drive, text, cause):
    with pytest.raises(InvalidError, match=cause):
        values(drive, text)


WORDS = [
    *("imu.accel", "imu", "lidar.x", "lidar", "state.cars", "state.mode", "state.at", "can.id"),
    *(
        "can.WHEELS.SPEED",
        "camera",
        "cloud.fields",
        "o",
        "o.v",
        "0",
        "2.5",
        "'on'",
        "true",
        "9**9**9",
    ),
]
SHAPES = [
    *(
        f"({{}} {sign} {{}})"
        for sign in ["+", "/", "//", "%", "<", "==", "and", "or", "in", "&", "<<"]
    ),
    *(
        f"{name}({{}})"
        for name in [
            "any",
            "min",
            "mean",
            "count",
            "norm",
            "len",
            "has",
            "abs",
            "time",
            "age",
            "-",
            "not",
        ]
    ),
    *("{}[{}]", "{}.x", "max({}, {})", "sum({} for o in {})", "({} if {} else {})", "({} in [{}])"),
]


def _filled(parts):
    return st.builds(str.format, st.sampled_from(SHAPES), parts, parts, parts)


@given(st.lists(st.recursive(st.sampled_from(WORDS), _filled, max_leaves=12), max_size=12))
def test_any_expression_has_values_or_a_clear_error(drive, texts):
    for text in texts:
        try:
            chunks = list(Expression(text).over(drive))
            for term in Expression(text).terms():
                assert term.expression.names
        except Error:
            continue
        for times, found, known in chunks:
            assert (found.dtype in (bool, float), found.shape) == (True, times.shape)
            assert known.shape == times.shape


def test_the_documented_expressions_name_the_channels_that_they_seem_to():
    (block,) = code_in("docs/find.md", "text")
    names = {name for line in block.splitlines() for name in Expression(line).names}
    assert names == {"lidar", "truth", "gnss", "truth/radar", "traffic/command"}


def test_the_terms_of_a_plot_are_the_numbers_that_are_compared():
    text = "-4 < `a-1`.x <= 2 * 3 and not (b/c.y > b/c.z or all(o.gap > 1 for o in t.objects))"
    expression = Expression(text + " and b/c.mode == 'on'")
    assert [(term.expression.text, term.bound) for term in expression.terms()] == [
        ("`a-1`.x", -4),
        ("`a-1`.x", 6),
        ("b/c.y", None),
        ("b/c.z", None),
        ("min(o.gap for o in t.objects)", 1),
    ]
    assert expression.channels(["t", "o", "b", "b/c", "a-1"]) == ["t", "b/c", "a-1"]
