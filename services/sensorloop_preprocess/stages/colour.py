"""Stages that give colours, and keep them true."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.geometry import Picker
from sensorloop_preprocess.stages.stage import Stage

# A bilinear value is a whole number of quarters, and a curve has an entry for each where it can.
MAX_CURVE_INDEX = (1 << 16) - 1
GAIN_LIMITS = 0.5, 2.0
SATURATED = 250
# Bright pixels that are darker than this say too little about the light.
MIN_LEVEL = 8
BALANCE_PIXELS = 8192


class Demosaic(Stage):
    def __init__(
        self, on: Processor, camera: Channel, result: Channel, settings: PreprocessChain.Demosaic
    ) -> None:
        super().__init__(on, result)
        given = {field.name: value for field, value in settings.ListFields()}
        gamma = given.pop("gamma", 1)
        black, white = replace(camera, **given).levels
        last = 0 if gamma == 1 else min(4 * (white - black), MAX_CURVE_INDEX)
        curve = np.rint(255 * np.linspace(0, 1, last + 1) ** (1 / gamma)).astype(np.uint8)
        red_at = divmod(BAYER[camera.plain_format].order.index("r"), 2)
        gain = (last or 255) / (white - black)
        self._arguments = red_at, float32(black), float32(gain), on.constant(curve)

    def __call__(self, picture: Array) -> Array:
        return self._make(formulas.demosaic, picture, *self._arguments)


class WhiteBalance(Stage):
    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.WhiteBalance
    ) -> None:
        super().__init__(on, source)
        step = math.ceil(math.sqrt(source.width * source.height / BALANCE_PIXELS))
        rows, columns = np.ogrid[: source.height : step, : source.width : step]
        self._grid, self._settings = Picker(on, source, rows, columns), settings
        self._matrix = np.reshape(settings.color_matrix or np.eye(3), (3, 3))[::-1, ::-1]
        self._gains: NDArray[np.float64] | None = None

    def __call__(self, picture: Array) -> Array:
        seen = gains_for(self._on.download(self._grid(picture)), self._settings.brightest)
        if seen is not None:
            before = seen if self._gains is None else self._gains
            self._gains = before + self._settings.adaptation * (seen - before)
        matrix = self._matrix if self._gains is None else self._matrix * self._gains
        return self._make(formulas.recolour, picture, tuple(map(tuple, matrix.astype(float32))))

    def forget(self, new_scene: bool) -> None:
        if new_scene:
            self._gains = None


def gains_for(pixels: NDArray[Any], brightest: float) -> NDArray[np.float64] | None:
    """What makes the brightest unsaturated pixels grey, as B, G, R; None if there are none."""
    planes = pixels.reshape(-1, 3).T.astype(np.int32, order="C")
    brightness = np.where(planes.max(axis=0) < SATURATED, planes.sum(axis=0), -1)
    if not (count := math.ceil(np.count_nonzero(brightness >= 0) * brightest)):
        return None
    light = planes[:, brightness >= np.partition(brightness, -count)[-count]].mean(axis=1)
    if light.max() < MIN_LEVEL:
        return None
    light = np.maximum(light, 1)
    return np.asarray(np.clip(light[1] / light, *GAIN_LIMITS))
