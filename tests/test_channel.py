import cv2
import numpy as np
import pytest
import zstandard

import sensorloop
from sensorloop import Calibration, Channel, Schema, Tensor
from sensorloop_cli.demo.iou import mean_iou

POINT = np.dtype([("xyz", "f4", 3), ("ring", "u2")], align=True)
BGR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
SIZE = {"width": 8, "height": 6}


@pytest.fixture
def stored(tmp_path):
    """The sample that a payload becomes."""

    def through_a_file(payload, **fields):
        with sensorloop.Writer(tmp_path / "c.rec", seal=False, overwrite=True) as out:
            out.channel("c", **fields).send(payload, time_ns=0)
        return next(sensorloop.Recording(tmp_path / "c.rec").samples())

    return through_a_file


def test_a_description_survives_protobuf():
    channel = Channel(
        "roof/lidar ü",
        "struct",
        kind="lidar",
        clock="gps",
        clock_accuracy_ns=100,
        byte_order="big",
        rate_hz=10,
        simulated=True,
        latched=True,
        dtype=POINT,
        calibration=Calibration([1, 2, 3], np.zeros(3), (9, 9, 4, 3), "fisheye", [0.1] * 4),
        schema=Schema("Point", "ros2msg", b"float32 x"),
        metadata={"serial": "7"},
        source="roof/packets",
    )
    assert Channel.from_proto(channel.to_proto()) == channel


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("c", {"encoding": "bgr9"}, "unknown encoding 'bgr9'; choose from bgr8"),
        ("c", {}, "encoding"),
        ("c", {"encoding": "raw", "colour": 1}, "colour"),
        ("c", {"encoding": "raw", "clock": "utc"}, "unknown clock"),
        ("c", {"encoding": "bgr8"}, "needs a width and a height"),
        ("c", {"encoding": "bgr8", "width": -1, "height": 1}, "c: "),
        ("c", {"encoding": "bgr8", "width": 16384, "height": 16384}, "over the limit"),
        ("c", {"encoding": "bgr8", "stride": 23, **SIZE}, "stride"),
        ("c", {"encoding": "nv12", "width": 3, "height": 2}, "even size"),
        ("c", {"encoding": "zstd", **SIZE}, "pixel_format"),
        ("c", {"encoding": "struct"}, "dtype"),
        ("c", {"encoding": "struct", "dtype": [("a", "O")]}, "plain numbers"),
        ("c", {"encoding": "struct", "dtype": [("a", ">u2")]}, "contradicts"),
        ("c", {"encoding": "raw", "metadata": {"a": 1}}, "c: "),
        ("c", {"encoding": "raw", "metadata": {"a": "x" * 2**20}}, "the limit is"),
        ("c", {"encoding": "raw", "calibration": Calibration([1, 2])}, "position needs 3"),
        ("c", {"encoding": "bayer_rggb8", "width": 8, "height": 5}, "even size"),
        ("c", {"encoding": "bayer_rggb10p", "width": 6, "height": 6}, "width that 4 divides"),
        ("c", {"encoding": "bayer_rggb12p", "bit_depth": 14, **SIZE}, "from 8 to 12, not 14"),
        ("c", {"encoding": "bayer_rggb8", "black_level": 255, **SIZE}, "below white_level"),
        ("c", {"encoding": "bayer_rggb10p", "white_level": 4095, **SIZE}, "at most 1023"),
        ("c", {"encoding": "mono16", "black_level": 64, **SIZE}, "for Bayer pictures"),
        ("c", {"encoding": "tensor"}, "go together"),
        ("c", {"encoding": "tensor", "tensor": Tensor("object", [2])}, "plain numbers"),
        ("c", {"encoding": "tensor", "tensor": Tensor("float32", [3, 0])}, "none of them empty"),
        ("c", {"encoding": "tensor", "tensor": Tensor("float32", [1 << 30])}, "over the limit"),
        ("", {"encoding": "raw"}, "no channel name"),
        ("front/*", {"encoding": "raw"}, "no channel name"),
        ("a\x1b[2J", {"encoding": "raw"}, "no channel name"),
    ],
)
def test_a_bad_description_names_its_fault(name, fields, message):
    with pytest.raises(sensorloop.Error, match=message):
        Channel.of(name, **fields)


