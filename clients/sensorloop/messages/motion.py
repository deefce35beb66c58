"""The IMU readings and GNSS fixes in ROS's messages."""

import math
import struct
from typing import Any

import numpy as np

from sensorloop.media.decode import Native
from sensorloop.messages.native import Wrapping

ROS_IMU = np.dtype([("accel", "<f8", 3), ("gyro", "<f8", 3), ("orientation", "<f8", 4)])
"""As `layouts.IMU`, and a quaternion as x, y, z, w. What the sensor does not measure is NaN."""
ROS_FIX = np.dtype([(name, "<f8") for name in ("latitude", "longitude", "altitude")])
"""ROS has the altitude above the ellipsoid. Without a fix all are NaN."""

_MEMBERS = ("linear_acceleration", "angular_velocity", "orientation")


class Imu(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        numbers: list[float] = []
        for name in _MEMBERS:
            vector = getattr(message, name)
            numbers += vector if _is_measured(message, name) else [math.nan] * len(vector)
        return self._native(_packed(numbers), "struct", dtype=ROS_IMU)

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        vectors: Any = np.frombuffer(content, ROS_IMU).item()
        return {
            name: getattr(message, name)._replace(**dict(zip("xyzw", vector, strict=False)))
            for name, vector in zip(_MEMBERS, vectors, strict=True)
            if _is_measured(message, name)
        }


class NavSatFix(Wrapping):
    def _unwrap(self, message: Any, time_ns: int) -> Native:
        fixed = message.status.status >= 0
        place = [message.latitude, message.longitude, message.altitude] if fixed else [math.nan] * 3
        return self._native(_packed(place), "struct", dtype=ROS_FIX)


def _is_measured(message: Any, name: str) -> bool:
    return bool(getattr(message, f"{name}_covariance").item(0) != -1)


def _packed(numbers: list[float]) -> bytes:
    try:
        return struct.pack(f"<{len(numbers)}d", *numbers)
    except struct.error:
        raise ValueError("its fields are not the standard ones") from None
