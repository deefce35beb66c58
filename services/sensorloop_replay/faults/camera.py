"""Faults of pictures that stand alone. A compressed one is decoded, altered and encoded again."""

from abc import abstractmethod
from typing import Any

import cv2
import numpy as np
import zstandard
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER, STILLS
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.media.color import NO_COLOR, packed, unpacked
from sensorloop.media.decode import decode_still, decompressed
from sensorloop.media.encode import to_exr, to_jpeg, to_png
from sensorloop.payload import pixels_of
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Files, PayloadEffect, number

PICTURE_WORK_NS = 100_000_000
JPEG_QUALITY = 95
LIMITED_BLACK = 16
DEFAULT_SIGMA = 10.0
# Drawing each pixel's noise would take longer than a frame lasts. So each run of pixels gets a
# stretch of one table, from a random place.
TABLE, RUN = 1 << 20, 1 << 16


class _PictureEffect(PayloadEffect):
    work_ns = PICTURE_WORK_NS

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        if not channel.plain_format and channel.encoding not in STILLS:
            raise InvalidError(f"{channel.name} holds {channel.encoding}, not pictures")

    @abstractmethod
    def paint(self, pixels: NDArray[Any], key: int) -> None:
        """Writes to a picture as it is stored, less its alpha; a mosaic is unpacked."""

    def alter(self, payload: memoryview, key: int, seconds: float) -> bytes | memoryview:
        channel = self.channel
        if channel.plain_format:
            zipped = channel.encoding == "zstd"
            plain = np.frombuffer(decompressed(channel, payload) if zipped else payload, np.uint8)
            data = plain.copy().data
            self._paint_colors(pixels_of(channel, data), key)
            return zstandard.ZstdCompressor(level=1).compress(data) if zipped else data
        if (pixels := decode_still(payload)) is None:
            raise DecodeError(f"{channel.name}: the payload is no picture")
        self._paint_colors(pixels := np.array(pixels), key)
        if channel.encoding == "jpeg":
            return to_jpeg(pixels, JPEG_QUALITY)
        return to_png(pixels) if channel.encoding == "png" else to_exr(pixels)

    def _paint_colors(self, pixels: NDArray[Any], key: int) -> None:
        if not (mosaic := BAYER.get(self.channel.plain_format)):
            self.paint(pixels[..., :3] if pixels.ndim == 3 else pixels, key)
            return
        self.paint(numbers := unpacked(pixels, mosaic.bits), key)
        np.minimum(numbers, self.channel.levels[1], out=numbers)
        if numbers is not pixels:
            pixels[...] = packed(numbers, mosaic.bits)


class Blackout(_PictureEffect):
    def paint(self, pixels: NDArray[Any], key: int) -> None:
        channel = self.channel
        if channel.plain_format == "nv12":
            pixels[: channel.height] = 0 if channel.color_range == "full" else LIMITED_BLACK
            pixels[channel.height :] = NO_COLOR
        else:
            pixels.fill(channel.levels[0] if channel.plain_format in BAYER else 0)


class Noise(_PictureEffect):
    takes = ("sigma",)

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        usual = channel.pixel_dtype if channel.plain_format else np.dtype(np.uint8)
        self._grain = Grain(fault, usual)

    def paint(self, pixels: NDArray[Any], key: int) -> None:
        self._grain.add(pixels, key)


class Grain:
    """Gaussian noise for each number of each pixel, clipped to the range of integers."""

    def __init__(self, fault: Fault, usual: np.dtype[Any]) -> None:
        sigma = number(fault, "sigma", 0, 65535, DEFAULT_SIGMA)
        self._noise = sigma * np.random.default_rng(0).standard_normal(TABLE, np.float32)
        self._tables: dict[np.dtype[Any], list[NDArray[Any]]] = {}
        self._table(usual)

    def add(self, pixels: NDArray[Any], key: int) -> None:
        native = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
        flat, (up, down) = native.reshape(1, -1), self._table(pixels.dtype)
        starts = range(0, flat.size, RUN)
        places = np.random.default_rng(key).integers(TABLE - RUN, size=len(starts))
        for start, place in zip(starts, places.tolist(), strict=True):
            run = flat[:, start : start + RUN]
            stretch = np.s_[None, place : place + run.size]
            cv2.subtract(cv2.add(run, up[stretch]), down[stretch], dst=run)
        if not np.may_share_memory(native, pixels):
            pixels[...] = native

    def _table(self, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """What is added and what is taken away, apart, since pixels have no sign."""
        if dtype not in self._tables:
            whole = dtype.kind == "u"
            noise, top = (
                (np.rint(self._noise), np.iinfo(dtype).max) if whole else (self._noise, None)
            )
            native = dtype.newbyteorder("=")
            self._tables[dtype] = [(sign * noise).clip(0, top).astype(native) for sign in (1, -1)]
        return self._tables[dtype]
