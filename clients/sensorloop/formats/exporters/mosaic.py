"""Several cameras side by side, on one tick."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import DecodeError
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.exporters.pictures import as_bgr8, colours_of
from sensorloop.formats.footage import DEFAULT_RATE_HZ
from sensorloop.sample import Sample

MAX_WIDTH, MAX_HEIGHT = 3840, 2160
MAX_RATE_HZ = 120
MAX_PAUSE_NS = 10 * 10**9
"""A time in which no camera has a frame is cut down to this."""
_FRAMES_TO_TELL = 50


class Mosaic:
    """At each tick a camera shows its last frame that is nearer to that tick than to the next."""

    def __init__(
        self, outflow: Outflow, names: Sequence[str], picture_of: Callable[[Sample], NDArray[Any]]
    ) -> None:
        self._outflow, self._names, self._picture_of = outflow, names, picture_of
        sizes, rates = zip(*map(self._survey, names), strict=True)
        self.rate_hz = outflow.rate_hz or min(max(rates) or DEFAULT_RATE_HZ, MAX_RATE_HZ)
        self._columns = math.ceil(math.sqrt(len(names)))
        rows = math.ceil(len(names) / self._columns)
        height, width = np.max(sizes, axis=0).tolist()
        fit = min(MAX_WIDTH / self._columns / width, MAX_HEIGHT / rows / height)
        scale = min(1, fit) if len(names) > 1 else 1
        self._tile = 2 * math.ceil(height * scale / 2), 2 * math.ceil(width * scale / 2)
        self._canvas = np.zeros((rows * self._tile[0], self._columns * self._tile[1], 3), np.uint8)

    def __iter__(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Each tick's time from 0, and its picture, which changes with the next."""
        period, tick, start_ns = 10**9 / Fraction(self.rate_hz), 0, None
        newest: dict[str, Sample] = {}
        for time_ns, sample in self._outflow.samples():
            start_ns = time_ns if start_ns is None else start_ns
            due = math.floor((time_ns - start_ns) / period + Fraction(1, 2))
            if (excess := due - tick - math.ceil(MAX_PAUSE_NS / period)) > 0:
                start_ns, due = start_ns + round(excess * period), due - excess
                self._outflow.report.skip("", "pauses of all cameras, beyond their first 10 s")
            for tick in range(tick, due):  # noqa: B020
                yield round(tick * period), self._painted(newest)
            tick = due
            if newest.pop(sample.channel, None):
                self._outflow.skip(sample.channel, "frames between two ticks")
            newest[sample.channel] = sample
        if newest:
            yield round(tick * period), self._painted(newest)

    def _survey(self, name: str) -> tuple[tuple[int, ...], float]:
        """A camera's height and width, and its rate."""
        size, times = None, list[int]()
        for sample in self._outflow.recording.samples(name):
            times += [sample.time_ns] * (len(times) < _FRAMES_TO_TELL)
            try:
                size = size or colours_of(sample).shape[:2]
            except DecodeError:
                continue
            if len(times) >= _FRAMES_TO_TELL:
                break
        steps = [step for step in np.diff(times).tolist() if step > 0]
        measured = float(f"{1e9 / np.median(steps):.4g}") if steps else 0.0
        return size or (2, 2), self._outflow.totals[name].channel.rate_hz or measured

    def _painted(self, newest: dict[str, Sample]) -> NDArray[np.uint8]:
        """Takes the frames out, in the order of their times."""
        for name, sample in newest.items():
            try:
                self._paint(name, as_bgr8(self._picture_of(sample)))
            except DecodeError:
                self._outflow.skip(name)
        newest.clear()
        return self._canvas

    def _paint(self, name: str, picture: NDArray[np.uint8]) -> None:
        (height, width), (row, column) = self._tile, divmod(self._names.index(name), self._columns)
        tile = self._canvas[row * height :, column * width :][:height, :width]
        scale = min(height / picture.shape[0], width / picture.shape[1])
        if not 1 <= scale < 1.01:
            size = [max(1, int(side * scale)) for side in picture.shape[1::-1]]
            method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
            picture = np.asarray(cv2.resize(picture, size, interpolation=method))
        top, left = (height - picture.shape[0]) // 2, (width - picture.shape[1]) // 2
        if picture.shape != tile.shape:
            tile[:] = 0
        tile[top:, left:][: picture.shape[0], : picture.shape[1]] = picture
