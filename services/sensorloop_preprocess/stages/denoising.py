"""Stages that take noise away."""

import math

import cv2
import numpy as np
from numpy import float32

from sensorloop.channel import Channel
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import EXP2_BIAS, LANES, ZERO, Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.alignment import Aligner
from sensorloop_preprocess.stages.stage import Stage

# The factor on a squared distance in sigmas that gives a Gaussian's logarithm to base 2.
_GAUSS_2 = 0.5 / math.log(2)


class Bilateral(Stage):
    """As OpenCV's: a disc of neighbours, and the sum of the colours' differences."""

    def __init__(self, on: Processor, source: Channel, settings: PreprocessChain.Bilateral) -> None:
        super().__init__(on, source)
        radius = self._radius = settings.radius
        count = 3 if source.encoding == "bgr8" else 1
        self._shape = (1, count, source.height + 2 * radius, source.width + 2 * radius)
        self._planes = (0, 1, 2) if count == 3 else (0, 0, 0)
        down, right = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        steps, squares = down * self._shape[3] + right, down**2 + right**2
        half_disc = (steps > 0) & (squares <= radius**2)
        nearness = EXP2_BIAS - _GAUSS_2 * squares[half_disc] / settings.sigma_space**2
        # A copy for each lane of each of the two neighbours is quicker to load than to make.
        nearness = nearness.astype(float32).repeat(2 * LANES)
        self._taps = on.constant(steps[half_disc]), on.constant(nearness)
        # Grey is read three times, which triples its distances.
        self._unit = float32(settings.sigma_range * 3 / count / math.sqrt(_GAUSS_2))

    def __call__(self, picture: Array) -> Array:
        planes, factors = self._on.empty(self._shape, float32), (1 / self._unit,) * 3
        self._on.run(
            formulas.to_planes, planes, picture, self._radius, self._planes, factors, (ZERO,) * 3
        )
        return self._make(formulas.bilateral, planes, self._radius, *self._taps, self._unit)


class NonLocalMeans(Stage):
    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.NonLocalMeans
    ) -> None:
        super().__init__(on, source)
        self._strength = settings.strength
        self._windows = 2 * settings.patch_radius + 1, 2 * settings.search_radius + 1

    def __call__(self, picture: Array) -> Array:
        noisy = self._on.download(picture)
        return self._on.upload(
            cv2.fastNlMeansDenoising(noisy, None, self._strength, *self._windows)
        )


class Temporal(Stage):
    def __init__(self, on: Processor, source: Channel, settings: PreprocessChain.Temporal) -> None:
        super().__init__(on, source)
        alpha, start = round(255 * settings.alpha), round(3 * settings.motion_threshold)
        self._ramp = alpha, start, math.ceil((255 - alpha) * 128 / start)
        self._aligner = Aligner(on, source) if settings.align else None
        self._previous: Array = None

    def __call__(self, picture: Array) -> Array:
        previous = picture if self._previous is None else self._previous
        if (aligner := self._aligner) and previous is not picture:
            offset = aligner.offset(aligner.spectra(picture), aligner.spectra(previous))
            previous = aligner.shifted(previous, offset)
        self._previous = self._make(formulas.temporal, picture, previous, self._ramp)
        return self._previous

    def forget(self, new_scene: bool) -> None:
        self._previous = None
