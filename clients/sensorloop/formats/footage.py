"""Videos and folders of pictures, as frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.folders import PICTURE_SUFFIXES, check_rate, naturally
from sensorloop.media.color import frame_to_bgr
from sensorloop.media.decode import decode_still

DEFAULT_RATE_HZ = 30.0
_ENCODINGS = {
    ("uint8", 3): "bgr8",
    ("uint8", 4): "bgra8",
    ("uint8", 1): "mono8",
    ("uint16", 1): "mono16",
    ("float32", 1): "mono32f",
}


class Frame(NamedTuple):
    time_ns: int
    pixels: NDArray[Any]


class Footage:
    """Each iteration reads it anew. All frames have the layout that `channel` gives.

    Pictures are taken in natural order (2 before 10), `rate_hz` apart. A video keeps its own times
    from 0, unless a rate is given.
    """

    def __init__(self, path: Path, rate_hz: float | None = None) -> None:
        check_rate(rate_hz)
        self._path, self._given_rate = path, rate_hz
        self._rate_hz = rate_hz or DEFAULT_RATE_HZ
        self.files = _picture_files(path)
        """Its pictures; none for a video."""
        self.count = len(self.files) or None
        """How many frames there are, where that is known."""
        if not (first := next(self._read(), None)):
            raise InvalidError(f"{path} holds no video")
        self._first_name, self._first = first[0], first[1].pixels

    def channel(self, name: str) -> Channel:
        try:
            return channel_for(name, self._first, self._rate_hz)
        except KeyError:
            first = f"{self._first_name} is {_describe(self._first)}"
            raise InvalidError(
                f"{first}; a picture is 8-bit, or grey of uint16 or float32"
            ) from None

    def __iter__(self) -> Iterator[Frame]:
        for name, frame in self._read():
            pixels = _as_colour(frame.pixels, self._first.shape)
            if (pixels.shape, pixels.dtype) != (self._first.shape, self._first.dtype):
                first = f"{self._first_name} is {_describe(self._first)}"
                raise InvalidError(f"{name} is {_describe(pixels)}, and {first}")
            yield Frame(frame.time_ns, pixels)

    def _read(self) -> Iterator[tuple[str, Frame]]:
        return self._pictures() if self.files else self._video()

    def _nth_ns(self, number: int) -> int:
        return round(number * 10**9 / Fraction(self._rate_hz))

    def _pictures(self) -> Iterator[tuple[str, Frame]]:
        for number, path in enumerate(self.files):
            with file_errors(path):
                pixels = decode_still(path.read_bytes())
            if pixels is None:
                raise InvalidError(f"{path} is damaged, or is not a picture")
            yield str(path), Frame(self._nth_ns(number), pixels)

    def _video(self) -> Iterator[tuple[str, Frame]]:
        path, scaler, start = self._path, VideoReformatter(), None
        with opened_video(path) as source:
            if not source.streams.video or not source.streams.video[0].codec_context:
                return
            stream = source.streams.video[0]
            stream.codec_context.options = {"err_detect": "explode"}
            self._rate_hz = self._given_rate or float(stream.guessed_rate or DEFAULT_RATE_HZ)
            self.count = stream.frames or None
            for number, frame in enumerate(source.decode(stream)):
                time_ns = self._nth_ns(number)
                if frame.pts is not None and frame.time_base and not self._given_rate:
                    start = frame.pts if start is None else start
                    tick = Fraction(frame.time_base.numerator, frame.time_base.denominator)
                    time_ns = round((frame.pts - start) * tick * 10**9)
                grey = frame.format.name in ("gray", "gray16le", "gray16be", "grayf32le")
                pixels = frame.to_ndarray() if grey else frame_to_bgr(frame, scaler)
                yield f"frame {number + 1} of {path}", Frame(time_ns, pixels)


@contextmanager
def opened_video(path: Path) -> Iterator[InputContainer]:
    # As a file object, with no protocol allowed: no name or playlist opens anything else.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            file_errors(path),
            path.open("rb") as file,
            av.open(file, "r", options=options) as source,
        ):
            yield source
    except av.FFmpegError as error:
        raise InvalidError(f"{path} cannot be read as a video: {error.strerror}") from None


def channel_for(name: str, pixels: NDArray[Any], rate_hz: float) -> Channel:
    """A channel for pictures like this grey, BGR or BGRA one."""
    height, width, components = (*pixels.shape, 1)[:3]
    encoding = _ENCODINGS[pixels.dtype.name, components]
    return Channel(name, encoding, width=width, height=height, rate_hz=rate_hz)


def _picture_files(path: Path) -> list[Path]:
    def is_picture(file: Path) -> bool:
        return file.suffix.lower() in PICTURE_SUFFIXES

    with file_errors(path):
        if not path.is_dir():
            return [path] if is_picture(path) else []
        files = [file for file in path.iterdir() if is_picture(file) and file.name[0] != "."]
    if not files:
        raise InvalidError(f"{path} holds no pictures")
    return sorted(files, key=naturally)


def _as_colour(pixels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Among colour pictures, tools save the odd one as grey, or with or without alpha."""
    if len(shape) == 2 or pixels.shape[2:] == shape[2:] or pixels.dtype != np.uint8:
        return pixels
    result = np.full((*pixels.shape[:2], shape[2]), 255, np.uint8)
    result[..., :3] = pixels[..., None] if pixels.ndim == 2 else pixels[..., :3]
    return result


def _describe(pixels: NDArray[Any]) -> str:
    height, width, *colour = pixels.shape
    return f"{width}x{height} {'colour' if colour else 'grey'} of {pixels.dtype}"
