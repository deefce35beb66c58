"""The sets of sensors that the bridge to MetaDrive has, and how the host is steered."""

import math
from typing import NamedTuple

import numpy as np

CONTROL = np.dtype([("steering", "<f4"), ("pedal", "<f4")])
"""From -1 to 1: right to left, and full brake to full throttle."""


class Camera(NamedTuple):
    name: str
    width: int
    height: int
    fov_deg: float
    """From side to side."""
    encoding: str = "bgr8"
    """Or nv12."""
    position: tuple[float, float, float] = (1.9, 0.0, 1.0)
    """From the centre of the rear axle. It looks straight ahead."""

    @property
    def focal(self) -> float:
        return self.width / 2 / math.tan(math.radians(self.fov_deg) / 2)


class Sensors(NamedTuple):
    cameras: tuple[Camera, ...] = ()
    frame_hz: int = 20
    """Of the cameras and of the ground truth."""
    imu_hz: int = 100
    gnss_hz: int = 10

    @property
    def physics_hz(self) -> int:
        """Each sensor measures at a step of the physics, so none needs to repeat a value."""
        return math.lcm(self.frame_hz, self.imu_hz, self.gnss_hz)


def _narrow_and_wide(width: int, height: int, encoding: str) -> tuple[Camera, ...]:
    return Camera("narrow", width, height, 40, encoding), Camera(
        "wide", width, height, 120, encoding
    )


PRESETS = {
    "state": Sensors(),
    "cameras": Sensors(_narrow_and_wide(960, 540, "bgr8")),
    "openpilot": Sensors(_narrow_and_wide(1928, 1208, "nv12"), imu_hz=104),
}
