"""Frames of ground truth with any number of vehicles, all within a sensor's range."""

import math
import random
from itertools import product

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop.formats.osi_messages import OSI_VERSION, timestamp
from sensorloop_sim.vehicle import SIZES, Vehicle

HOST_ID = 1
STEP_NS = 50_000_000
# Each vehicle has a square of this side, in m, in which it can turn freely.
CELL = 13.0
RANGE = 500.0


def frames(objects: int, count: int, seed: int = 0) -> list[bytes]:
    """Vehicles in half of the squares around the host, facing any way, on a slight slope."""
    chance = random.Random(seed)
    side = range(-math.isqrt(objects), math.isqrt(objects) + 1)
    nearest = sorted(((x, y) for x in side for y in side), key=lambda cell: math.hypot(*cell))
    cells = [nearest[0], *chance.sample(nearest[1 : 2 * objects + 1], objects)]
    vehicles = []
    for number, (x, y) in enumerate(cells, HOST_ID):
        (kind,) = chance.choices(list(SIZES), (8, 0, 0) if number == HOST_ID else (8, 1, 1))
        speed, heading = chance.uniform(0, 0.5), chance.uniform(-math.pi, math.pi)
        place = 5000 + CELL * x + chance.uniform(-2, 2), CELL * y + chance.uniform(-2, 2)
        vehicles.append(Vehicle(number, kind, *place, speed, speed, 0, 0, heading=heading))
    return _driven(vehicles, count)


def car_park(objects: int, count: int) -> list[bytes]:
    """Like cars, close in rows. From a roof a strip of each shows, which is the worst case."""
    side, kind = math.isqrt(objects) + 1, next(iter(SIZES))
    cells = sorted(product(range(-side // 2, side // 2), repeat=2), key=lambda c: math.hypot(*c))
    places = enumerate(cells[: objects + 1], HOST_ID)
    return _driven([Vehicle(n, kind, 6 * x, 3 * y, 0, 0, 0, 0) for n, (x, y) in places], count)


def queue(objects: int, count: int) -> list[bytes]:
    """Like cars in three lanes, bumper to bumper, behind the host and ahead of it."""
    kind = next(iter(SIZES))
    cells = sorted(product(range(-objects, objects), (0, -1, 1)), key=lambda cell: abs(cell[0]))
    places = enumerate(cells[: objects + 1], HOST_ID)
    return _driven([Vehicle(n, kind, 7 * x, 3.5 * y, 0, 0, 0, 0) for n, (x, y) in places], count)


def _driven(vehicles: list[Vehicle], count: int) -> list[bytes]:
    serialized = []
    for frame in range(count):
        truth = GroundTruth(version=OSI_VERSION, timestamp=timestamp(frame * STEP_NS))
        truth.host_vehicle_id.value = HOST_ID
        for vehicle in vehicles:
            vehicle.x += vehicle.speed * math.cos(vehicle.heading) * STEP_NS / 1e9
            vehicle.y += vehicle.speed * math.sin(vehicle.heading) * STEP_NS / 1e9
            vehicle.describe(out := truth.moving_object.add())
            out.base.orientation.roll = 0.01 * math.sin(vehicle.id)
            out.base.orientation.pitch = 0.01 * math.cos(vehicle.id)
            # Simulators set every part of a vector.
            out.base.velocity.z = out.base.acceleration.z = 0
            out.base.orientation_rate.roll = out.base.orientation_rate.pitch = 0
        serialized.append(truth.SerializeToString())
    return serialized