@pytest.mark.parametrize(
    ("encoding", "payload"),
    [
        ("bgr8", BGR),
        ("bgr8", np.asfortranarray(BGR)),
        ("rgb8", BGR[..., ::-1]),
        ("bgra8", np.dstack([BGR, BGR[..., :1]])),
        ("png", cv2.imencode(".png", BGR)[1]),
    ],
)
def test_colour_comes_back_as_bgr(stored, encoding, payload):
    assert np.array_equal(stored(payload, encoding=encoding, **SIZE).array(), BGR)


@pytest.mark.parametrize(
    ("matrix", "levels", "yuv"),
    [
        ("", "", (81, 90, 240)),
        ("bt709", "limited", (63, 102, 240)),
        ("bt601", "full", (76, 85, 255)),
    ],
)
def test_nv12_red_is_red_in_each_standard(stored, matrix, levels, yuv):
    payload = bytes(yuv[:1]) * 256 + bytes(yuv[1:]) * 64
    fields = {"width": 16, "height": 16, "color_matrix": matrix, "color_range": levels}
    assert np.allclose(stored(payload, encoding="nv12", **fields).array(), (0, 0, 255), atol=3)


@pytest.mark.parametrize(
    ("encoding", "row", "pixels"),
    [
        ("bayer_rggb10p", [0xFF, 1, 2, 3, 0b00_01_10_11], [1023, 6, 9, 12]),
        ("bayer_gbrg12p", [0xAB, 0x12, 0x3C, 0, 0xFF, 0xF1], [0xABC, 0x123, 1, 0xFFF]),
        ("bayer_bggr8", [1, 2, 3, 4], [1, 2, 3, 4]),
    ],
)
def test_a_mosaic_comes_back_as_the_sensor_read_it(stored, encoding, row, pixels):
    sample = stored(bytes(row) * 2, encoding=encoding, width=4, height=2, black_level=1)
    assert sample.array().tolist() == [pixels, pixels]
    assert sample.info.black_level == 1


def test_a_tensor_comes_back_in_its_shape(stored):
    values = np.arange(24, dtype=np.float16).reshape(1, 2, 3, 4)
    layout = {"encoding": "tensor", "tensor": Tensor("float16", values.shape)}
    assert np.array_equal(stored(values, **layout).array(), values)
    with pytest.raises(sensorloop.InvalidError, match="a tensor is float16 of shape"):
        stored(values[0], **layout)


def test_stride_and_byte_order_are_honoured(stored):
    depth = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1000
    sample = stored(depth, encoding="mono16", stride=21, byte_order="big", **SIZE)
    assert sample.payload[21:23] == (8000).to_bytes(2, "big")
    assert np.array_equal(sample.array(), depth)
    points = np.array([((1, 2, 3), 258)], POINT)
    sample = stored(points, encoding="struct", dtype=POINT, byte_order="big")
    assert sample.payload[12:14] == b"\1\2"
    assert sample.array() == points


def test_records_can_be_given_as_a_plain_table_of_the_same_type(stored):
    dtype = [(name, "f4") for name in "xyz"]
    table = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert stored(table, encoding="struct", dtype=dtype).array()["z"].tolist() == [2, 5]
    with pytest.raises(sensorloop.InvalidError, match="not float64"):
        stored(table.astype(float), encoding="struct", dtype=dtype)


@pytest.mark.parametrize("payload", [b"", b"junk", zstandard.compress(bytes(1 << 26))])
@pytest.mark.parametrize(
    "fields",
    [{"encoding": "zstd", "pixel_format": "bgr8"}, {"encoding": "jpeg"}, {"encoding": "h264"}],
)
def test_a_payload_that_is_no_such_picture_raises(stored, payload, fields):
    with pytest.raises(sensorloop.DecodeError):
        stored(payload, **fields, **SIZE).array()


def test_iou_is_the_mean_over_colours():
    a = np.zeros((2, 4, 3), np.uint8)
    a[:, 2:] = 0, 0, 255
    b = a.copy()
    assert mean_iou(a, b) == 1
    b[0, 0] = 0, 0, 255
    assert mean_iou(a, b) == pytest.approx((3 / 4 + 4 / 5) / 2)
