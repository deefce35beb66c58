"""An endless straight highway with seeded traffic. The road runs along x, and y is to the left."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_lane_pb2 import Lane, LaneBoundary
from osi3.osi_object_pb2 import MovingObject, StationaryObject

from sensorloop.formats.osi_world import OSI_VERSION

STEP_NS = 50_000_000
LANE_WIDTH = 3.6
# From the right: each lane's y in m, and the speed that its drivers want in m/s.
LANES = ((-LANE_WIDTH, 23.0), (0.0, 28.0), (LANE_WIDTH, 34.0))
# Traffic and road exist this far ahead of the host and behind it, in m.
HORIZON = 240.0
POST_SPACING = 48.0
HOST_ID = 100
FIRST_POST_ID = 1 << 32
WHEEL_RADIUS = 0.33

_Class = MovingObject.VehicleClassification
# Length, width and height in m.
SIZES = {
    _Class.TYPE_MEDIUM_CAR: (4.6, 1.85, 1.45),
    _Class.TYPE_DELIVERY_VAN: (5.6, 2.0, 2.4),
    _Class.TYPE_HEAVY_TRUCK: (12.0, 2.5, 3.8),
}


@dataclass
class Vehicle:
    id: int
    kind: "_Class.Type"
    lane: int
    x: float
    speed: float
    wanted_speed: float
    # Drivers drift from side to side within their lane.
    drift_phase: float
    acceleration: float = 0.0


class Highway:
    """Iterates over frames without end. The same seed gives the same bytes."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._ids = count(HOST_ID + 1)
        self._host = Vehicle(HOST_ID, _Class.TYPE_MEDIUM_CAR, 1, 0.0, 26.0, LANES[1][1], 0.0)
        self._vehicles = [self._host]
        for lane in range(len(LANES)):
            for place in (-130, -75, -28, 30, 80, 135):
                self._enter(lane, place + self._random.uniform(-8, 8))

    def __iter__(self) -> Iterator[GroundTruth]:
        for time_ns in count(0, STEP_NS):
            yield self._ground_truth(time_ns)
            self._step(STEP_NS / 1e9)

    def _enter(self, lane: int, x: float) -> None:
        (kind,) = self._random.choices(list(SIZES), (3, 1, 2 if lane == 0 else 0))
        speed = LANES[lane][1] + self._random.uniform(-1.5, 1.5)
        phase = self._random.uniform(0, math.tau)
        self._vehicles.append(Vehicle(next(self._ids), kind, lane, x, speed, speed, phase))

    def _step(self, seconds: float) -> None:
        host = self._host
        self._vehicles = [v for v in self._vehicles if abs(v.x - host.x) < HORIZON]
        for lane, (_, lane_speed) in enumerate(LANES):
            queue = sorted((v for v in self._vehicles if v.lane == lane), key=lambda v: v.x)
            for vehicle, leader in zip(queue, [*queue[1:], None], strict=False):
                vehicle.acceleration = _follow(vehicle, leader)
            # New traffic comes from behind in a faster lane, and from ahead in a slower one.
            edge = host.x + math.copysign(0.9 * HORIZON, host.speed - lane_speed)
            if all(abs(v.x - edge) > 70 for v in queue):
                self._enter(lane, edge)
        for vehicle in self._vehicles:
            before, vehicle.speed = (
                vehicle.speed,
                max(0, vehicle.speed + vehicle.acceleration * seconds),
            )
            vehicle.x += (before + vehicle.speed) / 2 * seconds

    def _ground_truth(self, time_ns: int) -> GroundTruth:
        truth = GroundTruth(version=OSI_VERSION)
        truth.timestamp.seconds, truth.timestamp.nanos = divmod(time_ns, 10**9)
        truth.host_vehicle_id.value = HOST_ID
        for vehicle in self._vehicles:
            _describe(vehicle, truth.moving_object.add())
        first = math.floor((self._host.x - HORIZON) / POST_SPACING)
        last = math.ceil((self._host.x + HORIZON) / POST_SPACING)
        _lay_road(truth, first * POST_SPACING, last * POST_SPACING)
        for number in range(first, last + 1):
            for side, y in enumerate((-2 * LANE_WIDTH, 2 * LANE_WIDTH)):
                post = truth.stationary_object.add()
                post.id.value = FIRST_POST_ID + 2 * number + side
                post.classification.type = StationaryObject.Classification.TYPE_DELINEATOR
                place, size = post.base.position, post.base.dimension
                place.x, place.y, place.z = number * POST_SPACING, y, 0.5
                size.length, size.width, size.height = 0.15, 0.15, 1.0
        return truth


