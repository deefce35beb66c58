"""The pictures in ROS's and Foxglove's messages, and ROS's camera calibration."""

import re
from typing import Any

import numpy as np

from sensorloop.channel import Calibration, Tensor
from sensorloop.encodings import PIXEL_FORMATS
from sensorloop.errors import InvalidError
from sensorloop.media.decode import Native
from sensorloop.messages.native import Wrapping

DISTORTION_MODELS = {
    "plumb_bob": "brown-conrady",
    "rational_polynomial": "rational",
    "equidistant": "fisheye",
}

_SAME = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8", "16uc1": "mono16", "32fc1": "mono32f"}
# What OpenCV converts: the bytes of a pixel, our format, and the conversions there and back.
_UYVY = 2, "bgr8", "YUV2BGR_UYVY", "BGR2YUV_UYVY"
_YUYV = 2, "bgr8", "YUV2BGR_YUY2", "BGR2YUV_YUY2"
_CONVERTED = {
    "rgba8": (4, "bgra8", "RGBA2BGRA", "BGRA2RGBA"),
    **dict.fromkeys(("yuv422", "uyvy"), _UYVY),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), _YUYV),
}
# No picture of ours holds these, so they become tensors. Colour is in BGR order, as everywhere.
_DEEP_COLOUR = {"bgr16": (3, 1), "bgra16": (4, 1), "rgb16": (3, -1), "rgba16": (4, -1)}
_MATRIX = re.compile(r"(8|16|32|64)([usf])c(\d{0,3})")
_STILLS = {b"\xff\xd8\xff": "jpeg", b"\x89PN": "png"}
# Before its PNG, compressedDepth has a format, and two floats that quantise inverse depth.
_DEPTH_HEADER_BYTES = 12


class Image(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        name, data = message.encoding.lower(), np.frombuffer(message.data, np.uint8)
        order: Any = "big" if getattr(message, "is_bigendian", False) else "little"
        layout = {"width": message.width, "height": message.height, "byte_order": order}
        if (ours := _SAME.get(name, name)) in PIXEL_FORMATS:
            rows = int(message.height * PIXEL_FORMATS[ours].rows)
            return self._native(data, ours, stride=_step(message, rows), **layout)
        if name in _CONVERTED:
            size, ours, there, _ = _CONVERTED[name]
            pixels = _converted(_pixels(message, np.dtype(np.uint8), size), there)
            return self._native(pixels, ours, **layout)
        if name in _DEEP_COLOUR:
            (count, direction), kind = _DEEP_COLOUR[name], "u2"
        elif found := _MATRIX.fullmatch(name):
            count, direction = int(found[3] or 1), 0
            kind = f"{found[2].replace('s', 'i')}{int(found[1]) // 8}"
        else:
            raise ValueError(f"the image encoding {message.encoding!r:.60} is not supported")
        pixels = _pixels(message, np.dtype(kind).newbyteorder(order), count)
        if direction:
            pixels = pixels[..., :3][..., ::direction]
        pixels = np.ascontiguousarray(pixels[..., 0] if count == 1 else pixels, kind)
        tensor = Tensor(pixels.dtype.name, pixels.shape)
        return self._native(pixels.reshape(-1).view(np.uint8), "tensor", tensor=tensor)

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        data = np.frombuffer(content, np.uint8)
        if not (conversion := _CONVERTED.get(message.encoding.lower())):
            return {"data": data}
        data = _converted(data.reshape(message.height, message.width, -1), conversion[3])
        return {"data": data, "step": len(data) // message.height}


class CompressedImage(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        from sensorloop.media.decode import decode_still

        header, data = _split(message)
        # The format's text is free, and often wrong.
        if not (encoding := _STILLS.get(data[:3].tobytes())):
            raise ValueError(f"a picture of the format {message.format!r:.60} is no JPEG or PNG")
        if not (len(header) and message.format.startswith("32FC1")):
            return self._native(data, encoding)
        if (inverse := decode_still(data.data)) is None or inverse.ndim != 2:
            raise ValueError("the payload is no depth picture")
        _, scale, offset = header.view("<f4")
        with np.errstate(all="ignore"):
            depth = np.where(inverse, scale / (inverse - offset), np.nan).astype("<f4")
        height, width = depth.shape
        return self._native(depth.tobytes(), "mono32f", width=width, height=height)

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        header, _ = _split(message)
        if len(header) and message.format.startswith("32FC1"):
            raise InvalidError("inverse depth in compressedDepth cannot be altered")
        return {"data": np.concatenate([header, np.frombuffer(content, np.uint8)])}


def calibration_in(camera_info: Any) -> tuple[Calibration, int, int]:
    """The lens in a sensor_msgs/CameraInfo, with the width and height that it was measured at."""
    ros2 = hasattr(camera_info, "k")
    matrix, distortion = (getattr(camera_info, n.lower() if ros2 else n).tolist() for n in "KD")
    model = camera_info.distortion_model
    if not matrix[0]:
        raise InvalidError("the CameraInfo is that of a camera that has not been calibrated")
    if any(distortion) and model not in DISTORTION_MODELS:
        raise InvalidError(f"the CameraInfo has the unknown distortion model {model!r:.60}")
    lens = Calibration(intrinsics=tuple(matrix[n] for n in (0, 4, 2, 5)))
    # With all coefficients zero, only a fisheye is no pinhole.
    if any(distortion) or model == "equidistant":
        lens = lens._replace(
            distortion_model=DISTORTION_MODELS[model], distortion=tuple(distortion)
        )
    return lens, camera_info.width, camera_info.height


def _step(message: Any, rows: int) -> int:
    """Drivers get `step` wrong often enough, and the size of the data settles it."""
    if not rows or len(message.data) % rows:
        size = f"{message.width}x{message.height}"
        raise ValueError(f"{len(message.data)} bytes are no {size} {message.encoding!s:.60} image")
    return len(message.data) // rows


def _pixels(message: Any, dtype: np.dtype[Any], count: int) -> Any:
    step, shape = _step(message, message.height), (message.height, message.width, count)
    rows = np.frombuffer(message.data, np.uint8).reshape(-1, step)
    return rows[:, : message.width * count * dtype.itemsize].view(dtype).reshape(shape)


def _converted(pixels: Any, conversion: str) -> Any:
    import cv2

    try:
        return cv2.cvtColor(pixels, getattr(cv2, f"COLOR_{conversion}")).reshape(-1)
    except cv2.error:
        raise ValueError(f"no such image has the size {pixels.shape[1]}x{len(pixels)}") from None


def _split(message: Any) -> tuple[Any, Any]:
    data = np.frombuffer(message.data, np.uint8)
    start = _DEPTH_HEADER_BYTES if "compressedDepth" in message.format else 0
    return data[:start], data[start:]
