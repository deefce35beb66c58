"""SUMO's vehicles as OSI, field by field, as a bridge is usually written."""

import math
from typing import Any

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop.bridges.simulators.sumo.library import libsumo


class PlainTruth:
    """What does not change is read once, and the message is used again."""

    def __init__(self, first: GroundTruth) -> None:
        self.truth = GroundTruth(moving_object=first.moving_object)
        self._lanes = {name: number for number, name in enumerate(libsumo.lane.getIDList())}
        self._things: list[tuple[str, Any, Any, float, float]] = [
            (
                thing.source_reference[0].identifier[0],
                thing.base,
                thing.moving_object_classification.assigned_lane_id[0],
                thing.base.dimension.length / 2,
                thing.base.dimension.height / 2,
            )
            for thing in self.truth.moving_object
        ]

    def frame(self, seconds: float, road: bytes) -> bytes:
        cars = libsumo.vehicle
        for name, base, lane, half, up in self._things:
            x, y, z = cars.getPosition3D(name)
            yaw = math.remainder(math.radians(90 - cars.getAngle(name)), math.tau)
            climb, speed = math.radians(cars.getSlope(name)), cars.getSpeed(name)
            cos, sin, level, rise = math.cos(yaw), math.sin(yaw), math.cos(climb), math.sin(climb)
            place, facing, v, a = base.position, base.orientation, base.velocity, base.acceleration
            back, gain = half * level + up * rise, cars.getAcceleration(name)
            place.x, place.y, place.z = x - back * cos, y - back * sin, z - half * rise + up * level
            turning = math.remainder(yaw - facing.yaw, math.tau) / seconds
            facing.yaw, facing.pitch, base.orientation_rate.yaw = yaw, -climb, turning
            v.x, v.y, v.z = vx, vy, _ = speed * level * cos, speed * level * sin, speed * rise
            a.x, a.y = gain * level * cos - vy * turning, gain * level * sin + vx * turning
            a.z, lane.value = gain * rise, self._lanes[cars.getLaneID(name)]
        return bytes(self.truth.SerializeToString()) + road
