import dataclasses

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from sensorloop import Channel, DecodeError, Schema
from sensorloop.messages.cameras import calibration_in
from sensorloop.messages.plain import plain
from sensorloop.messages.ros import codec_of, ros1_to_cdr
from sensorloop.messages.ros_types import known_schema
from sensorloop.messages.tables import tables
from tests.messages import bags
from tests.messages.bags import batch_of, make, sample_of, samples_of

NEXT = "\n" + "=" * 80 + "\nMSG: "
NUMBERS = ["bool", "uint8", "int16", "uint32", "int64", "float32", "float64"]
BGR = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
DEEP = BGR.astype(np.uint16) * 200
POINTS = np.zeros(
    (2, 3), {"names": [*"xyz", "ring"], "formats": ["f4"] * 3 + ["u2"], "offsets": [0, 4, 8, 16]}
)


def assert_same(ours, theirs):
    if dataclasses.is_dataclass(theirs):
        for name in ours._fields:
            assert_same(getattr(ours, name), getattr(theirs, name))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert plain(ours) == plain(theirs)


def assert_columns_are_the_values(channel, payloads):
    (table,) = tables(batch_of(channel, payloads))
    for row, sample in enumerate(samples_of(channel, payloads)):
        assert plain({n: c[row] for n, c in table.columns.items()}) == plain(sample.values())
    last = list(table.columns)[-1]
    (alone,) = tables(batch_of(channel, payloads), [last])
    assert plain(alone.columns) == plain({last: table.columns[last]})


def custom(text, payload=b"", encoding="ros1", language="ros1msg"):
    schema = Schema("own/msg/Outer", language, text.encode())
    return samples_of(Channel("own", encoding, schema=schema), [payload])[0]


def fields_of(*types):
    shapes = st.sampled_from(["", "", "[]", "[2]"])
    return st.lists(
        st.tuples(st.sampled_from([*NUMBERS, "string", *types]), shapes), min_size=1, max_size=5
    )


@given(fields_of("Inner"), fields_of(), st.sampled_from(["ros1", "<", ">"]), st.randoms())
def test_any_type_is_read_and_written_as_rosbags_does(outer, inner, dialect, random):
    fields = {"Outer": outer, "Inner": inner}
    text = f"{NEXT}own/Inner\n".join(
        "\n".join(f"{kind}{shape} f{n}" for n, (kind, shape) in enumerate(members))
        for members in fields.values()
    )
    types = get_typestore(Stores.EMPTY)
    types.register(get_types_from_msg(text, "own/msg/Outer"))

    def value(kind, shape=""):
        if shape:
            items = [value(kind) for _ in range(2 if shape == "[2]" else random.randrange(3))]
            return np.array(items, kind) if kind in NUMBERS else items
        if kind in fields:
            return types.types[f"own/msg/{kind}"](*(value(*member) for member in fields[kind]))
        number = random.randrange(100)
        return "äbc"[: number % 4] if kind == "string" else np.array(number, kind).item()

    messages = [value("Outer") for _ in range(3)]
    payloads = [
        bytes(types.serialize_ros1(message, "own/msg/Outer"))
        if dialect == "ros1"
        else bytes(types.serialize_cdr(message, "own/msg/Outer", little_endian=dialect == "<"))
        for message in messages
    ]
    encoding = "ros1" if dialect == "ros1" else "cdr"
    channel = Channel("own", encoding, schema=Schema("own/msg/Outer", "", text.encode()))
    for sample, message in zip(samples_of(channel, payloads), messages, strict=True):
        assert_same(sample.message(), message)
        if dialect != ">":
            assert codec_of(channel.schema, encoding).write(sample.message()) == sample.payload
    assert_columns_are_the_values(channel, payloads)


