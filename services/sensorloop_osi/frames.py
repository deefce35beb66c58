"""Compiled geometry: from OSI's global frame into a sensor's.

R = Rz(yaw) Ry(pitch) Rx(roll). A box's axes are the columns of its R, and a pose's too.
"""

import math
from typing import Any

import numpy as np

from sensorloop.columns import Table
from sensorloop.kernel import inlined, kernel

BOX = np.dtype(
    [
        ("centre", "f8", 3),
        ("axes", "f8", (3, 3)),
        ("half", "f8", 3),
        ("owner", "i4"),  # The thing that it is, or is a part of.
        ("opaque", "?"),
        ("wall", "?"),  # One edge of an outline.
    ],
    align=True,
)
POSE = np.dtype(
    [("centre", "f8", 3), ("axes", "f8", (3, 3)), ("spin", "f8", 3), ("velocity", "f8", 3)]
)
"""A sensor in the world. `velocity` is the host's, along the sensor's own axes."""

# In m. A thing with no size still has a direction in which it shows.
MIN_HALF_SIZE = 0.0005
MAX_COORDINATE = 1e9

Vector = tuple[float, float, float]
Axes = tuple[Vector, Vector, Vector]


@inlined
def _dot(a: Any, b: Any) -> float:
    return float(a[0] * b[0] + a[1] * b[1] + a[2] * b[2])


@inlined
def _minus(a: Any, b: Any) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def _rows(axes: Any) -> Axes:
    return (
        (axes[0, 0], axes[0, 1], axes[0, 2]),
        (axes[1, 0], axes[1, 1], axes[1, 2]),
        (axes[2, 0], axes[2, 1], axes[2, 2]),
    )


@inlined
def _to_local(axes: Axes, v: Any) -> Vector:
    return _dot(axes[0], v), _dot(axes[1], v), _dot(axes[2], v)


@inlined
def _to_parent(axes: Axes, v: Any) -> Vector:
    a, b, c = axes
    return _dot((a[0], b[0], c[0]), v), _dot((a[1], b[1], c[1]), v), _dot((a[2], b[2], c[2]), v)


@inlined
def _axes(roll: float, pitch: float, yaw: float) -> Axes:
    cr, sr = (math.cos(roll), math.sin(roll)) if roll else (1.0, 0.0)
    cp, sp = (math.cos(pitch), math.sin(pitch)) if pitch else (1.0, 0.0)
    cy, sy = math.cos(yaw), math.sin(yaw)
    return (
        (cy * cp, sy * cp, -sp),
        (cy * sp * sr - sy * cr, sy * sp * sr + cy * cr, cp * sr),
        (cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr),
    )


@inlined
def _atan2(y: float, x: float) -> float:
    """In half the time of the C library's, which rounds the last bit correctly."""
    angle = math.atan(y / x) + 0.0 if y else 0.0
    return angle + math.copysign(math.pi, y + 0.0) if math.copysign(1.0, x) < 0 else angle


@inlined
def _set(frame: Any, centre: Vector, axes: Axes) -> None:
    for i in range(3):
        frame.centre[i] = centre[i]
        frame.axes[0, i], frame.axes[1, i], frame.axes[2, i] = axes[0][i], axes[1][i], axes[2][i]


@kernel
def enclose(things: Table, boxes: Table) -> int:
    """Fills in each thing's box. Gives the first row that has no sound one, or -1."""
    unsound = -1
    for row in range(len(things) - 1, -1, -1):
        thing, box = things[row], boxes[row]
        sizes = abs(thing.length), abs(thing.width), abs(thing.height)
        extent = abs(thing.x) + abs(thing.y) + abs(thing.z) + sizes[0] + sizes[1] + sizes[2]
        if not extent + abs(thing.roll) + abs(thing.pitch) + abs(thing.yaw) < MAX_COORDINATE:
            unsound = row
        _set(box, (thing.x, thing.y, thing.z), _axes(thing.roll, thing.pitch, thing.yaw))
        for i in range(3):
            box.half[i] = max(sizes[i] / 2, MIN_HALF_SIZE)
        # A point or a line hides nothing.
        box.opaque = (sizes[0] > 0) + (sizes[1] > 0) + (sizes[2] > 0) >= 2
        box.owner, box.wall = row, False
    return unsound


