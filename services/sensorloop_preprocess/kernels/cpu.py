"""Formulas on the CPU: vector code, on a band of rows for each core."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sensorloop.kernel import inlined, kernel
from sensorloop_preprocess.kernels import opencv, vector_access
from sensorloop_preprocess.kernels.binding import Binder, unbound
from sensorloop_preprocess.kernels.pixels import LANES, Array
from sensorloop_preprocess.kernels.processor import Formula, Pool, Shape, extent, read_only

# Fewer are done before another thread has woken up.
MIN_BAND_PIXELS = 1 << 16
MAX_BANDS = min(len(os.sched_getaffinity(0)), 8)

_SCALAR, _VECTOR = Binder(inlined), Binder(inlined, vector_access.IN_PLACE_OF)
# Each copy of a loop has its own.
formula: Formula = unbound


def _by_lanes(top: int, bottom: int, width: int, arguments: tuple[Any, ...]) -> None:
    for y in range(top, bottom):
        for x in range(0, width, LANES):
            # A row's last lanes overlap those before, and so nothing has to be masked.
            formula(y, min(x, width - LANES), *arguments)


def _by_pixels(top: int, bottom: int, width: int, arguments: tuple[Any, ...]) -> None:
    for y in range(top, bottom):
        for x in range(width):
            formula(y, x, *arguments)


@cache
def compiled(one: Formula, narrow: bool) -> Any:
    rows = _SCALAR.kernel(_by_pixels, one) if narrow else _VECTOR.kernel(_by_lanes, one)
    # Numba would count the references to the arrays, at each pixel.
    return kernel(rows, _nrt=False)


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
        height, width = extent(out)
        rows, given = compiled(formula, width < LANES), (out, *map(_as_input, arguments))
        count = min(max(height * width // MIN_BAND_PIXELS, 1), MAX_BANDS)
        bands = pairwise(height * n // count for n in range(count + 1))
        _together([partial(rows, top, bottom, width, given) for top, bottom in bands])
        return out

    def run_each(self, formula: Formula, outs: Sequence[Array], pictures: Sequence[Array]) -> None:
        jobs = [partial(self.run, formula, *pair) for pair in zip(outs, pictures, strict=True)]
        if outs[0].size >= 3 * MIN_BAND_PIXELS:
            _together(jobs)
        else:
            for job in jobs:
                job()

    def download(self, array: Array) -> NDArray[Any]:
        return read_only(array)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) - 1, 1), "preprocess")


# Threads do not come along into a data loader's worker, and their queue would only fill.
os.register_at_fork(after_in_child=_helpers.cache_clear)


def _together(jobs: Sequence[Callable[[], object]]) -> None:
    futures = [_helpers().submit(job) for job in jobs[1:]]
    jobs[0]()
    # The helpers may be busy with other cameras.
    for job, future in zip(jobs[:0:-1], futures[::-1], strict=True):
        if future.cancel():
            job()
    for future in futures:
        if not future.cancelled():
            future.result()


def _as_input(argument: Any) -> Any:
    """Numba would compile a formula anew for each mix of writable and read-only arrays."""
    if isinstance(argument, tuple) and isinstance(argument[0], np.ndarray):
        return tuple(map(read_only, argument))
    return read_only(argument) if isinstance(argument, np.ndarray) else argument
