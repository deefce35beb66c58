"""Pictures as the cameras' channels hold them."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.bridges.simulators.feed import PLACEHOLDER
from sensorloop.bridges.simulators.metadrive.presets import Camera
from sensorloop.channel import Calibration, Channel

# BT.601 at limited range: U and V from B, G, R and 1.
_CHROMA = np.array([[0.439216, -0.290993, -0.148223, 128], [-0.071427, -0.367788, 0.439216, 128]])


def channel_of(camera: Camera, rate_hz: int, placeholder: bool) -> Channel:
    lens = camera.focal, camera.focal, (camera.width - 1) / 2, (camera.height - 1) / 2
    nv12 = camera.encoding == "nv12"
    return Channel(
        f"{camera.name}/image",
        camera.encoding,
        width=camera.width,
        height=camera.height,
        rate_hz=rate_hz,
        color_matrix="bt601" if nv12 else "",
        color_range="limited" if nv12 else "",
        calibration=Calibration(camera.position, (0, 0, 0), lens),
        metadata=PLACEHOLDER if placeholder else {},
    )


def bgr_to_nv12(picture: NDArray[Any]) -> NDArray[Any]:
    """(H, W, 3) uint8 to (H * 3/2, W): BT.601 at limited range, chroma averaged over 2x2."""
    height, width = picture.shape[:2]
    # OpenCV's own chroma is that of each block's top left pixel.
    planes = cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420)
    half = cv2.resize(picture, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    planes[height:] = cv2.transform(half, _CHROMA).reshape(-1, width)
    return planes


def placeholder(camera: Camera, time_ns: int) -> NDArray[Any]:
    """Grey BGR that says what it is."""
    picture = np.full((camera.height, camera.width, 3), 96, np.uint8)
    text, size = f"placeholder  {time_ns / 1e9:.2f} s", camera.width / 600
    place = camera.width // 8, camera.height // 2
    cv2.putText(picture, text, place, cv2.FONT_HERSHEY_SIMPLEX, size, (255, 255, 255), 2)
    return picture
