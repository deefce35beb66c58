"""Other people's foxglove.CompressedVideo."""

import av
import cv2
import numpy as np
import pytest
from foxglove.messages import CompressedVideo

import sensorloop
from sensorloop import Channel, DecodeError, Schema
from sensorloop_encoder import Encoder
from sensorloop_encoder.feed import Feed
from sensorloop_runtime.config import EncoderConfig

SCHEMA = CompressedVideo.get_schema()
CAMERA = Channel("cam", "protobuf", "camera", schema=Schema(SCHEMA.name, "protobuf", SCHEMA.data))
LEVELS = [20 * n for n in range(12)]


def messages(format="h264"):
    """With a keyframe at 0, 4 and 8."""
    codec = av.CodecContext.create({"h264": "libx264", "h265": "libx265"}[format], "w")
    codec.width, codec.height, codec.pix_fmt, codec.gop_size = 64, 48, "yuv420p", 4
    codec.options = {"tune": "zerolatency", f"x{format[1:]}-params": "scenecut=0"}
    for n, level in enumerate(LEVELS):
        frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8), "bgr24")
        frame.pts = n
        (packet,) = codec.encode(frame)
        yield CompressedVideo(data=bytes(packet), format=format).encode()


@pytest.fixture
def recorded(tmp_path):
    def record(payloads, numbers=range(12)):
        with sensorloop.Writer(tmp_path / "a.rec") as out:
            camera = out.channel(CAMERA)
            for number in numbers:
                camera.send(payloads[number], time_ns=number * 10**8, sequence=number)
        return sensorloop.Recording(tmp_path / "a.rec")

    return record


def level(sample):
    try:
        return round(sample.array().mean() / 20) * 20
    except DecodeError:
        return None


@pytest.mark.parametrize("format", ["h264", "h265"])
def test_each_message_gives_its_picture_in_any_order(recorded, format):
    samples = list(recorded(list(messages(format))).samples())
    assert [level(sample) for sample in samples[::-1]] == LEVELS[::-1]
    assert samples[3].message().format == samples[3].values()["format"] == format
    assert (samples[3].info, samples[3].array().shape) == (CAMERA, (48, 64, 3))


def test_no_picture_is_given_without_all_packets_since_its_keyframe(recorded):
    samples = recorded(list(messages()), [2, 3, 4, 5, 7, 8]).samples()
    assert list(map(level, samples)) == [None, None, 80, 100, None, 160]


def test_a_bad_message_fails_alone_with_its_cause(recorded):
    payloads = list(messages())
    payloads[2], payloads[7] = b"\xff", CompressedVideo(data=b"x", format="av1").encode()
    samples = list(recorded(payloads).samples())
    assert list(map(level, samples)) == [0, 20, None, None, 80, 100, 120, None, *LEVELS[8:]]
    with pytest.raises(DecodeError, match=r"^cam: video of the format 'av1'"):
        samples[7].array()


def test_it_is_exported_and_encoded_as_a_camera(recorded, tmp_path):
    recording = recorded(list(messages()))
    sensorloop.export(recording, tmp_path / "pictures")
    assert cv2.imread(str(tmp_path / "pictures" / "000005.png")).mean() == pytest.approx(100, abs=4)
    with Encoder(EncoderConfig(backend="software")) as encoder:
        feed = Feed(encoder, CAMERA, encoder.plan({"codec": "jpeg"}))
        *_, last = (feed.encode(sample, False) for sample in recording.samples())
    assert cv2.imdecode(np.frombuffer(last.payload, np.uint8), 1).mean() == pytest.approx(
        220, abs=4
    )
