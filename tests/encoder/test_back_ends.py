"""One suite for both back ends."""

import io
import threading
import time

import av
import cv2
import numpy as np
import pytest

import sensorloop
from sensorloop import Palette
from tests.encoder.pictures import (
    COLOURS,
    as_nv12,
    camera,
    decoded,
    is_scene,
    noise,
    scene,
    through,
)

CODECS = pytest.mark.parametrize("codec", ["h264", "hevc"])


def ffmpeg_frames(packets):
    stream = io.BytesIO(b"".join(packet.payload for packet in packets))
    with av.open(stream, format=packets[0].channel.encoding) as container:
        return list(container.decode(video=0))


@CODECS
@pytest.mark.parametrize("gop", [1, 4])
def test_each_frame_gives_its_own_packet_at_once(encoder, request, codec, gop):
    packets = through(encoder, camera(), map(scene, range(10)), codec=codec, gop=gop)
    assert {packet.backend.name for packet in packets} == {request.node.callspec.params["encoder"]}
    assert [packet.keyframe for packet in packets] == [n % gop == 0 for n in range(10)]
    assert all(is_scene(picture, n) for n, picture in enumerate(decoded(packets)))
    assert is_scene(decoded(packets[8:])[1], 9)


@CODECS
def test_a_keyframe_comes_on_demand_and_starts_a_new_group(encoder, codec):
    with encoder.stream(camera(), {"codec": codec, "gop": 4}) as stream:
        packets = [stream.encode(scene(n), keyframe=n == 2) for n in range(8)]
    assert [n for n, packet in enumerate(packets) if packet.keyframe] == [0, 2, 6]
    assert is_scene(decoded(packets[2:])[0], 2)


@CODECS
@pytest.mark.parametrize(
    ("fields", "convert"),
    [
        ({"encoding": "rgb8"}, lambda picture: picture[..., ::-1]),
        ({"encoding": "bgra8"}, lambda picture: cv2.cvtColor(picture, cv2.COLOR_BGR2BGRA)),
        ({"encoding": "nv12"}, as_nv12),
        (
            {"encoding": "nv12", "stride": 384},
            lambda p: np.pad(as_nv12(p), [(0, 0), (0, 64)]).tobytes(),
        ),
        ({"stride": 1001}, lambda p: np.pad(p.reshape(180, -1), [(0, 0), (0, 41)]).tobytes()),
    ],
    ids=["rgb", "bgra", "nv12", "nv12-stride", "bgr-stride"],
)
def test_every_input_comes_back_as_the_same_bgr(encoder, codec, fields, convert):
    (picture,) = decoded(through(encoder, camera(**fields), [convert(scene(1))], codec=codec))
    assert is_scene(picture, 1)
    assert np.abs(picture[150, 40::80].astype(int) - COLOURS).max() <= 4


@CODECS
def test_odd_sizes_and_grey_come_back_as_they_were(encoder, codec):
    size = {"width": 321, "height": 181}
    (picture,) = decoded(through(encoder, camera(**size), [scene(1, **size)], codec=codec))
    assert is_scene(picture, 1, **size)
    ramp = np.tile(np.linspace(0, 255, 321).astype(np.uint8), (181, 1))
    (grey,) = decoded(through(encoder, camera(encoding="mono8", **size), [ramp], codec=codec))
    assert np.abs(grey.astype(int) - ramp).mean() < 1.5


@CODECS
@pytest.mark.parametrize(
    ("fields", "frame", "tags"),
    [
        ({}, np.full((180, 320, 3), (0, 0, 255), np.uint8), (6, 1)),
        (
            {"encoding": "nv12", "color_matrix": "bt709", "color_range": "full"},
            bytes([54]) * 57600 + bytes([99, 255]) * 14400,
            (1, 2),
        ),
    ],
    ids=["bgr", "nv12-bt709-full"],
)
def test_ffmpeg_shows_red_as_red_from_the_streams_own_tags(encoder, codec, fields, frame, tags):
    packets = through(encoder, camera(**fields), [frame] * 2, codec=codec)
    shown = ffmpeg_frames(packets)[-1]
    assert (shown.colorspace, shown.color_range) == tags
    for picture in shown.to_ndarray(format="bgr24"), decoded(packets)[-1]:
        assert np.allclose(picture, (0, 0, 255), atol=5)


