"""One picture of the replayed drive: the camera, its labels, and the detections from above."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop import Calibration, Sample
from sensorloop.bridges.simulators.traffic import TRUTH
from sensorloop.formats.osi_world import boxes_of, detected
from sensorloop.geometry import Floats, Pose
from sensorloop_cli.demo.stages import SENSORS

PANEL = (720, 405)
PIXELS_A_METRE = 8
HOST_AT = (420, 150)
HOST_OUTLINE = np.array([(-0.9, -0.9, 0), (3.7, -0.9, 0), (3.7, 0.9, 0), (-0.9, 0.9, 0)])
# As BGR.
DARK, VIEW, POINTS, WHITE = (28, 24, 22), (52, 44, 38), (150, 130, 90), (240, 240, 240)
MOVING, STATIONARY = (80, 220, 120), (60, 190, 250)


def draw(last: Mapping[str, Sample]) -> NDArray[Any]:
    panels = [
        _titled(cv2.resize(_in_colour(last[name].array()), PANEL, interpolation=sampling), title)
        for name, title, sampling in (
            ("front/image/encoded", "front camera, H.264", cv2.INTER_AREA),
            ("front/labels/encoded", "labels, exact", cv2.INTER_NEAREST),
        )
    ]
    return np.vstack([np.hstack(panels), _titled(_from_above(last), "OSI detections and lidar")])


def _in_colour(picture: NDArray[Any]) -> NDArray[Any]:
    """Grey labels are small ids, which have to be spread out to be told apart."""
    if picture.ndim == 3:
        return picture
    spread = cv2.convertScaleAbs(
        picture.astype(np.float32), alpha=255 / max(float(picture.max()), 1)
    )
    return cv2.cvtColor(spread, cv2.COLOR_GRAY2BGR)


def _from_above(last: Mapping[str, Sample]) -> NDArray[Any]:
    canvas = np.full((2 * HOST_AT[1], 2 * PANEL[0], 3), DARK, np.uint8)
    detections: list[Any] = []
    for sensor in SENSORS:
        sample = last[f"{TRUTH}/{sensor['name']}"]
        mount = _mount(sample)
        angles = np.radians(np.linspace(-0.5, 0.5, 32) * sensor["fov_deg"][0])
        rim = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1) * sensor["range"]
        cv2.fillPoly(canvas, [_pixels(np.vstack([rim, (0, 0, 0)]), mount)], VIEW, cv2.LINE_AA)
        for field, colour in ("moving_object", MOVING), ("stationary_object", STATIONARY):
            boxes = boxes_of(detected(bytes(sample.payload), field))
            detections += [(_pixels(corners, mount), colour) for corners in boxes.corners()]
    sweep = last["lidar"].array()
    points = _pixels(np.stack([sweep[axis] for axis in "xyz"], axis=1), _mount(last["lidar"]))
    x, y = points[((points >= 0) & (points < canvas.shape[1::-1])).all(axis=1)].T
    canvas[y, x] = POINTS
    for corners, colour in detections:
        cv2.polylines(canvas, [cv2.convexHull(corners)], True, colour, 2, cv2.LINE_AA)
    cv2.fillPoly(canvas, [_pixels(HOST_OUTLINE, Pose(np.zeros(3), np.eye(3)))], WHITE)
    return canvas


def _mount(sample: Sample) -> Pose:
    calibration = sample.info.calibration or Calibration((0, 0, 0), (0, 0, 0))
    return Pose.mounted(calibration.position, calibration.orientation_deg)


def _pixels(points: Floats, mount: Pose) -> NDArray[np.int32]:
    """Forward is to the right."""
    on_vehicle = points @ mount.rotation.T + mount.position
    pixels: NDArray[np.int32] = np.rint(
        HOST_AT + on_vehicle[:, :2] * (1, -1) * PIXELS_A_METRE
    ).astype(np.int32)
    return pixels


def _titled(panel: NDArray[Any], title: str) -> NDArray[Any]:
    panel[:30] //= 3
    return cv2.putText(panel, title, (10, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.6, WHITE, 1, cv2.LINE_AA)
