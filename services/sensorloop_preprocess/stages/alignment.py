"""How far a picture has moved as a whole, by phase correlation of a few tiles.

Phase does not depend on exposure, and the tiles outvote one that holds a moving object.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop_preprocess.kernels.formulas import shift
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.geometry import Picker

Spectra = NDArray[np.complexfloating[Any, Any]]

TILE, TILES_A_SIDE = 96, 3
# In pixels. The finest detail is mostly noise, and this gives the peak a Gaussian's shape.
PEAK_SIGMA = 1.2
# In standard deviations of the correlation. Unrelated pictures stay below it.
MIN_PEAK = 6.5


class Aligner:
    def __init__(self, on: Processor, source: Channel) -> None:
        side = self._side = min(TILE, source.height, source.width)
        centres = (np.arange(TILES_A_SIDE) + 0.5) / TILES_A_SIDE
        rows, columns = (
            np.rint(centres * (size - side))[:, None] + np.arange(side)
            for size in (source.height, source.width)
        )
        # The tiles, one below the other.
        rows = np.repeat(rows, TILES_A_SIDE, axis=0).reshape(-1, 1)
        columns = np.repeat(np.tile(columns, (TILES_A_SIDE, 1)), side, axis=0)
        self._on, self._tiles = on, Picker(on, source, rows, columns)
        self._window = np.outer(np.hanning(side), np.hanning(side)).astype(np.float32)
        frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
        self._low_pass = np.exp(-2 * (np.pi * PEAK_SIGMA * frequencies) ** 2).astype(np.float32)

    def spectra(self, picture: Array) -> Spectra:
        tiles = self._on.download(self._tiles(picture))
        grey = tiles if tiles.ndim == 2 else cv2.cvtColor(tiles, cv2.COLOR_BGR2GRAY)
        values = grey.reshape(-1, self._side, self._side).astype(np.float32)
        values -= values.mean(axis=(1, 2), keepdims=True)
        values *= self._window
        spectra = np.empty((*values.shape, 2), np.float32)
        for tile, spectrum in zip(values, spectra, strict=True):
            cv2.dft(tile, spectrum, cv2.DFT_COMPLEX_OUTPUT)
        return spectra.view(np.complex64)[:, :, : self._side // 2 + 1, 0]

    def shifted(self, picture: Array, offset: NDArray[np.float64]) -> Array:
        """By whole pixels, as fractions would blur."""
        limits = np.array(picture.shape[:2]) // 2
        by = tuple(map(round, np.clip(offset, -limits, limits)))
        return (
            self._on.run(shift, self._on.empty(picture.shape), picture, by) if any(by) else picture
        )

    def offset(self, here: Spectra, there: Spectra) -> NDArray[np.float64]:
        """How far down and right of `here` the same things are `there`; 0 if that is unclear."""
        side, cross = self._side, there * here.conj()
        phases = (cross * (1 / (np.abs(cross) + 1))).sum(axis=0)
        match = np.fft.irfft2(phases * self._low_pass, (side, side))
        y, x = np.unravel_index(match.argmax(), match.shape)
        if match[y, x] <= MIN_PEAK * match.std():
            return np.zeros(2)
        around = np.array([-1, 0, 1])
        lines = np.array([match[(y + around) % side, x], match[y, (x + around) % side]])
        before, peak, after = np.log(np.maximum(lines, 1e-6 * match[y, x])).T
        whole = (np.array([y, x]) + side // 2) % side - side // 2
        return np.asarray(whole + (after - before) / (2 * (2 * peak - before - after) + 1e-9))