@pytest.mark.parametrize("bag", ["sick_radar_lidar", "example-bz2", "robot_localization_test2"])
def test_real_bags_decode_as_with_rosbags_and_convert_to_ros_2(real_data, bag):
    for channel, payloads, messages in bags.topics_in(real_data / f"ros1/{bag}.bag"):
        payloads = payloads[:12]
        schema, convert = ros1_to_cdr(channel.schema)
        types = get_typestore(Stores.EMPTY)
        types.register(get_types_from_msg(schema.data.decode(), schema.name))
        for sample, message in zip(samples_of(channel, payloads), messages, strict=False):
            assert_same(sample.message(), message)
            converted = convert(sample.payload)
            ours = codec_of(schema, "cdr").read(memoryview(converted))
            assert_same(ours, types.deserialize_cdr(converted, schema.name))
            assert_same(ours, message)
            if channel.schema.name.endswith("PointCloud2"):
                assert len(sample.array()["x"]) == message.width * message.height
        assert_columns_are_the_values(channel, payloads)


@given(st.data())
def test_a_damaged_payload_decodes_or_is_refused_alike_by_both_ways(data):
    message = data.draw(st.sampled_from([bags.cloud(POINTS), bags.image(BGR, "rgb8")]))
    whole = bags.serialized(message)
    payload = bytearray(whole[: data.draw(st.sampled_from([None, None, 0, 3, 30, -4]))])
    for _ in range(2 * bool(payload)):
        payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    channel, payloads = bags.channel_for(message), [whole, bytes(payload), whole]
    sample = samples_of(channel, payloads)[1]
    try:
        sample.message()
    except DecodeError:
        with pytest.raises(DecodeError, match="topic: the payload is no sensor_msgs"):
            tables(batch_of(channel, payloads))
        return
    assert_columns_are_the_values(channel, payloads)
    try:
        assert sample.array().nbytes <= len(payload)
    except DecodeError:
        return


def test_a_definition_in_idl_and_a_standard_type_without_one_decode():
    part = (
        "=" * 80 + "\nIDL: own/msg/{0}\nmodule own {{ module msg {{ struct {0} {{ {1} }}; }}; }};\n"
    )
    text = part.format("Outer", "own::msg::Inner a; sequence<int16> b;")
    text += part.format("Inner", "octet c;")
    sample = custom(text, b"\0\1\0\0" + b"\xff\0\0\0\1\0\0\0\xfe\xff", "cdr", "ros2idl")
    assert plain(sample.values()) == {"a.c": 255, "b": [-2]}
    payload = bags.serialized(bags.imu((1, 2, 3)))
    for schema in Schema("sensor_msgs/msg/Imu"), known_schema("sensor_msgs/msg/Imu", "ros2msg"):
        (sample,) = samples_of(Channel("imu", "cdr", schema=schema), [payload])
        assert sample.message().linear_acceleration == (1, 2, 3)
    assert known_schema("own/msg/Outer", "ros2msg") is None


