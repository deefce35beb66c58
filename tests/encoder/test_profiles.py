"""The codecs that run on the CPU whatever the back end, and the settings' checks."""

import av
import cv2
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from tests.encoder.pictures import as_nv12, camera, decoded, is_scene, noise, scene, through

EXACT = [
    ("labels", "zstd", "bgr8"),
    ("labels", "png", "bgr8"),
    ("labels", "hevc", "bgr8"),
    ("labels", "zstd", "mono16"),
    ("depth", "zstd", "mono32f"),
    ("depth", "exr", "mono32f"),
    ("depth", "png", "mono16"),
    ("infrared", "png", "mono8"),
    ("infrared", "zstd", "mono16"),
]


@given(
    st.sampled_from(EXACT), st.integers(1, 40), st.integers(1, 40), st.integers(0, 5), st.booleans()
)
def test_exact_profiles_keep_every_bit_at_any_size_and_stride(
    software, case, width, height, padding, big
):
    profile, codec, encoding = case
    packed = camera("c", encoding, width, height, byte_order="big" if big else "little")
    rows = noise((height, packed.row_bytes + padding), seed=width)
    channel = sensorloop.Channel.of(packed, stride=rows.shape[1])
    (picture,) = decoded(through(software, channel, [rows.tobytes()], profile=profile, codec=codec))
    assert picture.shape == packed.pixel_shape
    assert picture.astype(packed.pixel_dtype).tobytes() == rows[:, : packed.row_bytes].tobytes()


def test_other_readers_agree_on_depth(software):
    def payload(picture, encoding, codec):
        (packet,) = through(
            software, camera("d", encoding), [picture], profile="depth", codec=codec
        )
        return packet.payload

    millimetres, metres = noise((180, 320), np.uint16), np.full((180, 320), np.inf, np.float32)
    metres[90:] = np.linspace(0.1, 1e5, 320)
    (png,) = av.CodecContext.create("png", "r").decode(
        av.Packet(payload(millimetres, "mono16", "png"))
    )
    assert np.array_equal(png.to_ndarray(), millimetres)
    (exr,) = av.CodecContext.create("exr", "r").decode(av.Packet(payload(metres, "mono32f", "exr")))
    assert np.array_equal(exr.to_ndarray(), metres)
    assert zstandard.decompress(payload(metres, "mono32f", "zstd")) == metres.tobytes()


def test_jpeg_follows_its_quality(software):
    good, poor = (
        through(software, camera(), [scene(1)], codec="JPG", quality=q)[0] for q in (95, 20)
    )
    assert len(good.payload) > len(poor.payload)
    assert is_scene(cv2.imdecode(np.frombuffer(good.payload, np.uint8), cv2.IMREAD_COLOR), 1)
    packets = through(software, camera(encoding="nv12"), [as_nv12(scene(1))], codec="jpeg")
    assert is_scene(decoded(packets)[0], 1)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(("encoding", "shape"), [("bgr8", (1, 1, 3)), ("nv12", (3, 2))])
def test_the_smallest_pictures_are_video_too(software, codec, encoding, shape):
    channel = camera("c", encoding, shape[1], shape[1])
    (picture,) = decoded(through(software, channel, [np.full(shape, 128, np.uint8)], codec=codec))
    assert picture.shape == (shape[1], shape[1], 3)
    assert np.allclose(picture, 129, atol=3)


def test_a_slower_preset_is_smaller(software):
    texture = cv2.GaussianBlur(noise((180, 320, 3)), (0, 0), 2)
    frames = [np.roll(texture, n, axis=1) for n in range(6)]
    fast, slow = (
        sum(len(p.payload) for p in through(software, camera(), frames, preset=s))
        for s in ("p1", "P6")
    )
    assert slow < 0.9 * fast


@pytest.mark.parametrize(
    ("encoding", "settings", "message"),
    [
        ("bgr8", {"profile": "fast"}, "unknown profile"),
        ("bgr8", {"codec": "zstd"}, "choose from h264, hevc, jpeg"),
        ("bgr8", {"qp": 99}, "1 to 51"),
        ("bgr8", {"qp": 20, "bit_rate": 10**6}, "exclude each other"),
        ("bgr8", {"quality": 80}, "h264 takes no quality"),
        ("bgr8", {"preset": "P9"}, "unknown preset"),
        ("bgr8", {"speed": 1}, "no field named"),
        ("bgr8", {"profile": "labels", "qp": 9}, "takes no qp"),
        ("bgr8", {"profile": "labels", "codec": "h264"}, "unknown codec for labels"),
        ("bgr8", {"profile": "labels", "lossy": True}, "need a palette"),
        ("bgr8", {"profile": "labels", "palette": ["red"]}, "no colour"),
        ("bgr8", {"profile": "depth", "backend": "nvenc"}, "NVENC makes h264 and hevc"),
        ("bgr8", {"backend": "nvenc"}, "set to nvenc, but"),
        ("mono16", {}, "h264 cannot keep"),
        ("mono32f", {"profile": "depth", "codec": "png"}, "png cannot keep"),
        ("nv12", {"profile": "labels", "codec": "hevc"}, "hevc cannot keep"),
        ("jpeg", {}, "not a plain picture"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(software, encoding, settings, message):
    with pytest.raises(sensorloop.Error, match=message):
        software.stream(camera(encoding=encoding), settings)


def test_a_bad_frame_is_refused_and_the_stream_goes_on(software):
    with software.stream(camera()) as stream:
        packets = [stream.encode(scene(0))]
        for frame in scene(0)[:90], b"short", scene(0).astype(float):
            with pytest.raises(sensorloop.InvalidError):
                stream.encode(frame)
        packets.append(stream.encode(scene(1)))
    assert is_scene(decoded(packets)[1], 1)
