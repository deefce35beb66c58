"""Conversions between pixel formats."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER

if TYPE_CHECKING:
    import av

# FFmpeg's numbers; those for matrices are also the ones in H.264 and HEVC.
FFMPEG_MATRICES = {"": 6, "bt601": 6, "bt709": 1, "identity": 0}
FFMPEG_RANGES = {"": 1, "limited": 1, "full": 2}
UNTAGGED = 2
NO_COLOR = 128
# Untagged video is read as BT.601, as FFmpeg does.
_BT601_TAGS = (UNTAGGED, 5, 6)
# The shares of red and of blue in luma.
_LUMA = {"": (0.299, 0.114), "bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


def to_bgr(channel: Channel, pixels: NDArray[Any]) -> NDArray[Any]:
    """Colour as (height, width, 3) uint8 BGR, without alpha; grey and mosaics have two axes."""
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
        case layout if layout in BAYER:
            return unpacked(pixels, BAYER[layout].bits)
    return pixels


def unpacked(stored: NDArray[Any], bits: int) -> NDArray[Any]:
    """A mosaic as (height, width) numbers: RAW10 and RAW12 as uint16, and others as they are."""
    if bits not in (10, 12):
        return stored
    low_bits = bits - 8
    count = 8 // low_bits
    groups = stored.reshape(len(stored), -1, count + 1)
    pixels = np.empty((*groups.shape[:2], count), np.uint16)
    for index in range(count):
        low = groups[..., count] >> index * low_bits & (1 << low_bits) - 1
        pixels[..., index] = groups[..., index].astype(np.uint16) << low_bits | low
    return pixels.reshape(len(stored), -1)


def packed(pixels: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The inverse of `unpacked`, for RAW10 and RAW12."""
    low_bits = bits - 8
    groups = pixels.reshape(len(pixels), -1, 8 // low_bits)
    low = (groups & (1 << low_bits) - 1) << np.arange(0, 8, low_bits, dtype=np.uint16)
    stored = np.concatenate([groups >> low_bits, low.sum(2, np.uint16, keepdims=True)], axis=2)
    return stored.astype(np.uint8).reshape(len(pixels), -1)


def mosaic_to_bgr(channel: Channel, mosaic: NDArray[Any]) -> NDArray[Any]:
    """What `array()` gives for a Bayer channel, as uint8 BGR: linear, and not white balanced."""
    import cv2

    black, white = channel.levels
    code = getattr(cv2, f"COLOR_Bayer{BAYER[channel.plain_format].order.upper()}2BGR")
    gain = 255 / (white - black)
    colour = cv2.cvtColor(mosaic, code)
    return cv2.addWeighted(colour, gain, colour, 0, -black * gain, dtype=cv2.CV_8U)


def to_i420(picture: NDArray[Any], matrix: str, levels: str) -> NDArray[Any]:
    """uint8 BGR of an even size as (height * 3/2, width). Grey becomes the luma as it is."""
    import cv2

    height, width = picture.shape[:2]
    if picture.ndim == 2:
        return np.vstack([picture, np.full((height // 2, width), NO_COLOR, np.uint8)])
    if matrix != "bt709" and levels != "full":
        return cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420)
    red, blue = _LUMA[matrix]
    luma = np.array([blue, 1 - red - blue, red])
    chroma = (np.eye(3)[[0, 2]] - luma) / [[2 - 2 * blue], [2 - 2 * red]]
    black, luma_span, chroma_span = (0, 1, 1) if levels == "full" else (16, 219 / 255, 224 / 255)
    half = cv2.resize(picture, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    planes = [cv2.transform(picture, np.append(luma * luma_span, black)[None])]
    planes += [cv2.transform(half, np.append(row * chroma_span, NO_COLOR)[None]) for row in chroma]
    return np.concatenate(planes, axis=None).reshape(-1, width)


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
