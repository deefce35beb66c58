"""IMU, GNSS and CAN: the host's own motion between two frames, each at its own rate."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.formats.osi_world import World, columns
from sensorloop.geometry import Floats, Pose, angles_of
from sensorloop.layouts import CAN, GNSS, IMU

SPEED_ID = 0x100
"""Bytes 0 and 1: speed in 0.01 m/s. Bytes 2 and 3: yaw rate in mrad/s, signed. Little-endian."""

GRAVITY = np.array([0, 0, 9.80665])
EARTH_RADIUS = 6_378_137.0
# The world's x points east from here, and its y north.
ORIGIN_DEG = (48.0, 11.0)
ACCEL_NOISE, GYRO_NOISE, GNSS_NOISE = 0.02, 0.001, 0.3


class State(NamedTuple):
    time_ns: int
    pose: Pose
    velocity: Floats | None

    @classmethod
    def of(cls, world: World) -> "State":
        host = world.moving[world.host]
        velocity = columns(host, "vx vy vz") if host["velocity"] else None
        return cls(world.time_ns, world.vehicle_frame(), velocity)


class Motion:
    """From `before` to the later `after`, at a constant acceleration and turn rate."""

    def __init__(self, before: State, after: State, noise: np.random.Generator) -> None:
        self._before, self._after, self._noise = before, after, noise
        seconds = (after.time_ns - before.time_ns) / 1e9
        mean = (after.pose.position - before.pose.position) / seconds
        self._start_velocity = mean if before.velocity is None else before.velocity
        self.end_velocity = mean if after.velocity is None else after.velocity
        self._acceleration = (self.end_velocity - self._start_velocity) / seconds
        self._turn_rate = angles_of(before.pose.rotation.T @ after.pose.rotation) / seconds

    def ticks(self, rate_hz: int) -> NDArray[np.int64]:
        """The times at which a sensor of that rate measures: after the start, and up to the end."""
        period = 10**9 // rate_hz
        return (
            np.arange(self._before.time_ns // period + 1, self._after.time_ns // period + 1)
            * period
        )

    def imu(self, times_ns: NDArray[np.int64]) -> NDArray[np.void]:
        readings, shape = np.empty(len(times_ns), IMU), (len(times_ns), 3)
        force = (self._acceleration + GRAVITY) @ self._after.pose.rotation
        readings["accel"] = self._noise.normal(force, ACCEL_NOISE, shape)
        readings["gyro"] = self._noise.normal(self._turn_rate, GYRO_NOISE, shape)
        return readings

    def gnss(self, times_ns: NDArray[np.int64]) -> NDArray[np.void]:
        start, end = self._before.pose.position, self._after.pose.position
        east, north, up = self._noise.normal(self._between(start, end, times_ns), GNSS_NOISE).T
        fixes = np.empty(len(times_ns), GNSS)
        parallel = EARTH_RADIUS * np.cos(np.radians(ORIGIN_DEG[0]))
        fixes["latitude"] = ORIGIN_DEG[0] + np.degrees(north / EARTH_RADIUS)
        fixes["longitude"] = ORIGIN_DEG[1] + np.degrees(east / parallel)
        fixes["altitude"], fixes["speed"] = up, self._speeds(times_ns)
        velocities = self._between(self._start_velocity, self.end_velocity, times_ns)
        fixes["course"] = np.degrees(np.arctan2(velocities[:, 0], velocities[:, 1])) % 360
        return fixes

    def can(self, times_ns: NDArray[np.int64]) -> NDArray[np.void]:
        frames = np.zeros(len(times_ns), CAN)
        frames["id"], frames["length"] = SPEED_ID, 4
        signals = np.broadcast_arrays(self._speeds(times_ns) * 100, self._turn_rate[2] * 1000)
        words = np.rint(np.stack(signals, axis=1)).astype(np.int64).astype("<u2")
        frames["data"][:, :4] = words.view(np.uint8)
        return frames

    def _between(self, start: Floats, end: Floats, times_ns: NDArray[np.int64]) -> Floats:
        shares = (times_ns - self._before.time_ns) / (self._after.time_ns - self._before.time_ns)
        return np.asarray(start + shares[:, None] * (end - start))

    def _speeds(self, times_ns: NDArray[np.int64]) -> Floats:
        velocities = self._between(self._start_velocity, self.end_velocity, times_ns)
        return np.asarray(np.linalg.norm(velocities, axis=1))
