"""The last stages, which lay a picture out for a network or a video encoder."""

from dataclasses import replace
from typing import Any

from numpy import float32

from sensorloop.channel import Channel, Tensor
from sensorloop.errors import InvalidError
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.stage import Stage


class Nv12(Stage):
    def __init__(self, on: Processor, source: Channel) -> None:
        super().__init__(on, replace(source, encoding="nv12"))

    def __call__(self, picture: Array) -> Array:
        return self._make(formulas.nv12, picture)


class Normalise:
    """Labels keep their values."""

    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.Tensor, exact: bool
    ) -> None:
        grey = source.encoding != "bgr8"
        if grey and not exact and max(len(set(settings.mean)), len(set(settings.std))) > 1:
            raise InvalidError(
                f"{source.name} is grey, and takes one tensor.mean and one tensor.std"
            )
        shape = (1, 1 if grey else 3, source.height, source.width)
        self.result = replace(source, encoding="tensor", tensor=Tensor("float32", shape))
        planes = (0, 0, 0) if grey else (2, 1, 0) if settings.order == "rgb" else (0, 1, 2)
        white = {"mono16": 65535, "mono32f": 1}.get(source.encoding, 255)
        factors = [1 if exact else 1 / (white * settings.std[n]) for n in planes]
        offsets = [0 if exact else -settings.mean[n] / settings.std[n] for n in planes]
        self._on = on
        self._arguments = 0, planes, tuple(map(float32, factors)), tuple(map(float32, offsets))

    def __call__(self, picture: Array, lent: bool) -> Any:
        """On the processor; if `lent`, in the form in which it is handed over."""
        on, shape = self._on, self.result.pixel_shape
        out, handed = on.lend(shape) if lent else (on.empty(shape, float32),) * 2
        on.run(formulas.to_planes, out, picture, *self._arguments)
        return handed
