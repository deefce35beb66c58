"""How much of one box shows between others. These are parts of the visibility kernel.

A box is cut into upright slices as the sensor sees it. Within a slice the rays that meet a box are
one interval of height, which is worked out exactly. Slices start wherever a box that hides some of
it starts or ends, so that a sliver beside or above that box is not missed.
"""

import math
from typing import Any

from sensorloop.columns import Table
from sensorloop.kernel import inlined_finite
from sensorloop_osi.silhouette import STEEPEST, depth_of, heights

MIN_SLICES, MAX_SLICES, SLICES_A_BEARING = 3, 32, 40
MAX_CUTS, MAX_GAPS = 1024, 64
# Of more boxes in front than this, most hide nothing that the others do not.
FEW = 8
TRACE = 1e-7
"""Less than this of a thing is rounding, where its edge lies on another's."""

# Over so little height, the solid angle is as good as proportional to it.
_SHORT = 0.2
_BISECTIONS = 14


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
def _is_nearer(front: Any, box: Any, x: float, y: float, height: float) -> bool:
    return depth_of(front, x, y, height) < depth_of(box, x, y, height) * (1 - TRACE)


@inlined_finite
def _before(
    front: Any, box: Any, x: float, y: float, low: float, high: float
) -> tuple[float, float]:
    """Of the heights at which rays meet both boxes, those at which they meet `front` first.

    That is all or none, unless one box sticks out of the other, as a person does out of a hedge.
    """
    below, above = _is_nearer(front, box, x, y, low), _is_nearer(front, box, x, y, high)
    start, end = low, high
    if below == above:
        return low, high if _is_nearer(front, box, x, y, (low + high) / 2) else low
    for _ in range(_BISECTIONS):
        middle = (start + end) / 2
        start, end = (
            (middle, end) if _is_nearer(front, box, x, y, middle) == below else (start, middle)
        )
    # A change right at one end is no change: there the two boxes touch.
    change = low if start == low else high if end == high else start
    return (low, change) if below else (change, high)


@inlined_finite
def _unhidden(
    it: Any, ray: Any, fronts: Any, sectors: Table, boxes: Table, gaps: Any, count: int
) -> tuple[int, float]:
    """Takes from the gaps what `fronts` hide in a slice, and gives how many are left.

    Also a bearing between the slice's two cuts at which one of those boxes ends, or else the first.
    """
    (right, bearing, left, x, y, low, high), (numbers, tops) = ray, fronts
    lowest, edge = low, right
    for k in range(len(numbers) - 1, -1, -1):
        # The tops are sines, and heights are not.
        if not count or tops[k] * abs(tops[k]) * (x * x + y * y + lowest**2) <= lowest * abs(
            lowest
        ):
            break
        front = sectors[numbers[k]]
        if not front.right < bearing < front.left:
            continue
        start, end = heights(front, x, y)
        start, end = max(start, lowest), min(end, high)
        if start >= end:
            continue
        if front.far > it.near:
            start, end = _before(boxes[front.box], boxes[it.box], x, y, start, end)
        if start < end:
            count, lowest = _subtract(gaps, count, start, end), end if start == lowest else lowest
            edge = front.right if front.right > right else front.left if front.left < left else edge
    return count, edge


@inlined_finite
def _slice(
    it: Any, bearings: Any, fronts: Any, sectors: Table, boxes: Table, view: Any, gaps: Any
) -> tuple[float, float, float]:
    """The solid angle that shows, that which would but for other owners, and the edge found."""
    (right, bearing, left), (widest, steepest), (own, others) = bearings, view, fronts
    x = 1 - abs(bearing)
    y = math.copysign(1 - abs(x), bearing)
    low, high = heights(it, x, y)
    if low >= high:
        return 0.0, 0.0, right
    flat, ray = x * x + y * y, (right, bearing, left, x, y, low, high)
    square = flat + (low + high) ** 2 / 4
    weight = 1 / (square * math.sqrt(square)) if high - low < _SHORT else 0.0
    gaps[0, 0], gaps[0, 1] = low, high
    count, _ = _unhidden(it, ray, own, sectors, boxes, gaps, 1)
    whole = _solid_angle(gaps, count, flat, weight)
    if abs(bearing) > widest:
        return 0.0, whole, right
    if max(low * low, high * high) > steepest * steepest * flat:
        rim = steepest * math.sqrt(flat)
        count = _subtract(gaps, _subtract(gaps, count, rim, STEEPEST), -STEEPEST, -rim)
    count, edge = _unhidden(it, ray, others, sectors, boxes, gaps, count)
    return _solid_angle(gaps, count, flat, weight), whole, edge


@inlined_finite
def shown_and_whole(
    it: Any, listed: Any, sectors: Table, boxes: Table, view: Any, scratch: Any
) -> tuple[float, float]:
    """`_slice`, summed over a sector.

    `listed` has the numbers of the sectors in front, how many of the first have the same owner, and
    how many there are. `view` is the widest bearing and the steepest height in the field of view.
    """
    (numbers, walls, found), (cuts, gaps, tops) = listed, scratch
    cuts[0], cuts[1] = it.right, it.left
    count = _cut(cuts, _cut(cuts, 2, -view[0]), view[0])
    for k in range(found):
        front = sectors[numbers[k]]
        # The highest so far, since a slice is done once no box that is left reaches its gaps.
        tops[k] = max(front.top, tops[k - 1]) if k else front.top
        # A narrow one, such as a picket, could stand between two slices and never be met.
        narrow = 2 * (front.left - front.right) < it.left - it.right
        if k >= walls and (narrow or found <= walls + FEW):
            count = _cut(cuts, _cut(cuts, count, front.right), front.left)
    fronts = (numbers[:walls], tops[:walls]), (numbers[walls:found], tops[walls:found])
    extent = max(it.left - it.right, 1e-15)
    least = MIN_SLICES if found <= walls + FEW else 3 * MIN_SLICES
    density = min(least + extent * SLICES_A_BEARING, MAX_SLICES) / extent
    shown = whole = 0.0
    k = 0
    while k < count - 1:
        right, left = cuts[k], cuts[k + 1]
        slices = math.ceil((left - right) * density)
        width, more_shown, more = (left - right) / max(slices, 1), 0.0, 0.0
        for number in range(slices):
            bearings = right, right + (number + 0.5) * width, left
            some, all_, edge = _slice(it, bearings, fronts, sectors, boxes, view, gaps)
            if edge != right and count < MAX_CUTS:
                count = _cut(cuts, count, edge)
                break
            more_shown, more = more_shown + some * width, more + all_ * width
        else:
            shown, whole, k = shown + more_shown, whole + more, k + 1
    return shown, whole
