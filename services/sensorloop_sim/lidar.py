"""A spinning lidar on the roof, with each sweep taken in one instant."""

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration
from sensorloop.geometry import Pose
from sensorloop.layouts import POINT
from sensorloop_sim.scene import Scene, cast_at_box, cast_at_ground

CALIBRATION = Calibration(position=(1.3, 0.0, 1.6), orientation_deg=(0.0, 0.0, 0.0))
ELEVATIONS_DEG = np.linspace(-20, 4, 32)
AZIMUTHS = 512
RANGE = 100.0
GROUND_INTENSITY, OBJECT_INTENSITY = 0.2, 0.8


class Lidar:
    def __init__(self) -> None:
        self._mount = Pose.mounted(CALIBRATION.position, CALIBRATION.orientation_deg)
        up, around = np.meshgrid(
            np.radians(ELEVATIONS_DEG), np.arange(AZIMUTHS) * 2 * np.pi / AZIMUTHS
        )
        rays = np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)
        self._rays = np.stack(rays).reshape(3, -1).astype(np.float32)

    def sweep(self, scene: Scene) -> NDArray[np.void]:
        ground = cast_at_ground(self._rays, self._mount, scene.ground_z)
        reach = ground.copy()
        boxes = scene.boxes.seen_from(self._mount)
        for index in np.flatnonzero(np.linalg.norm(boxes.nearest_points(), axis=1) < RANGE):
            np.minimum(
                reach, cast_at_box(self._rays, *(part[index] for part in boxes))[0], out=reach
            )
        hit = reach < RANGE
        points = np.empty(np.count_nonzero(hit), POINT)
        points["x"], points["y"], points["z"] = self._rays[:, hit] * reach[hit]
        points["intensity"] = np.where(reach[hit] < ground[hit], OBJECT_INTENSITY, GROUND_INTENSITY)
        return points
