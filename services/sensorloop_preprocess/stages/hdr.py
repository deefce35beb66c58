"""Fusing exposures."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sensorloop.channel import Channel
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.kernels.formulas import Pictures
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Processor
from sensorloop_preprocess.stages.alignment import Aligner
from sensorloop_preprocess.stages.pyramid import expanded, most_levels, reduced


class Hdr:
    def __init__(self, on: Processor, source: Channel, settings: PreprocessChain.Hdr) -> None:
        self._on = on
        self._source = source
        self._levels = min(settings.levels, most_levels(source))
        self._aligner = Aligner(on, source) if settings.align else None

    def __call__(self, exposures: Sequence[Array]) -> Array:
        on = self._on
        aligned = self._aligned(self._aligner, exposures) if self._aligner else tuple(exposures)
        out = on.empty(self._source.pixel_shape)
        if not self._levels:
            return on.run(formulas.fuse, out, aligned)
        count = len(aligned) - 1
        planes = on.run(formulas.weigh, on.empty((1, count, *out.shape[:2])), aligned)
        return self._fused(out, aligned, tuple(planes[0][n] for n in range(count)), 0)

    def _aligned(self, aligner: Aligner, exposures: Sequence[Array]) -> Pictures:
        """Onto the last, by way of those between: neighbours have the most in common."""
        steps = [aligner.offset(*pair) for pair in pairwise(map(aligner.spectra, exposures))]
        places = np.cumsum([np.zeros(2), *steps], axis=0)
        return tuple(map(aligner.shifted, exposures, places - places[-1]))

    def _fused(self, out: Array, levels: Pictures, shares: Pictures, number: int) -> Array:
        """Fuses this level of the exposures' Gaussian pyramids, and all that are coarser."""
        on = self._on
        if number == self._levels:
            return on.run(formulas.fuse_coarsest, out, levels, shares)
        halved = tuple(reduced(on, *levels, *shares))
        coarser, their_shares = halved[: len(levels)], halved[len(levels) :]
        fused = self._fused(
            on.empty(coarser[0].shape, np.uint16), coarser, their_shares, number + 1
        )
        base, *blurred = expanded(on, out.shape, fused, *coarser)
        return on.run(formulas.fuse_detail, out, levels, tuple(blurred), shares, base)