def test_a_definition_is_data_whatever_it_spells(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    sample = custom(f"string A=0*{code}\r\nint8 import\r\nint8 count # {code}\r\n", b"\1\2")
    assert sample.values() == {"import": 1, "count": 2}
    with pytest.raises(DecodeError, match="no valid ros1msg"):
        custom(f"int8 a\n{code}").message()
    assert not list(tmp_path.iterdir())


def chain(depth, fields):
    texts = [fields.format(f"T{n + 1}") + f"{NEXT}own/T{n + 1}\n" for n in range(depth)]
    return "".join(texts)


@pytest.mark.parametrize(
    ("text", "payload", "cause"),
    [
        ("Outer[] again", b"", "holds itself"),
        ("Missing a", b"", "no definition of own/msg/Missing"),
        (chain(40, "{} a"), b"", "nested more than 32"),
        (chain(30, "{0} a\n{0} b"), b"", "too many messages without fields"),
        (chain(30, "{0} a\n{0} b") + "int8 c", b"\0", "payload is no"),
        (chain(1, "{}[] a"), b"\xff" * 4, "payload is no"),
        ("string[] a", b"\xff" * 8, "payload is no"),
        ("float64[99999999999] a", b"", "an array of length"),
        ("int8 a", b"\0\0", "payload is no"),
    ],
    ids=range(9),
)
def test_what_would_take_for_ever_or_cannot_be_is_refused(text, payload, cause):
    sample = custom(text, payload)
    for decode in sample.message, lambda: tables(batch_of(sample.info, [payload]), ["other"]):
        with pytest.raises(DecodeError, match=f"own: .*{cause}"):
            decode()


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("bgr8", BGR, BGR),
        ("rgb8", BGR[..., ::-1], BGR),
        ("rgba8", np.dstack([BGR[..., ::-1], BGR[..., 0]]), BGR),
        ("8UC1", BGR[..., 0], BGR[..., 0]),
        ("bayer_rggb8", BGR[..., 0], BGR[..., 0]),
        ("16UC1", DEEP[..., 0].astype(">u2"), DEEP[..., 0]),
        ("32FC1", BGR[..., 0] / np.float32(7), BGR[..., 0] / np.float32(7)),
        ("rgb16", DEEP[..., ::-1].astype(">u2"), DEEP),
        ("16SC2", BGR[..., :2].astype("i2") - 99, BGR[..., :2].astype("i2") - 99),
        ("yuv422", np.full((4, 6, 2), (128, 235), np.uint8), np.full((4, 6, 3), 255)),
        ("yuv422_yuy2", np.full((4, 6, 2), (16, 128), np.uint8), np.zeros((4, 6, 3))),
    ],
)
@pytest.mark.parametrize("padding", [0, 8])
def test_an_image_is_an_array_in_bgr(encoding, stored, expected, padding):
    big = stored.dtype.byteorder == ">"
    sample = sample_of(bags.image(np.ascontiguousarray(stored), encoding, padding, big))
    assert np.array_equal(sample.array(), expected)


def test_compressed_pictures_and_depth_decode():
    def compressed(name, pixels, header=b""):
        data = np.frombuffer(header + cv2.imencode(".png", pixels)[1].tobytes(), np.uint8)
        return sample_of(make("CompressedImage", format=name, data=data)).array()

    assert np.array_equal(compressed("rgb8; jpeg compressed bgr8", BGR), BGR)
    header = np.array([0, 100, -10], "<f4").tobytes()
    inverse = np.array([[0, 10, 40]], np.uint16)
    assert compressed("16UC1; compressedDepth", inverse, header).tolist() == [[0, 10, 40]]
    assert plain(compressed("32FC1; compressedDepth png", inverse, header)) == [[None, 5, 2]]


def test_clouds_scans_and_readings_are_records():
    points = POINTS.copy()
    points["z"], points["ring"] = 1.5, [[1], [2]]
    assert sample_of(bags.cloud(points)).array().tolist() == points.ravel().tolist()
    angles = {"angle_min": 0, "angle_max": np.pi, "angle_increment": np.pi / 2}
    rest = {"time_increment": 0, "scan_time": 0, "range_min": 0.1, "range_max": 9}
    beams = {"ranges": np.float32([np.inf, 2, 3]), "intensities": np.float32([1, 2, 4])}
    scan = sample_of(make("LaserScan", **angles, **rest, **beams)).array()
    assert np.array(scan.tolist()) == pytest.approx(
        np.array([(0, 2, 0, 2), (-3, 0, 0, 4)]), abs=1e-6
    )
    (reading,) = sample_of(bags.imu((1, 2, 3), (4, 5, 6), oriented=False)).array()
    assert plain(list(reading)) == [[1, 2, 3], [4, 5, 6], [None] * 4]


def test_a_camera_info_gives_the_lens():
    roi = make("RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False)
    lens = {"k": np.array([5.0, 0, 3, 0, 6, 2, 0, 0, 1]), "d": np.full(4, 0.5)}
    rest = {"r": np.zeros(9), "p": np.zeros(12), "binning_x": 0, "binning_y": 0, "roi": roi}
    info = make("CameraInfo", height=4, width=6, distortion_model="equidistant", **lens, **rest)
    assert calibration_in(sample_of(info).message()) == (
        ((), (), (5, 6, 3, 2), "fisheye", (0.5,) * 4),
        6,
        4,
    )
