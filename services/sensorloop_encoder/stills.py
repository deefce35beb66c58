"""The codecs whose pictures stand alone. All of them run on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.media.color import to_bgr
from sensorloop.media.encode import to_exr, to_jpeg, to_png

ZSTD_LEVEL = 1


def still_encoder(codec: str, camera: Channel, quality: int) -> Callable[[NDArray[Any]], bytes]:
    """For one thread at a time."""
    if codec == "zstd":
        compressor = zstandard.ZstdCompressor(ZSTD_LEVEL)
        return lambda pixels: compressor.compress(np.ascontiguousarray(pixels).data)
    if codec == "jpeg":
        return lambda pixels: to_jpeg(to_bgr(camera, pixels), quality)
    return to_exr if codec == "exr" else lambda pixels: to_png(to_bgr(camera, pixels))
