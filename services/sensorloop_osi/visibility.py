"""The share of each thing's solid angle that is within a sensor's view, and not hidden."""

import math
from typing import Any

import numpy as np

from sensorloop.columns import Table
from sensorloop.kernel import inlined_finite, kernel
from sensorloop_osi.silhouette import SECTOR, bearing_of, covers, measure, outline
from sensorloop_osi.slices import FEW, MAX_CUTS, MAX_GAPS, TRACE, shown_and_whole

SIGHT = np.dtype([(name, "f8") for name in ("share", "whole", "distance", "x", "y", "z")])
"""`distance` is to the nearest point, and x, y, z the centre, of the nearest box that shows."""

MAX_BINS = 2048


@inlined_finite
def _sectors(sectors: Table, boxes: Table, reach: float, widest: float, highest: float) -> int:
    """Fills in those of the boxes that are within the range and may be within the view."""
    count = 0
    for number in range(len(boxes)):
        box, it = boxes[number], sectors[count]
        measure(it, box)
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
def _squeeze(binned: Any, first: int, last: int, sectors: Table) -> int:
    """Drops the hidden ones from a bin's first entries, and gives where the bin then starts."""
    start = last + 1
    for entry in range(last, first - 1, -1):
        if sectors[binned[entry]].hides:
            start -= 1
            binned[start] = binned[entry]
    return start


@inlined_finite
def _in_front(
    number: int, sectors: Table, boxes: Table, index: Any, fronts: Any
) -> tuple[int, int, bool]:
    """Lists the sectors that may hide some of one.

    Gives how many of them have its owner, how many there are, and whether one hides all of it.
    """
    binned, bin_starts, live_starts, scale, ring = index
    it, bins = sectors[number], len(bin_starts) - 2
    found = checked = scanned = 0
    for k in range(it.first_bin, _bin(it.left, scale, bins) + 1):
        gone = 0
        for entry in range(live_starts[k], bin_starts[k + 1]):
            front = sectors[binned[np.uint32(entry)]]
            if front.near > it.far + ring:
                break
            gone, scanned = gone + (not front.hides), entry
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
        if gone > FEW:
            live_starts[k] = _squeeze(binned, live_starts[k], scanned, sectors)
        for each in range(checked, found):
            front = sectors[fronts[each]]
            if not front.outlined:
                outline(front, boxes[front.box])
            around = (front.right <= it.right) & (front.left >= it.left) & (front.far <= it.near)
            if around & it.alone and covers(front, boxes[it.box]):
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
        widest = bearing_of(math.cos(horizontal / 2), math.sin(horizontal / 2))
    highest, view = math.sin(vertical / 2), (widest, math.tan(vertical / 2))
    sectors = np.empty(2 * len(boxes), SECTOR)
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

    index = binned, bin_starts, bin_starts.copy(), scale, ring
    fronts = np.empty(count + 1, np.uint32)
    scratch = np.empty(MAX_CUTS), np.empty((MAX_GAPS, 2)), np.empty(count)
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
                outline(it, box)
            shown, whole = shown_and_whole(
                it, (fronts, walls, found), sectors, boxes, view, scratch
            )
        sight.whole += whole
        if not shown > TRACE * whole:
            it.hides = False
            continue
        if not sight.share or it.near < sight.distance:
            sight.distance = it.near
            sight.x, sight.y, sight.z = box.centre[0], box.centre[1], box.centre[2]
        sight.share += shown
    for owner in range(len(sights)):
        if sights[owner].share:
            sights[owner].share = min(sights[owner].share / sights[owner].whole, 1.0)
