"""Gaussian and Laplacian pyramids, as OpenCV's pyrDown and pyrUp make them."""

from dataclasses import replace

import numpy as np

from sensorloop.channel import Channel, Tensor
from sensorloop.errors import InvalidError
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor, Shape
from sensorloop_preprocess.stages.geometry import Picker
from sensorloop_preprocess.stages.stage import reframed


def most_levels(picture: Channel) -> int:
    """Halvings after which it still has two pixels each way."""
    return (min(picture.width, picture.height) - 1).bit_length() - 1


def reduced(on: Processor, *pictures: Array) -> list[Array]:
    height, width = ((side + 1) // 2 for side in pictures[0].shape[:2])
    outs = [on.empty((height, width, *one.shape[2:]), one.dtype) for one in pictures]
    on.run_each(formulas.reduce, outs, pictures)
    return outs


def expanded(on: Processor, shape: Shape, *pictures: Array) -> list[Array]:
    outs = [on.empty(shape, one.dtype) for one in pictures]
    on.run_each(formulas.expand, outs, pictures)
    return outs


class Pyramid:
    """Labels are only thinned out, and have no Laplacian."""

    def __init__(
        self, on: Processor, source: Channel, settings: PreprocessChain.Pyramid, exact: bool
    ) -> None:
        if settings.levels > most_levels(source):
            raise InvalidError(
                f"{source.width}x{source.height} pictures have at most {most_levels(source)} "
                f"pyramid levels, not {settings.levels}"
            )
        self._on, self._levels = on, settings.levels
        self._laplacian = settings.laplacian and not exact
        self._pickers: list[Picker] = []
        self.results: dict[str, Channel] = {}
        for number in range(settings.levels):
            rows, columns = np.ogrid[: source.height : 2, : source.width : 2]
            if exact:
                self._pickers.append(Picker(on, source, rows, columns))
            if self._laplacian:
                detail = Tensor("int16", source.pixel_shape)
                self.results[f"laplacian{number}"] = replace(
                    source, encoding="tensor", tensor=detail
                )
            source = reframed(source, columns.size, rows.size, (0.5, 0.5), (0, 0))
            self.results[f"gaussian{number + 1}"] = source

    def __call__(self, picture: Array) -> dict[str, Array]:
        on, levels = self._on, {}
        for number in range(self._levels):
            coarser = self._pickers[number](picture) if self._pickers else reduced(on, picture)[0]
            if self._laplacian:
                out, (blurred,) = (
                    on.empty(picture.shape, np.int16),
                    expanded(on, picture.shape, coarser),
                )
                levels[f"laplacian{number}"] = on.run(formulas.subtract, out, picture, blurred)
            picture = levels[f"gaussian{number + 1}"] = coarser
        return levels
