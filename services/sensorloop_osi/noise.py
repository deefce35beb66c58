"""The compiled sensor model: misses, noise, wrong classes, ghosts and tracks.

Each object draws from a random stream of its own, made of the sensor's seed, the time and its id.
So what happens to one object never depends on which others there are.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sensorloop.columns import Table, table_type
from sensorloop.kernel import inlined, kernel
from sensorloop.splitmix import GOLDEN, mixed

TRACK = table_type("id tracking_id since_ns seen_ns missed taken", "existence")

# How far a detection that was sure to happen takes the existence probability towards 1, and what
# a miss leaves of it.
CONFIRMATION, DOUBT = 0.6, 0.5
GHOST_SIZE = 1.0
GHOST_EXISTENCE = (0.1, 0.5)

_ABSENT = -1
_LAYERS, _TAIL, _LAYER_AREA = 256, 3.6541528853610088, 0.00492867323399


def _layer_edges() -> Iterator[float]:
    """How far each of the layers of equal area under exp(-x²/2) reaches, from the lowest."""
    yield _LAYER_AREA / math.exp(-(_TAIL**2) / 2)
    yield (edge := _TAIL)
    for _ in range(_LAYERS - 2):
        yield (edge := math.sqrt(-2 * math.log(_LAYER_AREA / edge + math.exp(-(edge**2) / 2))))
    yield 0.0


_EDGES = np.array(list(_layer_edges()))
_HEIGHTS = np.exp(-(_EDGES**2) / 2)
_mix = inlined(mixed)


@inlined
def _stream(key: Any, number: int) -> Any:
    return _mix(_mix(np.uint64(key) + GOLDEN) ^ np.uint64(number))


@inlined
def _uniform(random: Any) -> float:
    random[0] += GOLDEN
    return float(_mix(random[0]) >> np.uint64(11)) / 2.0**53


@inlined
def _normal(random: Any) -> float:
    """The ziggurat method (Marsaglia and Tsang, 2000)."""
    while True:
        random[0] += GOLDEN
        bits = _mix(random[0])
        layer = bits & np.uint64(_LAYERS - 1)
        x = (np.int64(bits) >> 11) / 2.0**52 * _EDGES[layer]
        if abs(x) < _EDGES[layer + np.uint64(1)]:
            return float(x)
        while layer == 0:
            beyond = -math.log1p(-_uniform(random)) / _TAIL
            if -2 * math.log1p(-_uniform(random)) > beyond * beyond:
                return math.copysign(_TAIL + beyond, x)
        low, high = _HEIGHTS[layer], _HEIGHTS[layer + np.uint64(1)]
        if low + _uniform(random) * (high - low) < math.exp(-x * x / 2):
            return float(x)


@inlined
def _blur(it: Any, x: float, y: float, z: float, quality: Any, random: Any) -> None:
    """Moves a row by the error in range and angle with which the point x, y, z is measured.

    The error is applied along and across the ray, so its deviation on each axis is known exactly.
    """
    flat, distance = math.sqrt(x * x + y * y), math.sqrt(x * x + y * y + z * z)
    cos, sin = (x / flat, y / flat) if flat else (1.0, 0.0)
    level, rise = (flat / distance, z / distance) if distance else (1.0, 0.0)
    along = quality.range_noise + quality.range_noise_share * distance
    across = math.radians(quality.azimuth_noise_deg) * flat
    upward = math.radians(quality.elevation_noise_deg) * distance
    a, b, c = _normal(random), _normal(random), _normal(random)
    outward = a * along * level - c * upward * rise
    it.x += outward * cos - b * across * sin
    it.y += outward * sin + b * across * cos
    it.z += a * along * rise + c * upward * level
    outward_variance = (along * level) ** 2 + (upward * rise) ** 2
    it.x_rmse = math.sqrt(outward_variance * cos * cos + (across * sin) ** 2)
    it.y_rmse = math.sqrt(outward_variance * sin * sin + (across * cos) ** 2)
    it.z_rmse = math.sqrt((along * rise) ** 2 + (upward * level) ** 2)


@inlined
def _disturb(it: Any, quality: Any, random: Any) -> None:
    _blur(it, it.aim_x, it.aim_y, it.aim_z, quality, random)
    it.yaw_rmse = math.radians(quality.yaw_noise_deg)
    it.yaw += _normal(random) * it.yaw_rmse
    it.yaw -= math.tau * ((it.yaw > math.pi) - (it.yaw < -math.pi))
    share = quality.size_noise_share
    it.length *= abs(1 + _normal(random) * share)
    it.width *= abs(1 + _normal(random) * share)
    it.height *= abs(1 + _normal(random) * share)
    # From the measured sizes, since the true ones could otherwise be worked out.
    share /= math.sqrt(1 + share * share)
    it.length_rmse, it.width_rmse = abs(it.length) * share, abs(it.width) * share
    it.height_rmse = abs(it.height) * share
    if not math.isnan(it.vx):
        it.vx_rmse = it.vy_rmse = it.vz_rmse = spread = quality.velocity_noise
        it.vx += _normal(random) * spread
        it.vy += _normal(random) * spread
        it.vz += _normal(random) * spread


@inlined
def _confuse(it: Any, chance: float, similar: Any, random: Any) -> None:
    """Two candidates, the likelier first, whose probabilities are how often each is right."""
    kind = it.type if it.type < similar.shape[0] else 0
    subtype = it.subtype if it.subtype < similar.shape[1] else 0
    wrong_type, wrong_subtype = similar[kind, subtype, 0], similar[kind, subtype, 1]
    it.probability, it.second_probability = 1 - chance, chance
    if _uniform(random) < chance:
        it.second_type, it.second_classification = it.type, it.classification
        it.type, it.classification, it.first_subtype = wrong_type, 0, wrong_subtype
    else:
        it.second_type, it.second_subtype = wrong_type, wrong_subtype


@inlined
def _chance(it: Any, quality: Any) -> float:
    if it.distance > quality.reach or it.share <= quality.min_visible_share:
        return 0.0
    ramp = quality.full_visible_share - quality.min_visible_share
    seen = min((it.share - quality.min_visible_share) / ramp, 1.0) if ramp > 0 else 1.0
    faded = quality.range_falloff * ((it.distance / quality.reach) ** 2) ** 2
    return float(quality.detection_probability * seen * (1 - faded))


@kernel
def count_ghosts(qualities: Table, time_ns: int) -> int:
    """A Poisson number, by counting the arrivals in one unit of time."""
    random = np.full(1, _mix(_stream(qualities[0].seed, time_ns)))
    count, waited = 0, -math.log1p(-_uniform(random))
    while waited < qualities[0].false_positives:
        count, waited = count + 1, waited - math.log1p(-_uniform(random))
    return count


@kernel
def make_ghosts(ghosts: Table, qualities: Table, time_ns: int, issued: Any, poses: Table) -> None:
    """Makes each blank row a thing that stands still somewhere in the view."""
    quality, velocity = qualities[0], poses[0].velocity
    random = np.full(1, _stream(_stream(quality.seed, time_ns), _ABSENT))
    least, most = GHOST_EXISTENCE
    for row in range(len(ghosts)):
        it, distance = ghosts[row], quality.reach * _uniform(random)
        azimuth = quality.horizontal * (_uniform(random) - 0.5)
        it.x = it.aim_x = distance * math.cos(azimuth)
        it.y = it.aim_y = distance * math.sin(azimuth)
        it.length = it.width = it.height = GHOST_SIZE
        it.vx, it.vy, it.vz = -velocity[0], -velocity[1], -velocity[2]
        issued[0] += 1
        it.id, it.tracking_id = _ABSENT, issued[0]
        it.existence = least + (most - least) * _uniform(random)
        _disturb(it, quality, random)


@kernel
def measure(
    found: Table,
    tracks: Table,
    qualities: Table,
    time_ns: int,
    issued: Any,
    similar: Any,
    following: Table,
) -> tuple[int, int]:
    """Turns the first rows of `found` into detections, and fills in the tracks that go on.

    Gives the number of each. `issued[0]` is the last tracking id. `similar` gives, by type and
    subtype, the pair that a moving object is taken for.
    """
    quality, random = qualities[0], np.empty(1, np.uint64)
    moment = _stream(quality.seed, time_ns)
    # An open hash table of the live tracks. Things that share an id take its tracks in turn.
    mask = (4 << int(math.log2(len(tracks) + 1))) - 1
    slots = np.zeros(mask + 1, np.int32)
    for number in range(len(tracks)):
        old = time_ns - tracks[number].seen_ns > quality.track_seconds * 1e9
        tracks[number].taken = old and tracks[number].missed
        slot = np.int64(_mix(np.uint64(tracks[number].id))) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = number + 1

    count, left = 0, len(found)
    while count < left:
        random[0] = _stream(moment, found[count].id)
        chance = _chance(found[count], quality)
        if not _uniform(random) < chance:
            left -= 1
            found[count] = found[left]
            continue
        it, track = found[count], following[count]
        slot = np.int64(_mix(np.uint64(it.id))) & mask
        while slots[slot] and (
            tracks[slots[slot] - 1].id != it.id or tracks[slots[slot] - 1].taken
        ):
            slot = (slot + 1) & mask
        if slots[slot]:
            following[count] = tracks[slots[slot] - 1]
            tracks[slots[slot] - 1].taken = True
        else:
            issued[0] += not quality.true_ids
            track.tracking_id = it.id if quality.true_ids else issued[0]
            track.id, track.since_ns, track.existence = it.id, time_ns, 0.0
        count += 1
        track.seen_ns, track.missed = time_ns, False
        track.existence += (1 - track.existence) * CONFIRMATION * chance
        it.tracking_id, it.age = track.tracking_id, (time_ns - track.since_ns) / 1e9
        it.existence = 1.0 if quality.certain else track.existence
        if quality.noisy:
            _disturb(it, quality, random)
        elif not math.isnan(it.vx):
            it.vx_rmse = it.vy_rmse = it.vz_rmse = 0.0
        if quality.class_confusion:
            _confuse(it, quality.class_confusion, similar, random)

    kept = count
    for number in range(len(tracks)):
        if not tracks[number].taken:
            following[kept] = tracks[number]
            following[kept].existence *= DOUBT
            following[kept].missed = True
            kept += 1
    return count, kept


@kernel
def blur_points(points: Table, qualities: Table, time_ns: int) -> None:
    """Gives each point of some lines its error. `number` tells one point from all others."""
    quality, random = qualities[0], np.empty(1, np.uint64)
    moment = _stream(_stream(quality.seed, time_ns), -1)
    for row in range(len(points)):
        point = points[row]
        random[0] = _stream(moment, point.number)
        _blur(point, point.x, point.y, point.z, quality, random)
