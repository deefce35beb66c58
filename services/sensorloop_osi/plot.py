"""A frame from above, with the sensors' fields of view, what is hidden and what is detected."""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.formats.osi_world import boxes_of, columns, detected
from sensorloop.geometry import Boxes, Floats, Pose, rotation_of
from sensorloop_osi.pairing import Pair
from sensorloop_osi.sighting import MOVING, Scene, Sighting

WIDTH, HEIGHT = 1280, 720
MARGIN = 40
# Without a radius, the picture holds the fields of view up to this far, in m.
MAX_RADIUS = 250.0

# As BGR.
BACKGROUND, VIEW, RIM, LINE = (28, 24, 22), (54, 45, 38), (120, 100, 80), (105, 105, 105)
HOST, VISIBLE, HIDDEN, OUTSIDE = (245, 245, 245), (235, 180, 90), (80, 80, 235), (125, 125, 125)
DETECTED = (110, 235, 110)
LEGEND = {"host": HOST, "visible": VISIBLE, "hidden": HIDDEN, "out of view": OUTSIDE}

_SUBPIXEL_BITS = 4
_FOOTPRINT = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


class Plot:
    """The host stands still and drives to the right. The first frame sets the scale."""

    def __init__(self, radius: float | None = None) -> None:
        self._radius = radius
        self._middle, self._scale = np.zeros(2), 0.0
        self._frame = Pose(np.zeros(3), np.eye(3))
        self._canvas = np.empty((0, 0, 3), np.uint8)

    def draw(self, scene: Scene, pairs: Sequence[Pair]) -> NDArray[np.uint8]:
        """`pairs` has each sensor's latest measurement, which may be of an earlier frame."""
        world = scene.world
        yaw = world.moving["yaw"][world.host]
        self._frame = Pose(world.vehicle_frame().position, rotation_of((0, 0, yaw)))
        self._canvas = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        cv2.rectangle(self._canvas, (0, 0), (WIDTH, HEIGHT), BACKGROUND, cv2.FILLED)
        sightings = [Sighting(scene, pair.sighting.viewpoint) for pair in pairs]
        fans = [_fan(sighting) for sighting in sightings]
        if not self._scale:
            self._fit(fans)
        for fan in self._pixels(np.array(fans)):
            cv2.fillPoly(self._canvas, [fan], VIEW, cv2.LINE_AA, _SUBPIXEL_BITS)
        self._outline(self._pixels(np.array(fans)), RIM)
        points = world.static["lane_boundary"].parts
        breaks = np.flatnonzero(np.diff(points["parent"])) + 1
        lines = np.split(self._pixels(columns(points, "x y z")), breaks) if len(points) else []
        self._outline(lines, LINE, closed=False)
        self._draw_things(scene, sightings)
        for pair in pairs:
            pose = _pose(pair.sighting)
            for field in MOVING, "stationary_object":
                corners = _footprints(boxes_of(detected(pair.data, field)), 3 / self._scale)
                self._outline(self._pixels(corners @ pose.rotation.T + pose.position), DETECTED)
        self._annotate(world.time_ns)
        return self._canvas

    def _fit(self, fans: list[Floats]) -> None:
        radius = self._radius or MAX_RADIUS
        points = np.clip(self._frame.to_local(np.vstack(fans))[:, :2], -radius, radius)
        if self._radius:
            points = np.array([(-radius, 0), (radius, 0)])
        low, high = np.minimum(points.min(axis=0), -5), np.maximum(points.max(axis=0), 5)
        self._middle = (low + high) / 2
        self._scale = float(((np.array([WIDTH, HEIGHT]) - 2 * MARGIN) / (high - low)).min())

    def _draw_things(self, scene: Scene, sightings: list[Sighting]) -> None:
        def any_share(sightings: Iterable[Sighting]) -> Any:
            return np.any([sighting.sights["share"] > 0 for sighting in sightings], axis=0)

        visible = any_share(sightings)
        in_view = any_share(sighting.unhindered() for sighting in sightings)
        solids = np.concatenate([scene.moving.boxes, scene.scenery.solids])
        owners = solids["owner"].astype(np.intp)
        owners[len(scene.moving.boxes) :] += len(scene.moving.boxes)
        boxes = Boxes(solids["centre"], solids["axes"].transpose(0, 2, 1), 2 * solids["half"])
        shapes = self._pixels(_footprints(boxes, 0.5 / self._scale))
        on_canvas = (shapes.max(axis=1) >= 0).all(axis=1)
        on_canvas &= (shapes.min(axis=1) >> _SUBPIXEL_BITS < (WIDTH, HEIGHT)).all(axis=1)
        moves = owners < len(scene.moving.boxes)
        for chosen, colour in (
            (~in_view[owners], OUTSIDE),
            (in_view[owners], HIDDEN),
            (visible[owners], VISIBLE),
            (owners == scene.world.host, HOST),
        ):
            self._outline(shapes[chosen & on_canvas], colour)
            for shape in shapes[chosen & on_canvas & moves]:
                cv2.fillConvexPoly(self._canvas, shape, colour, cv2.LINE_AA, _SUBPIXEL_BITS)

    def _annotate(self, time_ns: int) -> None:
        def write(text: str, x: int, y: int, colour: tuple[int, int, int]) -> int:
            font = cv2.FONT_HERSHEY_SIMPLEX
            cv2.putText(self._canvas, text, (x, y), font, 0.55, colour, 1, cv2.LINE_AA)
            return x + cv2.getTextSize(text, font, 0.55, 1)[0][0] + 24

        self._canvas[:30] //= 3
        x = write(f"{time_ns / 1e9:.2f} s", 12, 21, HOST) + 24
        for name, colour in (LEGEND | {"detected": DETECTED}).items():
            x = write(name, x, 21, colour)
        metres = 10 ** np.floor(np.log10(300 / self._scale))
        end = 12 + round(metres * self._scale)
        cv2.line(self._canvas, (12, HEIGHT - 16), (end, HEIGHT - 16), HOST, 2)
        write(f"{metres:g} m", end + 8, HEIGHT - 11, HOST)

    def _pixels(self, points: Floats) -> NDArray[np.int32]:
        """For points in the world, in sixteenths."""
        ahead = (self._frame.to_local(points)[..., :2] - self._middle) * (1, -1) * self._scale
        pixels = np.clip(np.nan_to_num(ahead + np.array([WIDTH, HEIGHT]) / 2), -3e4, 3e4)
        return np.asarray(np.rint(pixels * (1 << _SUBPIXEL_BITS)), np.int32)

    def _outline(self, shapes: Any, colour: tuple[int, int, int], closed: bool = True) -> None:
        cv2.polylines(self._canvas, list(shapes), closed, colour, 1, cv2.LINE_AA, _SUBPIXEL_BITS)


def _pose(sighting: Sighting) -> Pose:
    return Pose(sighting.poses["centre"][0], sighting.poses["axes"][0].T)


def _fan(sighting: Sighting) -> Floats:
    """The level cut through the field of view, in the world."""
    viewpoint, pose = sighting.viewpoint, _pose(sighting)
    angles = np.linspace(-0.5, 0.5, 90) * viewpoint.horizontal
    rim = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1) * viewpoint.range
    apex = rim[0] if viewpoint.horizontal > 2 * np.pi - 1e-6 else np.zeros(3)
    return np.asarray(np.vstack([apex, rim]) @ pose.rotation.T + pose.position)


def _footprints(boxes: Boxes, margin: float) -> Floats:
    """(N, 4, 3): the level cut through each box's centre, larger by `margin` on each side."""
    local = _FOOTPRINT * (abs(boxes.sizes[:, None, :2]) / 2 + margin)
    return np.asarray(boxes.centres[:, None] + local @ boxes.rotations[:, :, :2].transpose(0, 2, 1))
