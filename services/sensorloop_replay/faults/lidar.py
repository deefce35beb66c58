"""Faults of point clouds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.layouts import point_dtype
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Body, Files, PayloadEffect, number

PEDESTRIAN = (0.4, 0.6, 1.8)
DEFAULT_POINTS, MAX_POINTS = 200, 100_000


class _CloudEffect(PayloadEffect):
    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._dtype = point_dtype(channel)

    def _points(self, buffer: bytearray) -> NDArray[Any]:
        return np.frombuffer(buffer, self._dtype)


class ZZero(_CloudEffect):
    def alter(self, payload: memoryview, key: int, seconds: float) -> memoryview:
        self._points(cloud := bytearray(payload))["z"] = 0
        return memoryview(cloud)


class InsertPoints(_CloudEffect):
    """Adds the side of an upright cylinder that faces the sensor. It casts no shadow."""

    takes = ("position", "size", "velocity", "points")

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        if any(self._dtype[axis].kind != "f" for axis in "xyz"):
            raise InvalidError(f"{channel.name} holds points as integers, of an unknown unit")
        self._body = Body.of(fault, PEDESTRIAN)
        self._count = int(number(fault, "points", 1, MAX_POINTS, DEFAULT_POINTS))

    def alter(self, payload: memoryview, key: int, seconds: float) -> memoryview:
        centre, half = self._body.at(seconds), self._body.size / 2
        across, up = np.random.default_rng(key).uniform(-1, 1, (2, self._count))
        # Rays are evenly spaced across the body, not around it.
        around = np.arctan2(-centre[1] * half[0], -centre[0] * half[1]) + np.arcsin(across)
        size = self._dtype.itemsize
        # Intensity and whatever else a point has are those of one from the cloud.
        middle = len(payload) // size // 2 * size
        cloud = bytearray(payload)
        cloud += bytes(payload[middle : middle + size]).ljust(size, b"\0") * self._count
        added = self._points(cloud)[-self._count :]
        offsets = np.cos(around), np.sin(around), up
        for axis, name in enumerate("xyz"):
            added[name] = centre[axis] + half[axis] * offsets[axis]
        return memoryview(cloud)
