"""What stages ask of a CPU or a GPU."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sensorloop_preprocess.kernels.pixels import Array

Formula = Callable[..., None]
Shape = tuple[int, ...]

# Of each size. HDR fusion of eight exposures has the most.
_MAX_SPARE = 32


class Processor(Protocol):
    """Works for one camera, and on one thread at a time."""

    name: str
    seconds: dict[str, float]
    """What each stage of the last frame took."""

    def frame(self) -> AbstractContextManager[None]:
        """Around all work on one frame. At its end, that work is done."""

    def stage(self, name: str) -> AbstractContextManager[None]: ...

    def constant(self, values: NDArray[Any]) -> Array:
        """A table that lasts."""

    def upload(self, pixels: NDArray[Any]) -> Array:
        """For use in this frame."""

    def empty(self, shape: Shape, dtype: DTypeLike = np.uint8) -> Array:
        """It lasts until the end of the next frame."""

    def lend(self, shape: Shape) -> tuple[Array, Any]:
        """float32 to fill, and what to hand over for it: that has DLPack, and lasts."""

    def run(self, formula: Formula, out: Array, *arguments: Any) -> Array:
        """Computes each pixel of `out`, and returns that."""

    def run_each(self, formula: Formula, outs: Sequence[Array], pictures: Sequence[Array]) -> None:
        """The same for several pictures, in any order."""

    def download(self, array: Array) -> NDArray[Any]:
        """Waits for it. The result lasts, and is read-only."""


def extent(out: Array) -> Shape:
    """The height and width of a picture, or of planes."""
    return tuple(out.shape[2:] if out.ndim == 4 else out.shape[:2])


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


class Pool:
    """Host memory that is used again once no array refers to it. Fresh pages cost a millisecond."""

    def __init__(self, allocate: Callable[[int, DTypeLike], NDArray[Any]]) -> None:
        self._allocate = allocate
        self._spare: defaultdict[int, deque[NDArray[Any]]] = defaultdict(
            lambda: deque(maxlen=_MAX_SPARE)
        )

    def take(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        spare = self._spare[size]
        memory = spare.pop() if spare else self._allocate(size, np.uint8)
        # Made from a memoryview, this is the base of every view that is ever taken of it.
        flat = np.frombuffer(memory.data, dtype)
        weakref.finalize(flat, spare.append, memory)
        return flat.reshape(shape)
