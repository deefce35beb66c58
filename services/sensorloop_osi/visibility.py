"""The share of each thing that a sensor sees: within its field of view, and not hidden.

Shares are of solid angle. A box is cut into upright slices as the sensor sees it, and within a
slice the rays that meet a box are one interval of height, which is worked out exactly. Slices start
wherever a box in front starts or ends, so that a sliver beside or above it is never missed.

A ray is (x, y, height) with |x| + |y| = 1. Its *bearing* runs from -2 behind on the right, through
0 ahead, to 2 behind on the left; it rises with the azimuth, and takes no trigonometry.
"""

import math
from typing import Any

import numpy as np

from sensorloop.columns import Table
from sensorloop.kernel import inlined_finite, kernel

SIGHT = np.dtype([(name, "f8") for name in ("share", "whole", "distance", "x", "y", "z")])
"""`distance` is to the nearest point, and x, y, z the centre, of the nearest box that shows."""

# A box's range of bearings; one that lies across the back has two.
_SECTOR = np.dtype(
    [(name, "f8") for name in ("right", "left", "bottom", "top", "near", "far")]
    + [("planes", "f8", (6, 3)), ("box", "u4"), ("owner", "i4"), ("first_bin", "i4")]
    + [("hides", "?"), ("alone", "?"), ("outlined", "?")],
    align=True,
)

MIN_SLICES, MAX_SLICES, SLICES_A_BEARING = 3, 32, 40
MAX_CUTS = 64
MAX_GAPS = 16
MAX_BINS = 2048
_STEEPEST = 1e6
# Over so little height, the solid angle is as good as proportional to it.
_SHORT = 0.2
# Less than this of a thing is rounding, where its edge lies on another's.
_TRACE = 1e-7


@inlined_finite
def _bearing(x: float, y: float) -> float:
    side = y / (abs(x) + abs(y))
    return side if x >= 0 else math.copysign(2.0, y) - side


@inlined_finite
def _along(box: Any, axis: int, x: float, y: float, z: float) -> float:
    return float(box.axes[axis, 0] * x + box.axes[axis, 1] * y + box.axes[axis, 2] * z)


@inlined_finite
def _middle(box: Any, axis: int) -> float:
    return _along(box, axis, box.centre[0], box.centre[1], box.centre[2])


@inlined_finite
def _measure(sector: Any, box: Any) -> None:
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
    sector.right, sector.left = _bearing(rx, ry), _bearing(lx, ly)


@inlined_finite
def _outline(sector: Any, box: Any) -> None:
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
def _heights(sector: Any, x: float, y: float) -> tuple[float, float]:
    """From which height to which the rays in one slice meet the box."""
    low, high = -_STEEPEST, _STEEPEST
    for k in range(6):
        level = sector.planes[k, 0] * x + sector.planes[k, 1] * y
        floor = sector.planes[k, 2] > 0
        low = max(low, -level if floor else -_STEEPEST)
        high = min(high, _STEEPEST if floor else level)
    return low, high


@inlined_finite
def _depth(box: Any, x: float, y: float, height: float) -> float:
    """The multiple of a ray that meets the box at which it does so."""
    depth = 0.0
    for i in range(3):
        enters = abs(_middle(box, i)) - box.half[i]
        if enters > 0:
            depth = max(depth, enters / abs(_along(box, i, x, y, height)))
    return depth


@inlined_finite
def _covers(front: Any, box: Any) -> bool:
    """Whether all of a box is within another's silhouette."""
    for k in range(6):
        x, y, z = front.planes[k, 0], front.planes[k, 1], front.planes[k, 2]
        margin = x * box.centre[0] + y * box.centre[1] + z * box.centre[2]
        for i in range(3):
            margin -= abs(_along(box, i, x, y, z)) * box.half[i]
        if margin < 0:
            return False
    return True


@inlined_finite
def _subtract(gaps: Any, count: int, low: float, high: float) -> int:
    """Takes an interval out of the first `count`, and gives how many are left."""
    for k in range(count - 1, -1, -1):
        start, end = gaps[k, 0], gaps[k, 1]
        if high <= start or low >= end:
            continue
        if low > start:
            gaps[k, 1] = low
            if high < end and count < MAX_GAPS:
                gaps[count, 0], gaps[count, 1] = high, end
                count += 1
        elif high < end:
            gaps[k, 0] = high
        else:
            count -= 1
            gaps[k, 0], gaps[k, 1] = gaps[count, 0], gaps[count, 1]
    return count


@inlined_finite
def _solid_angle(gaps: Any, count: int, flat: float, weight: float) -> float:
    """For each unit of bearing. `flat` is x² + y². A `weight` stands for all heights alike."""
    total = 0.0
    for k in range(count):
        low, high = gaps[k, 0], gaps[k, 1]
        if weight:
            total += (high - low) * weight
        else:
            total += (high / math.sqrt(flat + high**2) - low / math.sqrt(flat + low**2)) / flat
    return total


