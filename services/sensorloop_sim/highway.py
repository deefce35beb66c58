"""An endless straight highway with seeded traffic. The road runs along x, and y is to the left."""

import math
import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_lane_pb2 import Lane, LaneBoundary
from osi3.osi_object_pb2 import StationaryObject
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

from sensorloop.bridges.simulators.actions import carry_out
from sensorloop.formats.osi_messages import OSI_VERSION, timestamp
from sensorloop_sim.orders import Orders
from sensorloop_sim.vehicle import LANE_WIDTH, LANES, SIZES, Class, Vehicle, follow

STEP_NS = 50_000_000
# Traffic and road exist this far ahead of the host and behind it, in m.
HORIZON = 240.0
POST_SPACING = 48
POINT_SPACING = 12
HOST_ID = 100
FIRST_POST_ID = 1 << 32


class Highway:
    """Iterates over frames without end. The same seed and commands give the same bytes."""

    def __init__(self, seed: int) -> None:
        self.time_ns = 0
        self._random = random.Random(seed)
        self._ids = count(HOST_ID + 1)
        self._host = Vehicle(HOST_ID, Class.TYPE_MEDIUM_CAR, 0.0, 0.0, 26.0, LANES[1][1], 0.0)
        self._vehicles = {HOST_ID: self._host}
        self._orders: dict[int, Orders] = {}
        for lane in range(len(LANES)):
            for place in (-130, -75, -28, 30, 80, 135):
                self._enter(lane, place + self._random.uniform(-8, 8))

    def __iter__(self) -> Iterator[GroundTruth]:
        while True:
            yield self._ground_truth()
            self._step()

    def command(self, command: TrafficCommand) -> TrafficCommandUpdate:
        """Starts the actions from the last frame on. The answer lists those that cannot be done."""
        return carry_out(command, self.time_ns, self._orders_of)

    def update(self) -> TrafficUpdate:
        """The host, and each vehicle that has had a command, as in the last frame."""
        update = TrafficUpdate(version=OSI_VERSION, timestamp=timestamp(self.time_ns))
        for number in dict.fromkeys([HOST_ID, *self._orders]):
            self._vehicles[number].describe(update.update.add())
        return update

    def _orders_of(self, number: int) -> Orders | None:
        vehicle = self._vehicles.get(number)
        return self._orders.setdefault(number, Orders(vehicle)) if vehicle else None

    def _enter(self, lane: int, x: float) -> None:
        (kind,) = self._random.choices(list(SIZES), (3, 1, 2 if lane == 0 else 0))
        y, usual_speed = LANES[lane]
        speed, phase = (
            usual_speed + self._random.uniform(-1.5, 1.5),
            self._random.uniform(0, math.tau),
        )
        number = next(self._ids)
        self._vehicles[number] = Vehicle(number, kind, x, y, speed, speed, phase)

    def _step(self) -> None:
        host, seconds = self._host, STEP_NS / 1e9
        self.time_ns += STEP_NS
        for number, vehicle in list(self._vehicles.items()):
            if abs(vehicle.x - host.x) >= HORIZON and number not in self._orders:
                del self._vehicles[number]
        wishes = {}
        for lane, (_, lane_speed) in enumerate(LANES):
            queue = sorted(
                (v for v in self._vehicles.values() if v.lane == lane), key=lambda v: v.x
            )
            for vehicle, leader in zip(queue, [*queue[1:], None], strict=False):
                wishes[vehicle.id] = 0.0 if vehicle.heading else follow(vehicle, leader)
            # New traffic comes from behind in a faster lane, and from ahead in a slower one.
            edge = host.x + math.copysign(0.9 * HORIZON, host.speed - lane_speed)
            if all(abs(v.x - edge) > 70 for v in queue):
                self._enter(lane, edge)
        for number, vehicle in self._vehicles.items():
            orders = self._orders.get(number) or Orders(vehicle)
            orders.drive(self.time_ns / 1e9, seconds, wishes.get(number, 0.0))

    def _ground_truth(self) -> GroundTruth:
        truth = GroundTruth(version=OSI_VERSION, timestamp=timestamp(self.time_ns))
        truth.host_vehicle_id.value = HOST_ID
        for vehicle in self._vehicles.values():
            vehicle.describe(truth.moving_object.add())
        first = math.floor((self._host.x - HORIZON) / POST_SPACING)
        truth.MergeFrom(_road(first, math.ceil((self._host.x + HORIZON) / POST_SPACING)))
        return truth


@lru_cache(maxsize=1)
def _road(first_post: int, last_post: int) -> GroundTruth:
    truth = GroundTruth()
    for number in range(first_post, last_post + 1):
        for side, y in enumerate((-2 * LANE_WIDTH, 2 * LANE_WIDTH)):
            post = truth.stationary_object.add()
            post.id.value = FIRST_POST_ID + 2 * number + side
            post.classification.type = StationaryObject.Classification.TYPE_DELINEATOR
            place, size = post.base.position, post.base.dimension
            place.x, place.y, place.z = number * POST_SPACING, y, 0.5
            size.length, size.width, size.height = 0.15, 0.15, 1.0
    stations = range(first_post * POST_SPACING, last_post * POST_SPACING + 1, POINT_SPACING)
    marking = LaneBoundary.Classification
    for number in range(len(LANES) + 1):
        boundary = truth.lane_boundary.add()
        boundary.id.value = 11 + number
        outer = number in (0, len(LANES))
        boundary.classification.type = (
            marking.TYPE_SOLID_LINE if outer else marking.TYPE_DASHED_LINE
        )
        for x in stations:
            point = boundary.boundary_line.add(width=0.15).position
            point.x, point.y, point.z = x, LANES[0][0] + (number - 0.5) * LANE_WIDTH, 0.0
    for number, (y, _) in enumerate(LANES):
        lane = truth.lane.add()
        lane.id.value = 1 + number
        lane.classification.type = Lane.Classification.TYPE_DRIVING
        lane.classification.right_lane_boundary_id.add(value=11 + number)
        lane.classification.left_lane_boundary_id.add(value=12 + number)
        for x in stations:
            lane.classification.centerline.add(x=x, y=y, z=0.0)
    return truth
