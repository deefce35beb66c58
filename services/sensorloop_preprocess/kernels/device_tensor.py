"""Handing a tensor on a GPU to PyTorch, CuPy, JAX and their like, without a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop_preprocess.kernels.pixels import Array

# DLPack's numbers for streams. The first is also CUDA's own handle for it.
_LEGACY_DEFAULT_STREAM, _NO_STREAM = 1, -1


class DeviceTensor:
    """For `from_dlpack`. It is complete, and intact for as long as anything refers to it."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype)
        self.consumers: set[int] = set()
        """The CUDA streams that it has been handed to."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dict(self._array.__cuda_array_interface__)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != _NO_STREAM:
            self.consumers.add(stream or _LEGACY_DEFAULT_STREAM)
        return self._view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return tuple(self._view().__dlpack_device__())

    def to_host(self) -> NDArray[np.float32]:
        return np.asarray(self._array.copy_to_host())

    def _view(self) -> Any:
        """Numba's arrays have no DLPack. This does, and it and its capsules refer to us."""
        from cuda.core.utils import StridedMemoryView

        return StridedMemoryView.from_cuda_array_interface(self, stream_ptr=_NO_STREAM)