@inlined_finite
def _cut(cuts: Any, count: int, bearing: float) -> int:
    """Adds a bearing to the sorted first `count`, if it lies between them and there is room."""
    if count == MAX_CUTS or not cuts[0] < bearing < cuts[count - 1]:
        return count
    k = count
    while cuts[k - 1] > bearing:
        cuts[k] = cuts[k - 1]
        k -= 1
    cuts[k] = bearing
    return count + 1


@inlined_finite
def _unhidden(
    it: Any, ray: Any, fronts: Any, sectors: Table, boxes: Table, gaps: Any, count: int
) -> int:
    """Takes from the gaps what `fronts` hide in the slice `ray`: bearing, x, y, low and high."""
    bearing, x, y, low, high = ray
    for k in range(len(fronts)):
        front = sectors[fronts[k]]
        if not count or not front.right < bearing < front.left:
            continue
        start, end = _heights(front, x, y)
        start, end = max(start, low), min(end, high)
        middle = (start + end) / 2
        if start < end and (
            front.far <= it.near
            or _depth(boxes[front.box], x, y, middle)
            < _depth(boxes[it.box], x, y, middle) * (1 - _TRACE)
        ):
            count = _subtract(gaps, count, start, end)
    return count


@inlined_finite
def _slice(
    it: Any, bearing: float, fronts: Any, sectors: Table, boxes: Table, view: Any, gaps: Any
) -> tuple[float, float]:
    """The solid angle that shows, and the one that would if only its owner's walls hid it."""
    (widest, steepest), (own, others) = view, fronts
    x = 1 - abs(bearing)
    y = math.copysign(1 - abs(x), bearing)
    low, high = _heights(it, x, y)
    if low >= high:
        return 0.0, 0.0
    flat, ray = x * x + y * y, (bearing, x, y, low, high)
    square = flat + (low + high) ** 2 / 4
    weight = 1 / (square * math.sqrt(square)) if high - low < _SHORT else 0.0
    gaps[0, 0], gaps[0, 1] = low, high
    count = _unhidden(it, ray, own, sectors, boxes, gaps, 1)
    whole = _solid_angle(gaps, count, flat, weight)
    if abs(bearing) > widest:
        return 0.0, whole
    if max(low * low, high * high) > steepest * steepest * flat:
        edge = steepest * math.sqrt(flat)
        count = _subtract(gaps, _subtract(gaps, count, edge, _STEEPEST), -_STEEPEST, -edge)
    count = _unhidden(it, ray, others, sectors, boxes, gaps, count)
    return _solid_angle(gaps, count, flat, weight), whole


@inlined_finite
def _slices(
    it: Any, listed: Any, sectors: Table, boxes: Table, view: Any, cuts: Any, gaps: Any
) -> tuple[float, float]:
    """`_slice`, summed over the sector. `listed` is what `_in_front` has found."""
    numbers, walls, found = listed
    fronts = numbers[:walls], numbers[walls:found]
    cuts[0], cuts[1] = it.right, it.left
    count = _cut(cuts, _cut(cuts, 2, -view[0]), view[0])
    for k in range(len(fronts[1])):
        front = sectors[fronts[1][k]]
        count = _cut(cuts, _cut(cuts, count, front.right), front.left)
    extent = max(it.left - it.right, 1e-15)
    density = min(MIN_SLICES + extent * SLICES_A_BEARING, MAX_SLICES) / extent
    shown = whole = 0.0
    for k in range(count - 1):
        slices = math.ceil((cuts[k + 1] - cuts[k]) * density)
        width = (cuts[k + 1] - cuts[k]) / max(slices, 1)
        for number in range(slices):
            bearing = cuts[k] + (number + 0.5) * width
            some, all_ = _slice(it, bearing, fronts, sectors, boxes, view, gaps)
            shown, whole = shown + some * width, whole + all_ * width
    return shown, whole


@inlined_finite
def _sectors(sectors: Table, boxes: Table, reach: float, widest: float, highest: float) -> int:
    """Fills in those of the boxes that are within the range and may be within the view."""
    count = 0
    for number in range(len(boxes)):
        box, it = boxes[number], sectors[count]
        _measure(it, box)
        if it.near > reach or it.bottom > highest or it.top < -highest:
            continue
        it.box, it.owner, it.outlined = number, box.owner, False
        it.hides, it.alone = box.opaque and it.near > 0, not box.wall
        if it.right <= it.left:
            count += it.right < widest and it.left > -widest
        elif it.right < widest or it.left > -widest:
            it.alone = False
            sectors[count + 1] = it
            it.left, sectors[count + 1].right = 2.0, -2.0
            count += 2
    return count


@inlined_finite
def _bin(bearing: float, scale: float, bins: int) -> int:
    return int(min(max(bearing * scale + bins / 2, 0.0), bins - 1.0))


