"""Points and boxes, put on a BGR picture."""

from itertools import combinations
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.display.overlay.projection import Projection
from sensorloop.geometry import Boxes, Floats, Pose

Picture = NDArray[np.uint8]
Colour = tuple[int, int, int]

NEAR, FAR = 3.0, 80.0
"""Points go from red to blue between these distances in m, on a logarithmic scale."""
LABELLED = 8
"""So many of the nearest boxes in the picture are given their distance."""

_SHADES = cv2.applyColorMap(np.linspace(235, 20, 256).astype(np.uint8), cv2.COLORMAP_TURBO)
# The corners of a box are numbered in binary, and an edge joins two that differ in one bit.
_EDGES = np.array([(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1])
_SUBPIXEL_BITS = 4
_MAX_PIXEL = 1 << 20


def draw_points(picture: Picture, lens: Projection, pose: Pose, points: Floats) -> None:
    """`pose` is that of their frame within the camera's. Near points cover far ones."""
    with np.errstate(all="ignore"):
        points = (pose.rotation @ points.T).T + pose.position
    places, seen = lens.pixels(points)
    distances = np.linalg.norm(points[seen], axis=1)
    shades = np.interp(np.log(distances), np.log([NEAR, FAR]), [0, 255]).astype(np.uint8)
    order = np.argsort(~shades, kind="stable")
    (width, height), side = lens.size, min(_stroke(picture) + 1, *lens.size)
    corners = np.floor(places[order] + 1 - side / 2).astype(np.intp)
    x, y = np.clip(corners, 0, (width - side, height - side)).T
    dot = (np.arange(side)[:, None] * width + np.arange(side)).ravel()
    pixels, colours = (each.view("V3").reshape(-1) for each in (picture, _SHADES))
    pixels[((y * width + x)[:, None] + dot).ravel()] = colours[shades[order]].repeat(len(dot))


def draw_boxes(
    picture: Picture, lens: Projection, pose: Pose, boxes: Boxes, colour: Colour, labelled: bool
) -> None:
    """With `labelled`, each has its nearest point's distance from the origin of their frame."""
    with np.errstate(all="ignore"):
        corners = boxes.corners() @ pose.rotation.T + pose.position
        distances = np.linalg.norm(boxes.nearest_points(), axis=1)
    curves, edges = lens.curves(*corners[:, _EDGES].reshape(-1, 2, 3).transpose(1, 0, 2))
    owners, stroke = edges // len(_EDGES), _stroke(picture)
    fixed: Any = np.rint(curves.clip(-_MAX_PIXEL, _MAX_PIXEL) * (1 << _SUBPIXEL_BITS))
    lines = list(fixed.astype(np.int32))
    cv2.polylines(picture, lines, False, colour, stroke, cv2.LINE_AA, _SUBPIXEL_BITS)
    # Many radars give a place and no size.
    bare = ~boxes.sizes.any(axis=1)
    for place in np.rint(lens.pixels(corners[bare, 0])[0]).astype(int).tolist():
        cv2.drawMarker(picture, place, colour, cv2.MARKER_DIAMOND, 8 * stroke, stroke, cv2.LINE_AA)
    if labelled:
        inside: Any = ((curves >= 0) & (curves < lens.size)).all(axis=2)
        shown = np.unique(owners[inside.any(axis=1)])
        taken: list[Any] = []
        for box in shown[np.argsort(distances[shown])][:LABELLED]:
            outline = curves[owners == box][inside[owners == box]]
            _label(
                picture, f"{distances[box]:.0f} m", outline[outline[:, 1].argmin()], colour, taken
            )


def _label(picture: Picture, text: str, above: Floats, colour: Colour, taken: list[Any]) -> None:
    """Unless it would cover one of the rectangles that are `taken`."""
    weight = (_stroke(picture) + 1) // 2
    font, scale = cv2.FONT_HERSHEY_SIMPLEX, 0.25 + 0.12 * _stroke(picture)
    size = np.add(cv2.getTextSize(text, font, scale, weight)[0], 4)
    low = np.maximum(np.minimum(above - size * (0.5, 1.1), picture.shape[1::-1] - size), 0)
    if not any((low < end).all() and (low + size > start).all() for start, end in taken):
        taken.append((low, low + size))
        (left, top), (right, bottom) = np.array(taken[-1], int).tolist()
        picture[top:bottom, left:right] //= 4
        cv2.putText(picture, text, (left + 2, bottom - 2), font, scale, colour, weight, cv2.LINE_AA)


def _stroke(picture: Picture) -> int:
    return 1 + int(max(picture.shape[:2])) // 1000
