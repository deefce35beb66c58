"""The peer: a sensor model as people write one, field by field, with no occlusion.

It does less than ours. It tests only an object's centre, turns only the yaw, has noise only on the
position, and has no ghosts, wrong classes or tracks.
"""

import math
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_messages import OSI_VERSION, TRUTHS
from sensorloop.formats.osi_trace import open_trace, write_trace
from sensorloop.geometry import Floats, Pose
from sensorloop_osi.rig import Sensor, read_rig, sensors_of


class PlainRig:
    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._sensors = [(s, Pose.mounted(s.position, s.orientation_deg)) for s in sensors]
        self._random = random.Random(0)
        self._host_id = 0
        self._stationary: Sequence[Any] = ()

    def sense(self, frame: bytes) -> list[bytes]:
        truth = GroundTruth.FromString(frame)
        if truth.HasField("host_vehicle_id"):
            self._host_id = truth.host_vehicle_id.value
        self._stationary = truth.stationary_object or self._stationary
        host = next(each for each in truth.moving_object if each.id.value == self._host_id)
        return [self._sense(truth, host, *each) for each in self._sensors]

    def _sense(self, truth: GroundTruth, host: Any, sensor: Sensor, mount: Pose) -> bytes:
        data = SensorData(version=OSI_VERSION, timestamp=truth.timestamp)
        data.sensor_id.value = sensor.id
        turn, at, axle = host.base.orientation, host.base.position, host.vehicle_attributes
        body, rear = _rotation(turn.roll, turn.pitch, turn.yaw), axle.bbcenter_to_rear
        lever = body @ (mount.position + (rear.x, rear.y, rear.z))  # noqa: RUF005
        x0, y0, z0 = (lever + (at.x, at.y, at.z)).tolist()  # noqa: RUF005
        (xx, yx, zx), (xy, yy, zy), (xz, yz, zz) = (body @ mount.rotation).tolist()
        heading, own = math.atan2(xy, xx), host.base.velocity
        vx0, vy0, vz0 = own.x, own.y, own.z
        horizontal, vertical = (math.radians(angle) / 2 for angle in sensor.fov_deg)
        along, across = sensor.quality.range_noise, math.radians(sensor.quality.azimuth_noise_deg)
        reach, chance = sensor.range, sensor.quality.detection_probability
        gauss, uniform, host_id = self._random.gauss, self._random.random, self._host_id
        for moves, things in (True, truth.moving_object), (False, self._stationary):
            add = data.moving_object.add if moves else data.stationary_object.add
            for thing in things:
                base = thing.base
                place = base.position
                dx, dy, dz = place.x - x0, place.y - y0, place.z - z0
                x, y = xx * dx + xy * dy + xz * dz, yx * dx + yy * dy + yz * dz
                if (distance := math.hypot(x, y)) > reach:
                    continue
                z, azimuth = zx * dx + zy * dy + zz * dz, math.atan2(y, x)
                if abs(azimuth) > horizontal or abs(math.atan2(z, distance)) > vertical:
                    continue
                if ((number := thing.id.value) == host_id and moves) or uniform() > chance:
                    continue
                seen: Any = add()
                header, out = seen.header, seen.base
                header.tracking_id.value = header.ground_truth_id.add().value = number
                header.existence_probability = chance
                distance, azimuth = gauss(distance, along), gauss(azimuth, across)
                place, error = out.position, seen.base_rmse.position
                place.x, place.y = distance * math.cos(azimuth), distance * math.sin(azimuth)
                place.z, error.x, error.y = z, along, across * distance
                out.orientation.yaw = base.orientation.yaw - heading
                out.dimension.CopyFrom(base.dimension)
                candidate = seen.candidate.add()
                candidate.probability = 1.0
                if moves:
                    candidate.type, speed, relative = thing.type, base.velocity, out.velocity
                    dx, dy, dz = speed.x - vx0, speed.y - vy0, speed.z - vz0
                    relative.x, relative.y = (
                        xx * dx + xy * dy + xz * dz,
                        yx * dx + yy * dy + yz * dz,
                    )
        return data.SerializeToString()


def _rotation(roll: float, pitch: float, yaw: float) -> Floats:
    # For one set of angles, `math` is much quicker than `rotation_of`.
    cr, cp, cy = math.cos(roll), math.cos(pitch), math.cos(yaw)
    sr, sp, sy = math.sin(roll), math.sin(pitch), math.sin(yaw)
    first = cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr
    second = sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr
    return np.array((first, second, (-sp, cp * sr, cp * cr)))


def main(trace: Path, rig: Path, out: Path) -> None:
    sense = PlainRig(sensors_of(read_rig(rig))).sense
    with write_trace(out) as write:
        for frame in open_trace(trace, TRUTHS).read():
            write("front", SensorData, *sense(frame))


if __name__ == "__main__":
    # TRACE --rig RIG -o OUT, as for `sensorloop osi sense`.
    main(*map(Path, sys.argv[1:6:2]))