@pytest.mark.parametrize(
    ("encoding", "shape", "to_bgr"),
    [
        ("bgr8", (181, 321, 3), lambda p: p),
        ("rgb8", (180, 320, 3), lambda p: p[..., ::-1]),
        ("bgra8", (180, 320, 4), lambda p: p[..., :3]),
        ("mono8", (181, 320), lambda p: p),
    ],
)
def test_lossless_hevc_is_exact_for_us_and_for_ffmpeg(encoder, encoding, shape, to_bgr):
    frames = [noise(shape, seed=n) for n in range(3)]
    labels = camera("labels", encoding, shape[1], shape[0])
    packets = through(encoder, labels, frames, profile="labels", codec="hevc")
    assert np.array_equal(decoded(packets), [to_bgr(frame) for frame in frames])
    shown = ffmpeg_frames(packets)[-1]
    assert (shown.format.name, shown.colorspace) == ("gbrp", 0)
    picture = shown.to_ndarray(format="bgr24")[: shape[0], : shape[1]]
    assert (picture == np.atleast_3d(to_bgr(frames[-1]))).all()


@CODECS
def test_lossy_labels_are_snapped_to_the_palette_at_the_client(encoder, codec):
    palette = Palette([*COLOURS[:, ::-1], (255, 255, 255)])
    frames = [scene(n) for n in range(3)]
    settings = {"profile": "labels", "lossy": True, "codec": codec}
    packets = through(encoder, camera(palette=palette), frames, **settings)
    assert ffmpeg_frames(packets)[0].format.name == "yuv420p"
    picture = decoded(packets)[-1]
    assert (palette.ids(picture) >= 0).all()
    assert min(palette.iou(picture, frames[-1]).values()) > 0.95


@CODECS
def test_the_quantiser_and_the_bit_rate_decide_the_size(encoder, codec):
    texture = cv2.GaussianBlur(noise((400, 600, 3)), (0, 0), 1.5)
    frames = [cv2.resize(texture[: 200 + 3 * n, : 350 + 4 * n], (320, 180)) for n in range(50)]

    def bits_a_second(**settings):
        packets = through(encoder, camera(rate_hz=25), frames, codec=codec, **settings)
        return 8 * sum(len(packet.payload) for packet in packets) / 2

    assert bits_a_second(qp=15) > 3 * bits_a_second(qp=35)
    assert bits_a_second(bit_rate=400_000) == pytest.approx(400_000, rel=0.3)


def test_four_sessions_at_once_all_stay_right(nvenc, real_gpu):
    """On hardware for a minute: sessions that collide die some frames later."""
    deadline, results = time.monotonic() + (60 if real_gpu else 1), {}

    def work(number):
        exact = {"profile": "labels", "codec": "hevc"} if number % 2 else {}
        while not results.get(number) or time.monotonic() < deadline:
            packets = through(nvenc, camera(f"cam{number}"), map(scene, range(30)), **exact)
            right = all(is_scene(picture, n) for n, picture in enumerate(decoded(packets)))
            results.setdefault(number, []).append(right and packets[-1].backend.name == "nvenc")
        results[number].append("done")

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(results[number]) for number in range(4)] == [{True, "done"}] * 4


class OnDevice:
    """For the stand-in, whose device memory is the host's."""

    def __init__(self, array):
        self._array, self.downloads = array, 0
        self.__cuda_array_interface__ = array.__array_interface__

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        self.downloads += 1
        return self._array.__dlpack__(max_version=options.get("max_version"))


@pytest.mark.parametrize(
    ("encoding", "convert", "profile"),
    [
        ("nv12", as_nv12, "scene"),
        ("bgra8", lambda picture: cv2.cvtColor(picture, cv2.COLOR_BGR2BGRA), "scene"),
        ("bgr8", lambda picture: picture.transpose(2, 0, 1)[[1, 0, 2]], "labels"),
    ],
)
def test_nvenc_reads_device_arrays_where_they_lie(nvenc, real_gpu, encoding, convert, profile):
    upload = pytest.importorskip("cupy").asarray if real_gpu else OnDevice
    frames = [upload(np.ascontiguousarray(convert(scene(n)))) for n in range(3)]
    packets = through(nvenc, camera(encoding=encoding), frames, profile=profile)
    assert packets[-1].backend.name == "nvenc"
    assert not any(getattr(frame, "downloads", 0) for frame in frames)
    picture = decoded(packets)[-1]
    assert np.array_equal(picture, scene(2)) if profile == "labels" else is_scene(picture, 2)


def test_a_device_array_that_nvenc_cannot_read_goes_through_the_host(make_encoder):
    encoder = make_encoder()
    (packet,) = through(encoder, camera(), [OnDevice(scene(1))])
    assert packet.backend.reason == "unsupported"
    assert is_scene(decoded([packet])[0], 1)
    with pytest.raises(sensorloop.InvalidError, match="of shape"):
        through(encoder, camera(), [OnDevice(scene(1)[:100])])
