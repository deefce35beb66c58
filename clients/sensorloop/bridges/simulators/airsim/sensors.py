"""AirSim's IMU, GPS and lidar in our records. Its bodies are forward, right, down; ours FLU."""

import math
from typing import Any

import numpy as np

from sensorloop import layouts
from sensorloop.bridges.simulators.airsim.rpc import numbers, struct
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.channel import Channel
from sensorloop.geometry import Pose, quaternion_to_angles, rotation_of

POINT = np.dtype([(axis, "<f4") for axis in "xyz"])
"""AirSim's lidar measures no intensity."""
FIX_2D = 2

_TO_FLU = np.array([1, -1, -1], np.float32)


def imu(channel: Channel, answer: Any) -> Reading:
    data = struct("imu", answer)
    vectors = [
        numbers("vector", data[name]) for name in ("linear_acceleration", "angular_velocity")
    ]
    values = np.array(vectors, np.float32) * _TO_FLU
    valid = bool(np.isfinite(values).all())
    return Reading(channel, data["time_stamp"], values.tobytes(), valid=valid)


def gnss(channel: Channel, answer: Any) -> Reading:
    data = struct("gps", answer)
    report = struct("gnss", data["gnss"])
    north, east, _ = numbers("vector", report["velocity"])
    course = math.degrees(math.atan2(east, north)) % 360
    fix = *numbers("geo_point", report["geo_point"]), math.hypot(north, east), course
    # AirSim has two flags, and they can disagree.
    valid = data["is_valid"] and report["fix_type"] >= FIX_2D and all(map(math.isfinite, fix))
    return Reading(channel, data["time_stamp"], np.array([fix], layouts.GNSS), valid=bool(valid))


def lidar(channel: Channel, answer: Any, sensor_frame: bool) -> Reading:
    """`sensor_frame` is for a lidar whose DataFrame is SensorLocalFrame."""
    data = struct("lidar", answer)
    # An empty cloud comes as a single zero, and Cosys-AirSim gives zeros for each ray that misses.
    flat = np.asarray(data["point_cloud"], np.float32).ravel()
    points: Any = flat[: len(flat) // 3 * 3].reshape(-1, 3)
    if "groundtruth" in data:
        points = points[points.any(axis=1)]
    elif not sensor_frame and len(points):
        pose = struct("pose", data["pose"])
        w, x, y, z = numbers("quaternion", pose["orientation"])
        turn = rotation_of(quaternion_to_angles(w=w, x=x, y=y, z=z))
        points = Pose(np.array(numbers("vector", pose["position"])), turn).to_local(points)
    return Reading(channel, data["time_stamp"], (points * _TO_FLU).astype("<f4").tobytes())
