"""Frames that are already on a GPU: CuPy arrays, PyTorch tensors, and their like."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop_encoder.nvenc import NoNvenc
from sensorloop_encoder.video import VideoFormat


def is_on_device(frame: object) -> bool:
    return hasattr(frame, "__cuda_array_interface__")


class DeviceFrame:
    """An array with `__cuda_array_interface__` and DLPack, whose writing has finished.

    It has the camera's shape. A bgr8 camera's may instead be (3, H, W): the planes G, B and R.
    """

    def __init__(self, array: Any, camera: Channel) -> None:
        self._array, self._camera = array, camera
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        self._planar = camera.encoding == "bgr8" and shape != camera.pixel_shape
        expected = (3, camera.height, camera.width) if self._planar else camera.pixel_shape
        if (shape, dtype) != (expected, camera.pixel_dtype):
            raise InvalidError(
                f"{camera.name}: a frame is {camera.pixel_dtype} of shape {camera.pixel_shape}, "
                f"not {dtype} of shape {shape}"
            )
        self.gpu: int = array.__dlpack_device__()[1]
        self._address: int = interface["data"][0]
        packed = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self.strides = tuple(interface.get("strides") or packed)

    def to_host(self) -> NDArray[Any]:
        pixels = np.from_dlpack(self._array, device="cpu")
        return np.dstack([pixels[1], pixels[0], pixels[2]]) if self._planar else pixels

    def format_for(self, video: VideoFormat) -> VideoFormat:
        """How NVENC can read this memory as it lies; raises if it cannot."""
        camera, strides = self._camera, self.strides
        if (video.width, video.height) == (camera.width, camera.height) and min(strides) > 0:
            if video.layout == "NV12" and strides[1] == 1:
                return video
            if video.layout == "YUV420" and camera.encoding == "bgra8" and strides[1:] == (4, 1):
                return replace(video, layout="ARGB")
            if video.layout == "YUV444" and self._planar and strides[2] == 1:
                return video
        raise NoNvenc("unsupported", f"NVENC cannot read {camera.name} as it lies on the device")

    def planes(self, video: VideoFormat) -> Any:
        """What PyNvVideoCodec takes for a frame on the device."""
        height, width, row = video.height, video.width, self.strides[self._planar]

        def plane(offset: int, rows: int, columns: int, components: int) -> object:
            interface = {
                "shape": (rows, columns, components),
                "strides": (row, components, 1),
                "data": (self._address + offset, False),
                "typestr": "|u1",
                "version": 3,
            }
            return SimpleNamespace(__cuda_array_interface__=interface)

        planes: object = plane(0, height, width, 4)
        if video.layout == "NV12":
            planes = [plane(0, height, width, 1), plane(row * height, height // 2, width // 2, 2)]
        elif video.layout == "YUV444":
            planes = [plane(n * self.strides[0], height, width, 1) for n in range(3)]
        return SimpleNamespace(cuda=lambda: planes)