@inlined_finite
def _accumulate(counts: Any) -> None:
    for k in range(1, len(counts)):
        counts[k] += counts[k - 1]


@inlined_finite
def _in_front(
    number: int, sectors: Table, boxes: Table, index: Any, fronts: Any
) -> tuple[int, int, bool]:
    """Lists the sectors that may hide some of one.

    Gives how many of them have its owner, how many there are, and whether one hides all of it.
    """
    binned, bin_starts, scale, ring = index
    it, bins = sectors[number], len(bin_starts) - 2
    found = checked = 0
    for k in range(it.first_bin, _bin(it.left, scale, bins) + 1):
        for entry in range(bin_starts[k], bin_starts[k + 1]):
            front = sectors[binned[np.uint32(entry)]]
            if front.near > it.far + ring:
                break
            # With no branches, which could not be predicted. A sector counts in one bin only.
            fronts[np.uint32(found)] = binned[np.uint32(entry)]
            found += (
                front.hides
                & (front.box != it.box)
                & (max(front.first_bin, it.first_bin) == k)
                & (front.right < it.left)
                & (front.left > it.right)
                & (front.near < it.far)
                & (front.bottom < it.top)
                & (front.top > it.bottom)
            )
        for each in range(checked, found):
            front = sectors[fronts[each]]
            if not front.outlined:
                _outline(front, boxes[front.box])
            around = (front.right <= it.right) & (front.left >= it.left) & (front.far <= it.near)
            if around & it.alone and _covers(front, boxes[it.box]):
                return 0, 0, True
        checked = found
    # Its owner's other walls go to the start.
    walls = 0
    for each in range(0 if it.alone else found):
        if sectors[fronts[each]].owner == it.owner:
            fronts[each], fronts[walls] = fronts[walls], fronts[each]
            walls += 1
    return walls, found, False


@kernel
def look(boxes: Table, reach: float, horizontal: float, vertical: float, sights: Table) -> None:
    """Adds up a SIGHT for each owner of the boxes, which are in the sensor's frame."""
    widest = 2.0
    if horizontal < math.tau:
        widest = _bearing(math.cos(horizontal / 2), math.sin(horizontal / 2))
    highest, view = math.sin(vertical / 2), (widest, math.tan(vertical / 2))
    sectors = np.empty(2 * len(boxes), _SECTOR)
    count = _sectors(sectors, boxes, reach, widest, highest)

    # Nearer boxes go first, and those found hidden hide no others. A rough order does for both.
    bins = min(count // 4 + 1, MAX_BINS)
    scale, ring = bins / (2 * widest), 1e-9
    ring_starts, bin_starts = np.zeros(count + 2, np.int32), np.zeros(bins + 2, np.int32)
    for number in range(count):
        ring = max(ring, sectors[number].near / count * (1 + 1e-9))
    for number in range(count):
        it = sectors[number]
        ring_starts[int(it.near / ring) + 1] += 1
        it.first_bin = _bin(it.right, scale, bins)
        for k in range(it.first_bin, _bin(it.left, scale, bins) + 1):
            bin_starts[k + 2] += it.hides
    _accumulate(ring_starts)
    _accumulate(bin_starts)
    order: Any = np.empty(count, np.uint32)
    binned = np.empty(bin_starts[-1], np.uint32)
    for number in range(count):
        k = int(sectors[number].near / ring)
        order[ring_starts[k]] = number
        ring_starts[k] += 1
    for number in order:
        it = sectors[number]
        for k in range(it.first_bin, _bin(it.left, scale, bins) + 1):
            if it.hides:
                binned[bin_starts[k + 1]] = number
                bin_starts[k + 1] += 1

    index = binned, bin_starts, scale, ring
    fronts = np.empty(count + 1, np.uint32)
    cuts, gaps = np.empty(MAX_CUTS), np.empty((MAX_GAPS, 2))
    for number in order:
        it = sectors[number]
        box, sight = boxes[it.box], sights[it.owner]
        walls, found, hidden = _in_front(number, sectors, boxes, index, fronts)
        within = max(-it.right, it.left) <= widest and max(-it.bottom, it.top) <= highest
        if hidden:
            shown, whole = 0.0, 1.0
        elif it.near == 0 or (it.alone and within and not found):
            shown = whole = 1.0
        else:
            if not it.outlined:
                _outline(it, box)
            shown, whole = _slices(it, (fronts, walls, found), sectors, boxes, view, cuts, gaps)
        sight.whole += whole
        if not shown > _TRACE * whole:
            it.hides = False
            continue
        if not sight.share or it.near < sight.distance:
            sight.distance = it.near
            sight.x, sight.y, sight.z = box.centre[0], box.centre[1], box.centre[2]
        sight.share += shown
    for owner in range(len(sights)):
        if sights[owner].share:
            sights[owner].share = min(sights[owner].share / sights[owner].whole, 1.0)
