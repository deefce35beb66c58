import json
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop import Channel, Flag, InvalidError, NotFoundError, Writer, layouts
from sensorloop.batch import SEQUENCE
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.query import diff
from sensorloop.query.pairing import paired
from tests.messages import bags
from tests.query.recordings import DBC, MS, documents, frames, record, records
from tests.rec.drives import video


@pytest.fixture
def compare(tmp_path):
    """Records two tracks, and gives a function from options to the first divergence."""

    def prepare(a, b, **more):
        name = len(list(tmp_path.iterdir()))
        pair = [
            record(tmp_path / f"{name}{n}.rec", t, **more)
            for n, t in zip("ab", (a, b), strict=True)
        ]

        def first(**options):
            result = diff(*pair, **options)
            json.dumps(result.as_dict(), allow_nan=False)
            found = result.first
            assert any(c.different or c.only_a or c.only_b for c in result.channels) == bool(found)
            return found and (found.time_ns // MS, found.field, found.a, found.b)

        return first

    return prepare


times = st.lists(st.integers(0, 30), max_size=15).map(sorted)


@given(times, times, st.integers(0, 4), st.integers(1, 6), st.integers(1, 6))
def test_pairs_are_those_of_a_plain_walk_however_the_samples_are_batched(a, b, tolerance, m, n):
    expected, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if abs(a[i] - b[j]) <= tolerance:
            expected.append((i, j))
        i, j = i + (a[i] <= b[j] + tolerance), j + (b[j] <= a[i] + tolerance)

    def batches(stamps, size):
        whole = bags.batch_of(Channel("c", "raw"), [b""] * len(stamps), stamps)
        whole.rows[:, SEQUENCE] = range(len(stamps))
        return (whole.take(slice(at, at + size)) for at in range(0, len(stamps), size))

    steps = list(paired(batches(a, m), batches([t + 100 for t in b], n), tolerance, 100))
    found = [
        pair
        for x, y, in_x, in_y in steps
        if x and y
        for pair in zip(x.rows[in_x, SEQUENCE], y.rows[in_y, SEQUENCE], strict=True)
    ]
    assert found == expected
    assert [sum(len(s[side].rows) for s in steps if s[side]) for side in (0, 1)] == [len(a), len(b)]


def test_a_number_is_named_with_both_values_and_has_its_tolerances(compare):
    a = np.array([((1, 100, math.nan), (0, 0, 0))] * 5, layouts.IMU)
    b = a.copy()
    b["accel"][2, 1], b["gyro"][3, 0] = 100.1, -0.0
    b["gyro"][4, 2] = 0.5
    first = compare(records("imu", a), records("imu", b))
    assert first() == (2, "accel[1]", 100, 100.1)
    later = (4, "gyro[2]", 0, 0.5)
    assert first(tolerance=0.2) == first(relative_tolerance=0.002) == later
    for pattern in "accel", "imu.accel", "imu.accel.y", "*.accel[1]", "acc*":
        assert first(ignore=[pattern]) == first(tolerance={pattern: 1}) == later
    assert first(ignore=["accel.x", "gps.accel"])[0] == 2
    assert first(tolerance={"*": 1, "imu.gyro.z": 0.4}) == later
    assert first(tolerance=0.5) is None


def test_large_integers_and_infinity_are_not_rounded_away(compare):
    kind = [("n", "i8"), ("x", "f8")]
    a = np.array([(2**62, 0), (-(2**63), 0), (0, math.inf)], kind)
    b = np.array([(2**62 + 2, 0), (2**63 - 1, 0), (0, 1)], kind)
    first = compare(records("c", a), records("c", b))
    assert [first(tolerance=t)[0] for t in (1, 2)] == [0, 1]
    assert first(ignore=["n"], relative_tolerance=1) == (2, "x", "inf", 1)


def test_times_have_a_tolerance_and_a_shift(compare):
    stamps = np.arange(4) * 10 * MS
    first = compare(documents("c", range(4), stamps), documents("c", range(4), stamps + 8 * MS))
    assert first() == first(time_tolerance_ns=8 * MS - 1) == (0, "sample", "present", "absent")
    assert first(time_tolerance_ns=8 * MS) is first(shift_ns=8 * MS) is first(shift_ns=None) is None
    longer = compare(documents("c", range(2)), documents("c", range(3)))
    assert longer() == (2, "sample", "absent", "present")


def test_the_earliest_of_all_channels_is_first_and_each_is_counted(tmp_path):
    a = record(tmp_path / "a.rec", documents("a", [0, 0, 0]), documents("b", [0, 0, 0]))
    b = record(
        tmp_path / "b.rec",
        documents("a", [0, 0, 1]),
        documents("b", [0, 2]),
        documents("c", [0], [5 * MS]),
    )
    result = diff(a, b)
    assert str(result.first) == "b at 0.001000 s (sequence 1): value is 0 in A and 2 in B"
    counts = [(c.name, c.paired, c.different, c.only_a, c.only_b) for c in result.channels]
    assert counts == [("a", 3, 1, 0, 0), ("b", 2, 1, 1, 0), ("c", 0, 0, 0, 1)]
    assert diff(a, b, common=True, ignore=["b"], tolerance=1).same
    with pytest.raises(NotFoundError, match="no channel d; it has a, b, c"):
        diff(a, b, ["a", "d"])
    with pytest.raises(NotFoundError, match="no channel is left"):
        diff(a, b, "c", common=True)
    for options in {"tolerance": math.nan}, {"time_tolerance_ns": -1}, {"shift_ns": math.inf}:
        with pytest.raises(InvalidError):
            diff(a, b, **options)


def test_stamps_of_the_source_count_and_those_of_the_host_do_not(tmp_path):
    stamps = (
        {},
        {"flags": Flag.INJECTED},
        {"flags": Flag.INVALID},
        {"sequence": 4},
        {"exposure_ns": 1},
    )
    for n, more in enumerate(stamps):
        with Writer(tmp_path / f"{n}.rec", seal=False) as out:
            out.channel("c", encoding="raw").send(b"x", time_ns=0, **more)
    found = [diff(tmp_path / "0.rec", tmp_path / f"{n}.rec").first for n in range(1, 5)]
    assert [f and f.field for f in found] == [
        None,
        "sample.invalid",
        "sample.sequence",
        "sample.exposure_ns",
    ]
    assert diff(tmp_path / "0.rec", tmp_path / "3.rec", ignore=["sample.sequence"]).same


def test_bytes_have_no_tolerance(compare):
    raw = Channel("c", "raw")
    assert compare((raw, [b"", b"abc"]), (raw, [b"", b"abd"]))(tolerance=9) == (
        1,
        "payload[2]",
        99,
        100,
    )
    assert compare((raw, [b"a", b"b"]), (raw, [b"a", b""]))() == (1, "len(payload)", 1, 0)
    large = bytes(1 << 20)
    assert compare((raw, [large + b"a"]), (raw, [large + b"b"]))()[1] == "payload[1048576]"


def test_clouds_are_compared_point_by_point_also_inside_ros_messages(compare):
    a = np.zeros(3, [("x", "f4"), ("ring", "u2")])
    b = a.copy()
    b["x"][2] = 0.25
    assert compare(records("c", [a]), records("c", [a[:2]]))() == (0, "records", 3, 2)
    ros = [(bags.channel_for(m), [bags.serialized(m)]) for m in map(bags.cloud, (a, b))]
    for first in compare(records("c", [a]), records("c", [b])), compare(*ros):
        assert (first(), first(tolerance=0.25)) == ((0, "[2].x", 0, 0.25), None)


def test_messages_are_compared_by_their_fields(compare):
    def truth(x, more=b""):
        cars = [{"id": {"value": 1}}, {"base": {"position": {"x": x}}}]
        return osi_channel("t", GroundTruth), [
            GroundTruth(moving_object=cars).SerializeToString() + more
        ]

    first = compare(truth(1), truth(1.5))
    assert first() == (0, "moving_object[1].base.position.x", 1, 1.5)
    assert first(ignore=["t.moving_object.base"]) is first(tolerance={"*.position": 0.5}) is None
    assert compare(truth(1), truth(1, b"\xf8\x07\x01"))()[1] == "unknown_fields"
    assert compare(truth(1), truth(1, b"\xff"))()[3].startswith("cannot be decoded")

    imus = [[bags.imu((0, y * n, 0)) for n in (0, 1, 1, 0)] for y in (1, 2)]
    imus[1][3].header.frame_id = "other"
    first = compare(*((bags.channel_for(m[0]), list(map(bags.serialized, m))) for m in imus))
    assert first() == (1, "linear_acceleration.y", 1, 2)
    assert first(tolerance=1) == (3, "header.frame_id", "sensor", "other")
    assert first(tolerance=1, ignore=["header"]) is None

    a = [{"a": 1, "b": [1]}, {"a": {}}, {"b": [1]}, {"c": True}]
    b = [{"b": [1.0], "a": 1}, {}, {"b": [1, 2]}, {"c": 1}]
    first = compare(documents("j", a), documents("j", b))
    found = [first(ignore=list(names)) for names in ("", "a", "ab")]
    assert found == [(1, "a", {}, "absent"), (2, "len(b)", 1, 2), (3, "c", True, 1)]


def test_can_frames_are_compared_by_their_signals(compare):
    a = frames((256, b"\1"), (256, b"\4\0\1"), (256, b"\4\0\1"), (256, b"\4\0\1\0"), (1, b""))
    b = frames((256, b"\1"), (256, b"\4\0\2"), (256, b"\5\0\3"), (256, b"\4\0\1\1"), (2, b""))
    b["data"][0, 5] = 9
    first = compare(records("can", a), records("can", b), dbc=DBC)
    assert first() == (1, "WHEELS.COUNTER", 1, 2)
    assert first(ignore=["*.COUNTER"]) == (2, "WHEELS.SPEED", 2, 2.5)
    assert first(tolerance=5) == (3, "data[3]", 0, 1)
    assert first(tolerance=5, ignore=["data"]) == (4, "id", 1, 2)


def test_pictures_are_compared_by_their_pixels_in_any_encoding(compare):
    picture = np.random.default_rng(0).integers(0, 200, (16, 16, 3), np.uint8)
    other = picture.copy()
    other[3, 5, 1] += 4
    plain = Channel("c", "bgr8", width=16, height=16), [picture, picture]
    first = compare(
        plain,
        (Channel("c", "png"), [cv2.imencode(".png", p)[1].tobytes() for p in (picture, other)]),
    )
    assert first() == (1, "pixel[3][5][1]", picture[3, 5, 1], other[3, 5, 1])
    psnr = 10 * math.log10(255**2 / (16 / picture.size))
    assert first(tolerance=4) is first(min_psnr=psnr - 0.01) is None
    assert first(min_psnr=70) == (1, "psnr", "at least 70 dB", f"{psnr:.2f} dB")
    # Both are black in BGR.
    nv12 = Channel("c", "nv12", width=2, height=2)
    assert compare(*((nv12, [bytes([y, 0, 0, 0, 128, 128])]) for y in (0, 1)))()[1] == "pixel[0][0]"


def test_a_lost_packet_spoils_a_video_until_its_next_keyframe(tmp_path):
    for name, lost in ("a", None), ("b", 13):
        with Writer(tmp_path / f"{name}.rec", seal=False) as out:
            camera = out.channel("c", encoding="h264", width=32, height=32)
            for n, (packet, keyframe) in enumerate(video()):
                if n != lost:
                    camera.send(
                        packet, n, sequence=n, flags=Flag.KEYFRAME * keyframe, missed=n - 1 == lost
                    )
    with Writer(tmp_path / "plain.rec", seal=False) as out:
        camera = out.channel("c", encoding="bgr8", width=32, height=32)
        for n in range(40):
            camera.send(np.full((32, 32, 3), 5 * n, np.uint8), n)
    a, b, plain = (tmp_path / f"{name}.rec" for name in ("a", "b", "plain"))
    (result,) = diff(a, b).channels
    assert (result.first.time_ns, result.only_a, result.different) == (13, 1, 6)
    assert [diff(plain, a, tolerance=t).same for t in (0, 3)] == [False, True]
