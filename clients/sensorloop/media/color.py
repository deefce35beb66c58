"""Conversions between pixel formats."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel

if TYPE_CHECKING:
    import av

# FFmpeg's names for the 8-bit formats, and its numbers for matrices and ranges.
FFMPEG_FORMATS = {
    "bgr8": "bgr24",
    "rgb8": "rgb24",
    "bgra8": "bgra",
    "nv12": "nv12",
    "mono8": "gray",
}
FFMPEG_MATRICES = {"": 6, "bt601": 6, "bt709": 1}
FFMPEG_RANGES = {"": 1, "limited": 1, "full": 2}
# Untagged video is read as BT.601, as FFmpeg does.
_BT601_TAGS = (2, 5, 6)


def to_bgr(channel: Channel, pixels: NDArray[Any]) -> NDArray[Any]:
    """Colour as (height, width, 3) uint8 BGR, without alpha; grey stays (height, width)."""
    match channel.plain_format:
        case "rgb8" | "bgra8" as layout:
            import cv2

            code = cv2.COLOR_RGB2BGR if layout == "rgb8" else cv2.COLOR_BGRA2BGR
            return cv2.cvtColor(pixels, code)
        case "nv12":
            return frame_to_bgr(to_frame(channel, pixels))
    return pixels


def to_frame(channel: Channel, pixels: NDArray[Any]) -> "av.VideoFrame":
    """An 8-bit plain picture as an FFmpeg frame, tagged with its matrix and range."""
    import av

    layout = channel.plain_format
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), FFMPEG_FORMATS[layout])
    if layout == "nv12":
        frame.colorspace = FFMPEG_MATRICES[channel.color_matrix]
        frame.color_range = FFMPEG_RANGES[channel.color_range]
    return frame


def frame_to_bgr(
    frame: "av.VideoFrame", scaler: "av.video.reformatter.VideoReformatter | None" = None
) -> NDArray[Any]:
    """(height, width, 3) uint8 BGR, by the frame's own colour tags. A `scaler` saves time."""
    import cv2
    from av.video.reformatter import Interpolation, VideoReformatter

    layout = frame.format.name
    usual = frame.colorspace in _BT601_TAGS and frame.color_range != FFMPEG_RANGES["full"]
    if usual and layout in ("yuv420p", "nv12") and not (frame.width % 2 or frame.height % 2):
        code = cv2.COLOR_YUV2BGR_NV12 if layout == "nv12" else cv2.COLOR_YUV2BGR_I420
        return cv2.cvtColor(frame.to_ndarray(), code)
    # Four times slower than OpenCV. FFmpeg's quick conversion is up to five levels too dark.
    exactly = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    converted = (scaler or VideoReformatter()).reformat(
        frame, format="bgr24", interpolation=exactly
    )
    return converted.to_ndarray()
