"""The ideal sensor: every object within its range and field of view, exactly, in its own frame."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from osi3.osi_detectedobject_pb2 import DetectedItemHeader
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_world import OSI_VERSION, World, angles, vector
from sensorloop.geometry import Boxes, Floats, Pose, angles_of, angular_velocity
from sensorloop_osi.rig import Sensor


class IdealSensor:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._mount = Pose.mounted(sensor.position, sensor.orientation_deg)
        # When each object that is in view came into it, by whether it moves and its id.
        self._seen_since: dict[tuple[bool, int], int] = {}

    def sense(self, world: World) -> SensorData:
        data = self._blank(world.time_ns)
        pose = world.vehicle_frame().then(self._mount)
        before, self._seen_since = self._seen_since, {}

        def report(detected: Any, truth: Any, place: Floats, turn: Floats, moving: bool) -> None:
            key = moving, truth.id.value
            since = self._seen_since[key] = min(before.get(key, world.time_ns), world.time_ns)
            header = detected.header
            header.tracking_id.value = header.ground_truth_id.add().value = truth.id.value
            header.sensor_id.add(value=self._sensor.id)
            header.existence_probability, header.age = 1.0, (world.time_ns - since) / 1e9
            header.measurement_state = DetectedItemHeader.MEASUREMENT_STATE_MEASURED
            base = detected.base
            base.dimension.CopyFrom(truth.base.dimension)
            base.base_polygon.extend(truth.base.base_polygon)
            base.position.x, base.position.y, base.position.z = place
            base.orientation.roll, base.orientation.pitch, base.orientation.yaw = turn

        host = world.host.base
        spin = angular_velocity(angles(host.orientation), angles(host.orientation_rate))
        for index, place, turn in self._in_view(world.moving_boxes.seen_from(pose)):
            vehicle, detected = world.moving[index], data.moving_object.add()
            report(detected, vehicle, place, turn, moving=True)
            candidate = detected.candidate.add(probability=1.0, type=vehicle.type)
            if vehicle.HasField("vehicle_classification"):
                candidate.vehicle_classification.CopyFrom(vehicle.vehicle_classification)
            if vehicle.base.HasField("velocity") and host.HasField("velocity"):
                # OSI's velocity is the rate at which the position changes, and this frame turns.
                lever = world.moving_boxes.centres[index] - vector(host.position)
                relative = (
                    vector(vehicle.base.velocity) - vector(host.velocity) - np.cross(spin, lever)
                )
                velocity = detected.base.velocity
                velocity.x, velocity.y, velocity.z = relative @ pose.rotation
        for index, place, turn in self._in_view(world.stationary_boxes.seen_from(pose)):
            thing, found = world.stationary[index], data.stationary_object.add()
            report(found, thing, place, turn, moving=False)
            found.candidate.add(probability=1.0, classification=thing.classification)
        return data

    def _blank(self, time_ns: int) -> SensorData:
        data = SensorData(version=OSI_VERSION)
        data.sensor_id.value = self._sensor.id
        for stamp in data.timestamp, data.last_measurement_time:
            stamp.seconds, stamp.nanos = divmod(time_ns, 10**9)
        place, turn = data.mounting_position.position, data.mounting_position.orientation
        place.x, place.y, place.z = self._sensor.position
        turn.roll, turn.pitch, turn.yaw = np.radians(self._sensor.orientation_deg)
        return data

    def _in_view(self, boxes: Boxes) -> Iterator[tuple[int, Floats, Floats]]:
        """The boxes with their centre, a corner or their nearest point in view, and their poses."""
        points = [boxes.corners(), boxes.centres[:, None], boxes.nearest_points()[:, None]]
        x, y, z = np.moveaxis(np.concatenate(points, axis=1), -1, 0)
        flat = np.hypot(x, y)
        horizontal, vertical = np.radians(self._sensor.fov_deg) / 2
        inside = np.hypot(flat, z) <= self._sensor.range
        inside &= (np.abs(np.arctan2(y, x)) <= horizontal) & (
            np.abs(np.arctan2(z, flat)) <= vertical
        )
        seen = np.flatnonzero(inside.any(axis=1))
        return zip(
            seen.tolist(), boxes.centres[seen], angles_of(boxes.rotations[seen]), strict=True
        )
