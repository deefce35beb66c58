"""Pictures to H.264 and HEVC packets, through x264 and x265."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import cv2
from av.video.frame import PictureType
from numpy.typing import NDArray

from sensorloop.errors import CodecError
from sensorloop.media.color import FFMPEG_MATRICES

DEFAULT_RATE = Fraction(30)
# x265 takes nothing smaller.
LEAST_SIDE = 16
# x264's output depends on its threads. So they follow from the size, not from the machine.
PIXELS_A_THREAD = 1920 * 1088

_X265 = ("log-level=none", "repeat-headers=1", "open-gop=0", "info=0", "frame-threads=1")


class SoftwareEncoder:
    """One packet out for each frame in, as Annex B, with parameter sets before each keyframe."""

    def __init__(
        self,
        codec: str,
        width: int,
        height: int,
        parameters: Sequence[str],
        *,
        layout: str = "yuv420p",
        rate: Fraction = DEFAULT_RATE,
        speed: str = "ultrafast",
    ) -> None:
        """`parameters` are those that both libraries know, such as qp=23. `layout` is FFmpeg's."""
        library = "x264" if codec == "h264" else "x265"
        context = self._context = av.Codec(f"lib{library}", "w").create("video")
        context.width, context.height = width, height
        context.pix_fmt = "yuv420p" if (library, layout) == ("x265", "nv12") else layout
        context.framerate, context.time_base = rate, 1 / rate
        context.thread_count = -(-width * height // PIXELS_A_THREAD)
        own = _X265 if library == "x265" else ()
        context.options = {
            "preset": speed,
            "tune": "zerolatency",
            "forced-idr": "1",
            f"{library}-params": ":".join(["scenecut=0", *own, *parameters]),
        }
        self._layout, self._frames = layout, 0

    def encode(self, planes: NDArray[Any], keyframe: bool) -> tuple[bytes, bool]:
        """The packet, and whether it is a keyframe."""
        wrap = av.VideoFrame.from_ndarray if planes.ndim == 3 else av.VideoFrame.from_numpy_buffer
        frame, context = wrap(planes, self._layout), self._context
        frame.pts, frame.pict_type = self._frames, PictureType.I if keyframe else PictureType.NONE
        self._frames += 1
        try:
            (packet,) = context.encode(frame)
        except av.FFmpegError as error:
            size = f"{context.width}x{context.height}"
            raise CodecError(f"{context.name} cannot encode {size}: {error.strerror}") from None
        return bytes(packet), packet.is_keyframe

    def close(self) -> None:
        del self._context


def coded_side(side: int) -> int:
    """The width or height to which a picture is padded."""
    return max(side + side % 2, LEAST_SIDE)


def padded(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Padding repeats the edge."""
    below, right = height - pixels.shape[0], width - pixels.shape[1]
    if not (below or right):
        return pixels
    return cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_REPLICATE)


def tagged(keyframe: bytes, codec: str, matrix: str, levels: str) -> bytes:
    """Writes the colour tags into the parameter sets. NVENC cannot do that itself."""
    # Cameras and simulators give sRGB, whose primaries are those of BT.709.
    tags = (
        f"matrix_coefficients={FFMPEG_MATRICES[matrix]}:colour_primaries=1:"
        f"transfer_characteristics=1:video_full_range_flag={int(levels == 'full')}"
    )
    rewriter = av.BitStreamFilterContext(f"{codec}_metadata={tags}", codec)
    (packet,) = rewriter.filter(av.Packet(keyframe))
    return bytes(packet)
