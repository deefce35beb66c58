"""Conversions between pixel formats."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel

if TYPE_CHECKING:
    import av

# FFmpeg's numbers; those for matrices are also the ones in H.264 and HEVC.
FFMPEG_MATRICES = {"": 6, "bt601": 6, "bt709": 1, "identity": 0}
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
            import av

            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "nv12")
            frame.colorspace = FFMPEG_MATRICES[channel.color_matrix]
            frame.color_range = FFMPEG_RANGES[channel.color_range]
            return frame_to_bgr(frame)
    return pixels


def plane_of(frame: "av.VideoFrame", index: int) -> NDArray[np.uint8]:
    """A view of one 8-bit plane."""
    plane = frame.planes[index]
    rows = np.frombuffer(plane, np.uint8, plane.height * plane.line_size)  # type: ignore[call-overload]
    return rows.reshape(plane.height, -1)[:, : plane.width]  # type: ignore[no-any-return]


def frame_to_bgr(
    frame: "av.VideoFrame", scaler: "av.video.reformatter.VideoReformatter | None" = None
) -> NDArray[Any]:
    """(height, width, 3) uint8 BGR, by the frame's own colour tags. A `scaler` saves time."""
    import cv2
    from av.video.reformatter import Interpolation, VideoReformatter

    layout = frame.format.name
    if layout == "gbrp" or (
        layout == "yuv444p" and frame.colorspace == FFMPEG_MATRICES["identity"]
    ):
        green, blue, red = (plane_of(frame, index) for index in range(3))
        return cv2.merge([blue, green, red])
    usual = frame.colorspace in _BT601_TAGS and frame.color_range != FFMPEG_RANGES["full"]
    if usual and layout in ("yuv420p", "nv12") and not (frame.width % 2 or frame.height % 2):
        if layout == "nv12":
            return cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2BGR_NV12)
        chroma = cv2.merge([plane_of(frame, 1), plane_of(frame, 2)])
        return cv2.cvtColorTwoPlane(plane_of(frame, 0), chroma, cv2.COLOR_YUV2BGR_NV12)
    # Four times slower than OpenCV. FFmpeg's quick conversion is up to five levels too dark.
    exactly = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    converted = (scaler or VideoReformatter()).reformat(
        frame, format="bgr24", interpolation=exactly
    )
    return converted.to_ndarray()
