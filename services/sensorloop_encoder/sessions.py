"""Encoder sessions. Each serves one camera for as long as its frames keep their layout."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
import zstandard
from av.video.frame import PictureType
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import PIXEL_FORMATS
from sensorloop.errors import InvalidError
from sensorloop.media.color import FFMPEG_FORMATS, FFMPEG_MATRICES, FFMPEG_RANGES, to_frame
from sensorloop.payload import pixels_of
from sensorloop.sample import Flag, Sample
from sensorloop.v1.encoder_pb2 import EncodeSettings

PROFILES = {"scene": "h264", "labels": "zstd", "depth": "zstd"}
DEFAULT_QP, MAX_QP = 23, 51
DEFAULT_GOP, MAX_GOP = 30, 1000
ZSTD_LEVEL = 1
# FFmpeg's number for the primaries and the transfer function of BT.709.
_BT709 = 1
_SCALER_MATRICES = {"bt601": Colorspace.ITU601, "bt709": Colorspace.ITU709}


def encoding_of(settings: EncodeSettings) -> str:
    """What these settings produce; raises if they are not valid."""
    if not (encoding := PROFILES.get(settings.profile.lower() or "scene")):
        raise InvalidError(
            f"unknown profile {settings.profile!r}; choose from {', '.join(PROFILES)}"
        )
    for name, limit in ("qp", MAX_QP), ("gop", MAX_GOP):
        if settings.HasField(name):  # type: ignore[arg-type]
            if encoding != "h264":
                raise InvalidError(f"the profile {settings.profile} is exact, and takes no {name}")
            if not 1 <= getattr(settings, name) <= limit:
                raise InvalidError(f"{name} is from 1 to {limit}, not {getattr(settings, name)}")
    return encoding


def open_session(camera: Channel, settings: EncodeSettings) -> "SceneSession | ExactSession":
    if camera.encoding not in PIXEL_FORMATS:
        raise InvalidError(f"{camera.name} is {camera.encoding}, not a plain picture")
    return (
        SceneSession(camera, settings) if encoding_of(settings) == "h264" else ExactSession(camera)
    )


def _derived(camera: Channel, encoding: str, **layout: Any) -> Channel:
    name = f"{camera.name}/{encoding}"
    return replace(camera, name=name, source=camera.name, encoding=encoding, **layout)


class ExactSession:
    """zstd over the very bytes. On flat label images it is both faster and smaller than PNG."""

    def __init__(self, camera: Channel) -> None:
        self.outputs = [_derived(camera, "zstd", pixel_format=camera.encoding)]
        self._compressor = zstandard.ZstdCompressor(ZSTD_LEVEL)

    def process(self, sample: Sample, after_gap: bool) -> list[tuple[bytes, int]]:
        return [(self._compressor.compress(sample.payload), Flag.KEYFRAME)]


class SceneSession:
    """H.264 4:2:0 through x264, without delay: each frame gives its own packet at once."""

    def __init__(self, camera: Channel, settings: EncodeSettings) -> None:
        if camera.encoding not in FFMPEG_FORMATS:
            raise InvalidError(
                f"{camera.name} is {camera.encoding}, and H.264 holds 8 bits; use the profile depth"
            )
        self._camera = camera
        # YUV input keeps its own matrix and range. BT.601 is the one that decodes fastest.
        yuv = camera.encoding == "nv12"
        matrix = (camera.color_matrix if yuv else "") or "bt601"
        levels = (camera.color_range if yuv else "") or "limited"
        self.outputs = [_derived(camera, "h264", stride=0, color_matrix=matrix, color_range=levels)]
        self._scaler = VideoReformatter()
        self._frames = 0
        # A latched picture is all that a late subscriber gets, so it has to stand alone.
        gop = 1 if camera.latched else settings.gop or DEFAULT_GOP
        codec = self._codec = av.Codec("libx264", "w").create("video")
        codec.width, codec.height = (
            camera.width + camera.width % 2,
            camera.height + camera.height % 2,
        )
        codec.pix_fmt = "yuv420p"
        codec.framerate = Fraction(camera.rate_hz).limit_denominator(1001) or Fraction(30)
        codec.time_base = 1 / codec.framerate
        codec.colorspace, codec.color_range = FFMPEG_MATRICES[matrix], FFMPEG_RANGES[levels]
        codec.color_primaries = codec.color_trc = _BT709
        codec.options = {
            "preset": "ultrafast",
            "tune": "zerolatency",
            "qp": str(settings.qp or DEFAULT_QP),
            "g": str(gop),
            "forced-idr": "1",
        }

    def process(self, sample: Sample, after_gap: bool) -> list[tuple[bytes, int]]:
        codec = self._codec
        try:
            frame = self._scaler.reformat(
                to_frame(
                    self._camera, _even(pixels_of(self._camera, sample.payload), self._camera)
                ),
                format="yuv420p",
                dst_colorspace=_SCALER_MATRICES[self.outputs[0].color_matrix],
                dst_color_range=codec.color_range,
            )
            frame.pts = self._frames
            # Subscribers stop decoding at a gap, and a keyframe lets them go on at once.
            frame.pict_type = PictureType.I if after_gap else PictureType.NONE
            (packet,) = codec.encode(frame)
        except av.FFmpegError as error:
            raise InvalidError(f"{self._camera.name} cannot be encoded: {error}") from None
        self._frames += 1
        return [(bytes(packet), Flag.KEYFRAME if packet.is_keyframe else 0)]


def _even(pixels: NDArray[Any], camera: Channel) -> NDArray[Any]:
    """4:2:0 needs even sizes. The channel keeps the true one, and decoders crop to it."""
    if not (camera.height % 2 or camera.width % 2):
        return pixels
    padding = [(0, camera.height % 2), (0, camera.width % 2), (0, 0)]
    return np.pad(pixels, padding[: pixels.ndim], mode="edge")
