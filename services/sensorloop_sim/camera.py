"""A pinhole camera. One ray a pixel decides the scene, the label and the depth image together."""

import math
import random
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Calibration
from sensorloop.geometry import Floats, Pose
from sensorloop_sim.road import Strip
from sensorloop_sim.scene import VIEW_DISTANCE, Label, Scene, cast_at_box, cast_at_ground

NEAR = 0.3
SUBPIXEL_BITS = 4
# As BGR.
PAINTS = {Label.ROAD: (84, 82, 80), Label.MARKING: (235, 235, 235)}
SKY_TOP, SKY_HORIZON, GRASS, HAZE = (215, 150, 90), (240, 225, 205), (62, 120, 84), (150, 170, 160)
# For a box's front or back, its sides and its top.
SHADES = np.array([0.75, 0.55, 1.0])


class Pictures(NamedTuple):
    """(H, W, 3) uint8 BGR twice, and (H, W) float32 m along the optical axis, inf for the sky."""

    scene: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    depth: NDArray[np.float32]


class Camera:
    def __init__(
        self,
        position: tuple[float, float, float],
        yaw_deg: float,
        size: tuple[int, int] = (960, 540),
        fov_deg: float = 70.0,
    ) -> None:
        self.width, self.height = size
        self._focal = self.width / 2 / math.tan(math.radians(fov_deg) / 2)
        self._centre = np.array([self.width - 1, self.height - 1]) / 2
        self.calibration = Calibration(
            position, (0.0, 0.0, yaw_deg), (self._focal, self._focal, *self._centre)
        )
        self._mount = Pose.mounted(position, self.calibration.orientation_deg)
        # x is 1, so the multiple of a ray is the depth.
        rows, columns = np.indices((self.height, self.width))
        y, z = (self._centre[0] - columns) / self._focal, (self._centre[1] - rows) / self._focal
        self._rays = np.stack([np.ones_like(y), y, z]).astype(np.float32)
        self._empty: tuple[float, Pictures] | None = None

    def render(self, scene: Scene, road: list[Strip]) -> Pictures:
        if self._empty is None or self._empty[0] != scene.ground_z:
            self._empty = scene.ground_z, self._empty_world(scene.ground_z)
        pictures = Pictures(*(picture.copy() for picture in self._empty[1]))  # type: ignore[arg-type]
        for strip in road:
            self._paint(pictures, scene, strip)
        boxes = scene.boxes.seen_from(self._mount)
        for index, corners in enumerate(boxes.corners()):
            if not (window := self._window(corners)):
                continue
            box = boxes.centres[index], boxes.rotations[index], boxes.sizes[index]
            reach, faces = cast_at_box(self._rays[:, *window], *box)
            nearer = reach < pictures.depth[window]
            np.copyto(pictures.depth[window], reach, where=nearer)
            label = scene.labels[index]
            _fill(pictures.labels[window], nearer, label.value)
            body = random.Random(scene.ids[index]).choices(range(40, 256), k=3)
            for face, shade in zip(faces, SHADES, strict=True):
                colour = (label.value if label is Label.OBJECT else body) * np.asarray(shade)
                _fill(pictures.scene[window], nearer & (face == reach), colour)
        return pictures

    def _empty_world(self, ground_z: float) -> Pictures:
        depth = cast_at_ground(self._rays, self._mount, ground_z)
        sky = np.isinf(depth)[..., None]
        height = np.clip(self._rays[2] * 3, 0, 1)[..., None]
        distance = np.minimum(depth / VIEW_DISTANCE, 1)[..., None]
        above = height * SKY_TOP + (1 - height) * SKY_HORIZON
        below = distance * HAZE + (1 - distance) * GRASS
        labels = np.where(sky, Label.SKY.value, Label.TERRAIN.value)
        return Pictures(
            np.where(sky, above, below).astype(np.uint8), labels.astype(np.uint8), depth
        )

    def _project(self, points: Floats) -> Floats:
        return np.asarray(self._centre - self._focal * points[..., 1:] / points[..., :1])

    def _window(self, corners: Floats) -> tuple[slice, slice] | None:
        """The pixels that a box can cover."""
        ahead = corners[:, 0] > NEAR
        if not ahead.any():
            return None
        if not ahead.all():
            # It reaches behind the camera: what counts is where it passes the near plane.
            a, b = corners[ahead][:, None], corners[~ahead][None]
            cuts = a + (b - a) * (a[..., :1] - NEAR) / (a[..., :1] - b[..., :1])
            corners = np.concatenate([corners[ahead], cuts.reshape(-1, 3)])
        pixels, size = self._project(corners), (self.width, self.height)
        left, top = np.clip(np.ceil(pixels.min(axis=0)), 0, size).astype(int).tolist()
        right, bottom = np.clip(np.floor(pixels.max(axis=0)) + 1, 0, size).astype(int).tolist()
        return (slice(top, bottom), slice(left, right)) if left < right and top < bottom else None

    def _paint(self, pictures: Pictures, scene: Scene, strip: Strip) -> None:
        edges = scene.frame.to_local(strip.edges)
        edges[..., 2] = scene.ground_z
        edges = self._mount.to_local(edges)
        ahead, aside = edges[..., 0], np.abs(edges[:, 0, 1])
        shown = strip.painted & (ahead.min(axis=1) > NEAR)
        shown &= (ahead[:, 0] < VIEW_DISTANCE) & (aside < VIEW_DISTANCE)
        for start, stop in np.flatnonzero(np.diff(shown, prepend=False, append=False)).reshape(
            -1, 2
        ):
            outline = np.concatenate([edges[start:stop, 0], edges[start:stop, 1][::-1]])
            polygon = [np.rint(self._project(outline) * (1 << SUBPIXEL_BITS)).astype(np.int32)]
            cv2.fillPoly(pictures.labels, polygon, strip.label.value, cv2.LINE_8, SUBPIXEL_BITS)
            cv2.fillPoly(pictures.scene, polygon, PAINTS[strip.label], cv2.LINE_8, SUBPIXEL_BITS)


def _fill(picture: NDArray[np.uint8], mask: NDArray[np.bool_], colour: Any) -> None:
    for component, value in enumerate(colour):
        np.copyto(picture[..., component], np.uint8(value), where=mask)
