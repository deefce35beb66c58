"""Formulas on the CPU: vector code, on a band of rows for each core."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sensorloop.kernel import inlined, kernel
from sensorloop_preprocess.kernels import opencv, vector_access
from sensorloop_preprocess.kernels.binding import Binder, unbound
from sensorloop_preprocess.kernels.lanes import LANES
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Formula, Pool, Shape, extent, read_only

# Fewer are done before another thread has woken up.
MIN_BAND_PIXELS = 1 << 16
MAX_BANDS = min(len(os.sched_getaffinity(0)), 8)

_BINDER = Binder(inlined, vector_access.IN_PLACE_OF)
_HELPERS = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "preprocess")

# Each copy of `_rows` has its own.
formula: Formula = unbound


def _rows(top: int, bottom: int, width: int, arguments: tuple[Any, ...]) -> None:
    for y in range(top, bottom):
        for x in range(0, width, LANES):
            formula(y, x, *arguments)


@cache
def compiled(one: Formula) -> Any:
    return kernel(_BINDER.kernel(_rows, one))


class Cpu:
    name = "cpu"

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._pool = Pool(np.empty)

    @contextmanager
    def frame(self) -> Iterator[None]:
        self.seconds = {}
        yield

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def constant(self, values: NDArray[Any]) -> Array:
        return np.require(values, requirements=("C", "A"))

    def upload(self, pixels: NDArray[Any]) -> Array:
        return self.constant(pixels)

    def empty(self, shape: Shape, dtype: DTypeLike = np.uint8) -> Array:
        return self._pool.take(shape, dtype)

    def lend(self, shape: Shape) -> tuple[Array, Any]:
        array = self.empty(shape, np.float32)
        return array, array

    def run(self, formula: Formula, out: Array, *arguments: Any) -> Array:
        if whole := opencv.INSTEAD_OF.get(formula):
            whole(out, *arguments)
            return out
        (height, width), rows = extent(out), compiled(formula)
        given = (out, *map(_as_input, arguments))
        count = min(max(height * width // MIN_BAND_PIXELS, 1), MAX_BANDS)
        own, *others = pairwise(height * n // count for n in range(count + 1))
        futures = [_HELPERS.submit(rows, *band, width, given) for band in others]
        rows(*own, width, given)
        for band, future in zip(others, futures, strict=True):
            # The helpers may be busy with other cameras.
            if future.cancel():
                rows(*band, width, given)
            else:
                future.result()
        return out

    def download(self, array: Array) -> NDArray[Any]:
        return read_only(array)


def _as_input(argument: Any) -> Any:
    """Numba would compile a formula anew for each mix of writable and read-only arrays."""
    if isinstance(argument, tuple) and isinstance(argument[0], np.ndarray):
        return tuple(map(read_only, argument))
    return read_only(argument) if isinstance(argument, np.ndarray) else argument
