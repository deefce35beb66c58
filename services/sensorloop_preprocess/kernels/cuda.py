"""Formulas on a GPU: a thread for each pixel, and a CUDA stream for each camera."""

import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError
from numpy.typing import DTypeLike, NDArray

from sensorloop.errors import CodecError
from sensorloop_preprocess.kernels.binding import Binder, unbound
from sensorloop_preprocess.kernels.device_tensor import DeviceTensor
from sensorloop_preprocess.kernels.pixels import Array
from sensorloop_preprocess.kernels.processor import Formula, Pool, Shape, extent, read_only

# Columns and rows. A warp is then 32 neighbours in a row, whose memory accesses coalesce.
BLOCK = (32, 8)

_BINDER = Binder(lambda part: cuda.jit(part, device=True, fastmath=True))
# A pyramid's upper levels are small, and that cannot be helped.
warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")

# Each copy of `_pixel` has its own.
formula: Formula = unbound


def _pixel(height: int, width: int, arguments: tuple[Any, ...]) -> None:
    x, y = cuda.grid(2)  # type: ignore[attr-defined]
    if y < height and x < width:
        formula(y, x, *arguments)


@cache
def compiled(one: Formula) -> Any:
    return cuda.jit(_BINDER.kernel(_pixel, one), fastmath=True, cache=True)


class _Arena:
    """Device arrays for one frame. Allocating or freeing one would stall every stream."""

    def __init__(self) -> None:
        self._free: defaultdict[object, list[Array]] = defaultdict(list)
        self._taken: list[tuple[object, Array]] = []

    def take(self, shape: Shape, dtype: DTypeLike) -> Array:
        free = self._free[key := (shape, np.dtype(dtype))]
        array = free.pop() if free else cuda.device_array(shape, dtype)
        self._taken.append((key, array))
        return array

    def release_all(self) -> None:
        for key, array in self._taken:
            self._free[key].append(array)
        self._taken.clear()


class Cuda:
    name = "cuda"

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._stream = cuda.stream()
        self._arenas = deque([_Arena(), _Arena()])
        self._pinned = Pool(cuda.pinned_array)
        self._uploading: list[NDArray[Any]] = []
        self._returned: defaultdict[Shape, deque[tuple[Array, list[Any]]]] = defaultdict(deque)
        self._events: defaultdict[str, tuple[Any, Any]] = defaultdict(
            lambda: (cuda.event(), cuda.event())
        )
        self._stages: list[str] = []

    @contextmanager
    def frame(self) -> Iterator[None]:
        # A service's frames come on any thread, and recording an event does not give it a context.
        cuda.current_context()
        self._arenas.rotate()
        self._arenas[0].release_all()
        self._stages.clear()
        try:
            yield
            self._stream.synchronize()
        except CudaAPIError as error:
            raise CodecError(f"the GPU has failed: {error}") from None
        self._uploading.clear()
        events = ((name, *self._events[name]) for name in self._stages)
        self.seconds = {name: start.elapsed_time(end) / 1e3 for name, start, end in events}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, end = self._events[name]
        start.record(self._stream)
        yield
        end.record(self._stream)
        self._stages.append(name)

    def constant(self, values: NDArray[Any]) -> Array:
        return cuda.to_device(np.array(values, order="C"))

    def upload(self, pixels: NDArray[Any]) -> Array:
        # Only a copy from pinned memory runs beside the other cameras' work.
        staged = self._pinned.take(pixels.shape, pixels.dtype)
        staged[...] = pixels
        self._uploading.append(staged)
        array = self.empty(pixels.shape, pixels.dtype)
        array.copy_to_device(staged, self._stream)
        return array

    def empty(self, shape: Shape, dtype: DTypeLike = np.uint8) -> Array:
        return self._arenas[0].take(tuple(shape), dtype)

    def lend(self, shape: Shape) -> tuple[Array, Any]:
        returned = self._returned[shape]
        array, last_reads = (
            returned.pop() if returned else (cuda.device_array(shape, np.float32), [])
        )
        for event in last_reads:
            event.wait(self._stream)
        tensor = DeviceTensor(array)
        weakref.finalize(tensor, _take_back, array, tensor.consumers, returned).atexit = False
        return array, tensor

    def run(self, formula: Formula, out: Array, *arguments: Any) -> Array:
        height, width = extent(out)
        grid = (-(-width // BLOCK[0]), -(-height // BLOCK[1]))
        compiled(formula)[grid, BLOCK, self._stream](height, width, (out, *arguments))
        return out

    def run_each(self, formula: Formula, outs: Sequence[Array], pictures: Sequence[Array]) -> None:
        for out, picture in zip(outs, pictures, strict=True):
            self.run(formula, out, picture)

    def download(self, array: Array) -> NDArray[Any]:
        pixels = self._pinned.take(tuple(array.shape), array.dtype)
        array.copy_to_host(pixels, self._stream)
        self._stream.synchronize()
        return read_only(pixels)


def _take_back(array: Array, consumers: set[int], returned: deque[Any]) -> None:
    """A consumer drops a tensor when it has queued its work, which may not have run yet."""
    events = [cuda.event() for _ in consumers]
    for event, stream in zip(events, consumers, strict=True):
        event.record(cuda.external_stream(stream))
    returned.append((array, events))