@inlined
def _find_pose(pose: Any, host: Any, mount: Any) -> None:
    body = _axes(host.roll, host.pitch, host.yaw)
    lever = _to_parent(
        body, (host.rear_x + mount[0], host.rear_y + mount[1], host.rear_z + mount[2])
    )
    a, b, c = _axes(mount[3], mount[4], mount[5])
    centre = host.x + lever[0], host.y + lever[1], host.z + lever[2]
    _set(pose, centre, (_to_parent(body, a), _to_parent(body, b), _to_parent(body, c)))
    # Roll turns about the body's own x, pitch about y after the yaw, and yaw about the world's z.
    pitching = -math.sin(host.yaw), math.cos(host.yaw), 0.0
    for i in range(3):
        pose.spin[i] = host.roll_rate * body[0][i] + host.pitch_rate * pitching[i]
    pose.spin[2] += host.yaw_rate
    velocity = _to_local(_rows(pose.axes), (host.vx, host.vy, host.vz))
    pose.velocity[0], pose.velocity[1], pose.velocity[2] = velocity


@inlined
def _passes_east_of(wall: Any, point: Any) -> bool:
    """Whether a wall crosses the ray from `point` along x, as in the even-odd rule."""
    x, y, z = _minus(wall.centre, point)
    dx, dy = wall.axes[0, 0] * wall.half[0], wall.axes[0, 1] * wall.half[0]
    return bool((y - dy > 0) != (y + dy > 0) and x - y * dx / dy > 0 and abs(z) <= wall.half[2])


@kernel
def place(
    moving: Table,
    host: int,
    boxes: Table,
    fixed: Table,
    mount: Any,
    reach: float,
    poses: Table,
    placed: Table,
) -> int:
    """Fills in the sensor's pose, and in its frame the boxes near enough to count, but the host's.

    `boxes` are those of `moving`. The owners of `fixed` boxes are counted on from theirs. `mount`
    is x, y, z, roll, pitch and yaw. Gives the number of boxes, or -1 for a host that is unsound.
    """
    pose, count = poses[0], 0
    _find_pose(pose, moving[host], mount)
    motion = _dot(pose.spin, pose.spin) + _dot(pose.velocity, pose.velocity)
    if not math.sqrt(_dot(pose.centre, pose.centre) + motion) < 2 * MAX_COORDINATE:
        return -1
    axes = _rows(pose.axes)
    first_wall, enclosed = 0, False
    for number in range(len(placed)):
        after = number - len(boxes)
        box = boxes[number] if after < 0 else fixed[after]
        offset = _minus(box.centre, pose.centre)
        limit = reach + box.half[0] + box.half[1] + box.half[2]
        if number != host and _dot(offset, offset) <= limit * limit:
            a, b, c = _rows(box.axes)
            placed[count] = box
            turned = _to_local(axes, a), _to_local(axes, b), _to_local(axes, c)
            _set(placed[count], _to_local(axes, offset), turned)
            placed[count].owner += 0 if after < 0 else len(boxes)
            count += 1
        if box.wall:
            enclosed ^= _passes_east_of(box, pose.centre)
            if after + 1 < len(fixed) and fixed[after + 1].owner == box.owner:
                continue
            # An outline around the sensor, such as a tunnel or a parking space, is not solid.
            for wall in range(first_wall, count if enclosed else 0):
                placed[wall].opaque = False
        first_wall, enclosed = count, False
    return count


