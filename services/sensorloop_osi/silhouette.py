"""One box as a sensor at the origin sees it. These are parts of the visibility kernel.

A ray is (x, y, height) with |x| + |y| = 1. Its *bearing* runs from -2 behind on the right, through
0 ahead, to 2 behind on the left; it rises with the azimuth, and takes no trigonometry.
"""

import math
from typing import Any

import numpy as np

from sensorloop.kernel import inlined_finite

SECTOR = np.dtype(
    [(name, "f8") for name in ("right", "left", "bottom", "top", "near", "far")]
    + [("planes", "f8", (6, 3)), ("box", "u4"), ("owner", "i4"), ("first_bin", "i4")]
    + [("hides", "?"), ("alone", "?"), ("outlined", "?")],
    align=True,
)
"""A box's range of bearings; one across the back has two. `alone`: its owner has no other."""

STEEPEST = 1e6


@inlined_finite
def bearing_of(x: float, y: float) -> float:
    side = y / (abs(x) + abs(y))
    return side if x >= 0 else math.copysign(2.0, y) - side


@inlined_finite
def _along(box: Any, axis: int, x: float, y: float, z: float) -> float:
    return float(box.axes[axis, 0] * x + box.axes[axis, 1] * y + box.axes[axis, 2] * z)


@inlined_finite
def _middle(box: Any, axis: int) -> float:
    return _along(box, axis, box.centre[0], box.centre[1], box.centre[2])


@inlined_finite
def measure(sector: Any, box: Any) -> None:
    """Its distances and bearings, and bounds on the sine of its elevation."""
    near = far = tall = 0.0
    for i in range(3):
        middle = abs(_middle(box, i))
        near += max(middle - box.half[i], 0.0) ** 2
        far += (middle + box.half[i]) ** 2
        tall += abs(box.axes[i, 2]) * box.half[i]
    sector.near, sector.far = near, far = math.sqrt(near), math.sqrt(far)
    low, high = box.centre[2] - tall, box.centre[2] + tall
    sector.bottom = max(low / (far if low >= 0 else near), -1.0)
    sector.top = min(high / (far if high <= 0 else near), 1.0)
    x, y = box.centre[0], box.centre[1]
    ax, ay = box.axes[0, 0] * box.half[0], box.axes[0, 1] * box.half[0]
    bx, by = box.axes[1, 0] * box.half[1], box.axes[1, 1] * box.half[1]
    cx, cy = box.axes[2, 0] * box.half[2], box.axes[2, 1] * box.half[2]
    ab, bc, ca = abs(ax * by - ay * bx), abs(bx * cy - by * cx), abs(cx * ay - cy * ax)
    if (
        abs(x * ay - y * ax) <= ab + ca
        and abs(x * by - y * bx) <= ab + bc
        and abs(x * cy - y * cx) <= bc + ca
    ):
        # Straight above or below the sensor.
        sector.right, sector.left = -2.0, 2.0
        return
    rx, ry, lx, ly = x, y, x, y
    for corner in range(8):
        a, b, c = (corner & 1) * 2 - 1.0, (corner & 2) - 1.0, (corner >> 2) * 2 - 1.0
        px, py = x + a * ax + b * bx + c * cx, y + a * ay + b * by + c * cy
        rx, ry = (px, py) if rx * py < ry * px else (rx, ry)
        lx, ly = (px, py) if lx * py > ly * px else (lx, ly)
    sector.right, sector.left = bearing_of(rx, ry), bearing_of(lx, ly)


@inlined_finite
def outline(sector: Any, box: Any) -> None:
    """The planes through the sensor and the box's silhouette, as inward normals with z = ±1.

    A ray meets the box if it has entered each slab that faces the sensor before it leaves another.
    """
    count, middles = 0, (_middle(box, 0), _middle(box, 1), _middle(box, 2))
    for i in range(3):
        enters = abs(middles[i]) - box.half[i]
        for j in range(3 if enters > 0 else 0):
            for side in range(0 if i == j else 1 if abs(middles[j]) > box.half[j] else 2):
                sign = 1.0 - 2 * side
                p = math.copysign(box.half[j] + sign * abs(middles[j]), middles[i])
                q = -sign * math.copysign(enters, middles[j])
                z = p * box.axes[i, 2] + q * box.axes[j, 2]
                scale = 1 / max(abs(z), 1e-12 * enters)
                sector.planes[count, 0] = (p * box.axes[i, 0] + q * box.axes[j, 0]) * scale
                sector.planes[count, 1] = (p * box.axes[i, 1] + q * box.axes[j, 1]) * scale
                sector.planes[count, 2] = math.copysign(1.0, z)
                count += 1
    for spare in range(count, 6):
        for k in range(3):
            sector.planes[spare, k] = sector.planes[0, k]
    sector.outlined = True


@inlined_finite
def heights(sector: Any, x: float, y: float) -> tuple[float, float]:
    """From which height to which the rays in one slice meet the box."""
    low, high = -STEEPEST, STEEPEST
    for k in range(6):
        level = sector.planes[k, 0] * x + sector.planes[k, 1] * y
        floor = sector.planes[k, 2] > 0
        low = max(low, -level if floor else -STEEPEST)
        high = min(high, STEEPEST if floor else level)
    return low, high


@inlined_finite
def depth_of(box: Any, x: float, y: float, height: float) -> float:
    """The multiple of a ray that meets the box at which it does so."""
    depth = 0.0
    for i in range(3):
        enters = abs(_middle(box, i)) - box.half[i]
        if enters > 0:
            depth = max(depth, enters / abs(_along(box, i, x, y, height)))
    return depth


@inlined_finite
def covers(front: Any, box: Any) -> bool:
    """Whether all of a box is within another's silhouette."""
    for k in range(6):
        x, y, z = front.planes[k, 0], front.planes[k, 1], front.planes[k, 2]
        margin = x * box.centre[0] + y * box.centre[1] + z * box.centre[2]
        for i in range(3):
            margin -= abs(_along(box, i, x, y, z)) * box.half[i]
        if margin < 0:
            return False
    return True