def _follow(vehicle: Vehicle, leader: Vehicle | None) -> float:
    """The intelligent driver model (Treiber, Hennecke and Helbing, 2000), in m/s²."""
    most, comfortable, headway, standstill_gap = 1.2, 2.0, 1.2, 2.0
    crowding = 0.0
    if leader:
        gap = leader.x - vehicle.x - (SIZES[leader.kind][0] + SIZES[vehicle.kind][0]) / 2
        closing = (vehicle.speed - leader.speed) / (2 * math.sqrt(most * comfortable))
        crowding = (standstill_gap + vehicle.speed * max(0, headway + closing)) / max(gap, 0.1)
    return max(-9.0, most * (1 - (vehicle.speed / vehicle.wanted_speed) ** 4 - crowding**2))


def _describe(vehicle: Vehicle, out: MovingObject) -> None:
    amplitude, wavenumber = 0.25, math.tau / 180
    angle = wavenumber * vehicle.x + vehicle.drift_phase
    slope = amplitude * wavenumber * math.cos(angle)
    length, width, height = SIZES[vehicle.kind]
    out.id.value, out.type = vehicle.id, MovingObject.TYPE_VEHICLE
    out.vehicle_classification.type = vehicle.kind
    out.vehicle_classification.has_trailer = False
    base, axle = out.base, out.vehicle_attributes.bbcenter_to_rear
    base.dimension.length, base.dimension.width, base.dimension.height = length, width, height
    base.position.x, base.position.z = vehicle.x, height / 2
    base.position.y = LANES[vehicle.lane][0] + amplitude * math.sin(angle)
    base.orientation.yaw = math.atan(slope)
    bend = -amplitude * wavenumber**2 * math.sin(angle)
    base.orientation_rate.yaw = bend * vehicle.speed / (1 + slope**2)
    base.velocity.x, base.velocity.y = vehicle.speed, vehicle.speed * slope
    base.acceleration.x = vehicle.acceleration
    base.acceleration.y = vehicle.acceleration * slope + bend * vehicle.speed**2
    axle.x, axle.y, axle.z = -0.3 * length, 0.0, WHEEL_RADIUS - height / 2


def _lay_road(truth: GroundTruth, start: float, end: float) -> None:
    marking = LaneBoundary.Classification
    for number in range(len(LANES) + 1):
        boundary = truth.lane_boundary.add()
        boundary.id.value = 11 + number
        outer = number in (0, len(LANES))
        boundary.classification.type = (
            marking.TYPE_SOLID_LINE if outer else marking.TYPE_DASHED_LINE
        )
        for x in start, end:
            point = boundary.boundary_line.add(width=0.15).position
            point.x, point.y, point.z = x, LANES[0][0] + (number - 0.5) * LANE_WIDTH, 0.0
    for number, (y, _) in enumerate(LANES):
        lane = truth.lane.add()
        lane.id.value = 1 + number
        lane.classification.type = Lane.Classification.TYPE_DRIVING
        lane.classification.right_lane_boundary_id.add(value=11 + number)
        lane.classification.left_lane_boundary_id.add(value=12 + number)
        for x in start, end:
            lane.classification.centerline.add(x=x, y=y, z=0.0)