@kernel
def locate(
    things: Table,
    boxes: Table,
    sights: Table,
    poses: Table,
    moving: Table,
    host: int,
    blank: Table,
    found: Table,
) -> int:
    """Fills in the things that show, exactly as they are in the sensor's frame, and counts them."""
    pose, ego = poses[0], moving[host]
    axes, spin = _rows(pose.axes), pose.spin
    count = 0
    for row in range(len(things)):
        thing, sight = things[row], sights[row]
        if sight.share <= 0:
            continue
        found[count] = blank[0]
        it = found[count]
        count += 1
        it.id, it.type, it.subtype = thing.id, thing.type, thing.subtype
        it.classification, it.outline = thing.classification, thing.outline
        it.share, it.distance = sight.share, sight.distance
        it.aim_x, it.aim_y, it.aim_z = sight.x, sight.y, sight.z
        it.length, it.width, it.height = thing.length, thing.width, thing.height
        it.x, it.y, it.z = _to_local(axes, _minus(boxes[row].centre, pose.centre))
        a, b, c = _rows(boxes[row].axes)
        a, b, c = _to_local(axes, a), _to_local(axes, b), _to_local(axes, c)
        level = math.sqrt(a[0] * a[0] + a[1] * a[1])
        if level < 1e-9:
            it.roll, it.pitch = 0.0, math.copysign(math.pi / 2, -a[2])
            it.yaw = _atan2(-b[0], b[1])
        else:
            it.roll, it.pitch, it.yaw = _atan2(b[2], c[2]), _atan2(-a[2], level), _atan2(a[1], a[0])
        if thing.velocity or ego.velocity:
            # OSI's velocity is the rate at which the position changes, and this frame turns.
            x, y, z = thing.x - ego.x, thing.y - ego.y, thing.z - ego.z
            swing = spin[1] * z - spin[2] * y, spin[2] * x - spin[0] * z, spin[0] * y - spin[1] * x
            relative = thing.vx - ego.vx, thing.vy - ego.vy, thing.vz - ego.vz
            it.vx, it.vy, it.vz = _to_local(axes, _minus(relative, swing))
    return count


@inlined
def _in_view(start: Vector, end: Vector, reach: float, horizontal: float, vertical: float) -> bool:
    """Whether a segment has a point within the range, and the half angles with these cosines."""
    step = _minus(end, start)
    length = max(_dot(step, step), 1e-18)
    middle = -_dot(start, step) / length
    spare = middle * middle - (_dot(start, start) - reach * reach) / length
    if not spare >= 0:
        return False
    first, last = max(middle - math.sqrt(spare), 0.0), min(middle + math.sqrt(spare), 1.0)
    probes = min(2 + int(2 * (last - first) * math.sqrt(length)), 1024) if first <= last else 0
    for probe in range(probes):
        t = first + (last - first) * probe / (probes - 1)
        x, y, z = start[0] + t * step[0], start[1] + t * step[1], start[2] + t * step[2]
        flat = math.sqrt(x * x + y * y)
        if x >= horizontal * flat and flat >= vertical * math.sqrt(flat * flat + z * z):
            return True
    return False


@kernel
def clip_lines(
    points: Table, poses: Table, reach: float, horizontal: float, vertical: float
) -> tuple[Any, Any]:
    """The stretches of lines that are in view, each with one point beyond either end.

    Gives each stretch's first row and the one after its last, and all their points in the sensor's
    frame. The angles are the whole openings.
    """
    pose, axes = poses[0], _rows(poses[0].axes)
    stretches, local = np.empty((len(points), 2), np.int64), np.empty((len(points), 3))
    count, kept = 0, 0
    cosines = math.cos(horizontal / 2), math.cos(vertical / 2)
    end = 0.0, 0.0, 0.0
    for row in range(len(points)):
        point = points[row]
        start, end = end, _to_local(axes, _minus((point.x, point.y, point.z), pose.centre))
        if row and points[row - 1].parent == point.parent and _in_view(start, end, reach, *cosines):
            if not count or stretches[count - 1, 1] != row:
                stretches[count, 0] = row - 1
                local[kept, 0], local[kept, 1], local[kept, 2] = start
                count, kept = count + 1, kept + 1
            stretches[count - 1, 1] = row + 1
            local[kept, 0], local[kept, 1], local[kept, 2] = end
            kept += 1
    return stretches[:count], local[:kept]


@kernel
def trace_lines(
    lines: Table,
    points: Table,
    stretches: Any,
    local: Any,
    blank: Table,
    found: Table,
    traced: Table,
) -> Any:
    """Fills in a row for each stretch from `clip_lines`. Gives where each one's points start."""
    firsts, count = np.zeros(len(stretches) + 1, np.int64), 0
    for number in range(len(stretches)):
        found[number] = blank[0]
        it, line = found[number], lines[points[stretches[number, 0]].parent]
        it.id, it.type, it.subtype, it.share = line.id, line.type, line.color, 1.0
        for row in range(stretches[number, 0], stretches[number, 1]):
            true, point = points[row], traced[count]
            point.x, point.y, point.z = local[count, 0], local[count, 1], local[count, 2]
            point.width, point.height, point.dash = true.width, true.height, true.dash
            point.number = line.id * 1_000_003 + count - firsts[number]
            count += 1
        firsts[number + 1] = count
    return firsts
