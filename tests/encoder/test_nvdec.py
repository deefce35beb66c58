"""The SDK's choice of NVDEC. Without `--gpu`, software codecs play its part."""

import av
import numpy as np
import pytest

from sensorloop.media import video_decoder
from tests.encoder.pictures import camera, is_scene, scene, through


class StandIn:
    """Gives NV12 without colour tags, as a download from the GPU does."""

    def __init__(self, codec, wrong=False, fails_at=None):
        self._codec, self._wrong, self._left = codec, wrong, fails_at

    def __getattr__(self, name):
        return getattr(self._codec, name)

    def decode(self, packet):
        if self._left == 0:
            raise av.error.ExternalError(1, "the GPU is gone")
        self._left = self._left and self._left - 1
        (frame,) = self._codec.decode(packet)
        return [
            av.VideoFrame.from_ndarray(
                frame.to_ndarray(format="nv12") ^ np.uint8(self._wrong), "nv12"
            )
        ]


def play(software, **settings):
    packets = through(software, camera(), map(scene, range(6)), **settings)
    decoder, group, where = (
        video_decoder.VideoDecoder(packets[0].channel),
        [p.payload for p in packets],
        [],
    )
    for n in range(6):
        assert is_scene(decoder.picture(group, n + 1), n)
        where.append(decoder.on_gpu)
    return where


@pytest.mark.parametrize(
    ("fault", "where"),
    [({}, [True] * 6), ({"wrong": True}, [False] * 6), ({"fails_at": 3}, [True] * 3 + [False] * 3)],
)
def test_it_is_used_for_as_long_as_it_is_right(software, monkeypatch, fault, where):
    real = video_decoder.open_codec

    def open_codec(encoding, on_gpu):
        return StandIn(real(encoding, False), **fault) if on_gpu else real(encoding, False)

    monkeypatch.setattr(video_decoder, "open_codec", open_codec)
    assert play(software) == where
    monkeypatch.setenv("SENSORLOOP_NVDEC", "0")
    assert not any(play(software))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_the_real_one_is_used(software, real_gpu, codec):
    if not real_gpu:
        pytest.skip("it needs a GPU; run `make test-gpu`")
    assert all(play(software, codec=codec))
