"""Arrays to payloads, for the encodings whose samples stand alone."""

from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray

# The quickest level that compresses at all; higher ones take twice as long for a few per cent.
PNG_LEVEL = 1


def to_jpeg(picture: NDArray[Any], quality: int) -> bytes:
    """From uint8 BGR or grey."""
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def to_png(picture: NDArray[Any]) -> bytes:
    """From uint8 BGR, or uint8 or uint16 grey; exact."""
    native = picture.astype(picture.dtype.newbyteorder("="), copy=False)
    return cv2.imencode(".png", native, [cv2.IMWRITE_PNG_COMPRESSION, PNG_LEVEL])[1].tobytes()


def to_exr(picture: NDArray[Any]) -> bytes:
    """From float32 grey; exact."""
    codec = av.CodecContext.create("exr", "w")
    assert isinstance(codec, av.VideoCodecContext)
    codec.height, codec.width = picture.shape
    codec.pix_fmt, codec.time_base, codec.thread_count = "grayf32le", Fraction(1), 1
    codec.options = {"format": "float", "compression": "zip16"}
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture, "<f4"), "grayf32le")
    (packet,) = codec.encode(frame)
    return bytes(packet)
