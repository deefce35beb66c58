"""What the two video back ends share: their interface, their input, and the colour tags."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.media.color import to_i420
from sensorloop.media.video_encoder import DEFAULT_RATE, coded_side, padded, tagged
from sensorloop_encoder.plan import Plan

# NVENC's names. YUV420 and NV12 are (H * 3/2, W), YUV444 is (3, H, W), and ARGB is (H, W, 4) BGRA.
Layout = Literal["YUV420", "NV12", "YUV444", "ARGB"]

_TO_I420 = {
    "bgr8": cv2.COLOR_BGR2YUV_I420,
    "rgb8": cv2.COLOR_RGB2YUV_I420,
    "bgra8": cv2.COLOR_BGRA2YUV_I420,
}
_GREEN_BLUE_RED = {"bgr8": (1, 0, 2), "bgra8": (1, 0, 2), "rgb8": (1, 2, 0), "mono8": (0, 0, 0)}


@dataclass(frozen=True)
class VideoFormat:
    """What a video encoder is opened for. The size is the padded one."""

    codec: str
    plan: Plan
    width: int
    height: int
    layout: Layout
    rate: Fraction
    gop: int
    matrix: str
    levels: str

    @classmethod
    def of(cls, camera: Channel, codec: str, plan: Plan) -> "VideoFormat":
        layout: Layout = "YUV420"
        # OpenCV converts by BT.601, four times as fast as anything that is accurate in BT.709.
        matrix, levels = "bt601", "full" if camera.encoding == "mono8" else "limited"
        if plan.exact:
            layout, matrix, levels = "YUV444", "identity", "full"
        elif camera.encoding == "nv12":
            layout, matrix, levels = (
                "NV12",
                camera.color_matrix or matrix,
                camera.color_range or levels,
            )
        width, height = coded_side(camera.width), coded_side(camera.height)
        rate = Fraction(min(camera.rate_hz, 1000)).limit_denominator(1001) or DEFAULT_RATE
        # A latched picture is all that is sent again after a restart, so it has to stand alone.
        gop = 1 if camera.latched else plan.gop
        return cls(codec, plan, width, height, layout, rate, gop, matrix, levels)

    def tagged(self, keyframe: bytes) -> bytes:
        return tagged(keyframe, self.codec, self.matrix, self.levels)


class VideoEncoder(Protocol):
    """One packet out for each frame in, as Annex B, with parameter sets before each keyframe."""

    def encode(self, planes: Any, keyframe: bool) -> tuple[bytes, bool]:
        """The packet, and whether it is a keyframe."""

    def close(self) -> None: ...


def to_planes(pixels: NDArray[Any], encoding: str, video: VideoFormat) -> NDArray[np.uint8]:
    """A plain picture in `video.layout`, as one piece of memory. Padding repeats the edge."""
    height, width = video.height, video.width
    if encoding == "nv12":
        if pixels.shape == (height * 3 // 2, width):
            return np.ascontiguousarray(pixels)
        luma, chroma = np.split(pixels, [len(pixels) * 2 // 3])
        pairs = padded(chroma.reshape(len(chroma), -1, 2), height // 2, width // 2)
        return np.vstack([padded(luma, height, width), pairs.reshape(-1, width)])
    pixels = padded(pixels, height, width)
    if video.layout == "YUV444":
        planes = np.empty((3, height, width), np.uint8)
        pairs_of = [
            n for pair in zip(_GREEN_BLUE_RED[encoding], range(3), strict=True) for n in pair
        ]
        cv2.mixChannels([pixels], list(planes), pairs_of)
        return planes
    if encoding == "mono8":
        return to_i420(pixels, video.matrix, video.levels)
    return cv2.cvtColor(pixels, _TO_I420[encoding])  # type: ignore[return-value]
