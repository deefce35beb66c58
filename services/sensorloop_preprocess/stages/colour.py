"""Stages that give colours, and keep them true."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER
from sensorloop.errors import InvalidError
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.geometry import Picker
from sensorloop_preprocess.stages.stage import Stage

GAIN_LIMITS = 0.5, 2.0
SATURATED = 250
# Bright pixels that are darker than this say too little about the light.
MIN_LEVEL = 8
BALANCE_PIXELS = 4096


class Demosaic(Stage):
    def __init__(
        self, on: Processor, camera: Channel, result: Channel, settings: PreprocessChain.Demosaic
    ) -> None:
        super().__init__(on, result)
        given = {field.name: value for field, value in settings.ListFields()}
        gamma = given.pop("gamma", 1)
        black, white = replace(camera, **given).levels
        if min(result.width, result.height) < 4:
            raise InvalidError(f"{camera.name}: a mosaic needs at least 4x4 pixels")
        last = 0 if gamma == 1 else white - black
        curve = np.rint(255 * np.linspace(0, 1, last + 1) ** (1 / gamma)).astype(np.uint8)
        self._red_at = divmod(BAYER[camera.plain_format].order.index("r"), 2)
        self._levels = float32(black), float32((last or 255) / (white - black)), on.constant(curve)
        self._as_it_is = (black, white, gamma) == (0, 255, 1)

    def __call__(self, picture: Array) -> Array:
        raw = self._on.empty(self.result.pixel_shape, picture.dtype)
        self._on.run(formulas.demosaic, raw, picture, self._red_at)
        if self._as_it_is and raw.dtype == np.uint8:
            return raw
        return self._make(formulas.develop, raw, *self._levels)


class WhiteBalance(Stage):
    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.WhiteBalance
    ) -> None:
        super().__init__(on, source)
        self._light = Light(source, settings)
        step = self._light.step
        self._grid = Picker(on, source, *np.ogrid[: source.height : step, : source.width : step])
        # For B, G, R.
        self._matrix = np.array(settings.color_matrix)[::-1].reshape(-1, 3)

    def __call__(self, picture: Array) -> Array:
        gains = self._light.gains(self._on.download(self._grid(picture)))
        if not self._matrix.size:
            return self._make(formulas.amplify, picture, tuple(map(round, 256 * gains)))
        matrix = (self._matrix * gains).astype(float32)
        return self._make(formulas.recolour, picture, tuple(map(tuple, matrix)))

    def forget(self, new_scene: bool) -> None:
        if new_scene:
            self._light.forget()


class Light:
    """Follows the colour of a scene's light."""

    def __init__(self, camera: Channel, settings: PreprocessChain.WhiteBalance) -> None:
        self.step = math.ceil(math.sqrt(camera.width * camera.height / BALANCE_PIXELS))
        """Between the pixels that it is to be shown."""
        self._settings = settings
        self._gains: NDArray[np.float64] | None = None

    def gains(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        """For B, G and R, with one more frame taken into account."""
        light = _brightest(pixels, self._settings.brightest)
        if light.max() >= MIN_LEVEL:
            light = np.maximum(light, 1)
            seen = np.clip(light[1] / light, *GAIN_LIMITS)
            before = seen if self._gains is None else self._gains
            self._gains = before + self._settings.adaptation * (seen - before)
        return np.ones(3) if self._gains is None else self._gains

    def forget(self) -> None:
        self._gains = None


def _brightest(pixels: NDArray[Any], share: float) -> NDArray[np.float64]:
    """The mean colour of that share of the unsaturated pixels; black if there are none."""
    planes = pixels.reshape(-1, 3).T.astype(np.int32, order="C")
    brightness = np.where(planes.max(axis=0) < SATURATED, planes.sum(axis=0), -1)
    if not (count := math.ceil(np.count_nonzero(brightness >= 0) * share)):
        return np.zeros(3)
    return np.asarray(
        planes[:, brightness >= np.partition(brightness, -count)[-count]].mean(axis=1)
    )
