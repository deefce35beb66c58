"""SUMO's vehicles and pedestrians as a table, in OSI's terms."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_object_pb2 import MovingObject

from sensorloop.bridges.simulators.osi_writing import BODY, named, reference
from sensorloop.bridges.simulators.sumo.library import NAME, libsumo
from sensorloop.bridges.simulators.sumo.roads import Roads
from sensorloop.columns import Table
from sensorloop.columns.writer import ABSENT
from sensorloop.geometry import Floats
from sensorloop.kernel import kernel

FIRST_GIVEN_ID = 10**9
"""A name that is a number below this is the id. The others get theirs from here on."""
# SUMO has no axles: the rear one is put this share of the length behind the centre, and so high.
REAR_AXLE, WHEEL_RADIUS = 0.3, 0.33

_Class = MovingObject.VehicleClassification
_CLASSES = {
    "delivery": _Class.TYPE_DELIVERY_VAN,
    "emergency": _Class.TYPE_DELIVERY_VAN,
    "truck": _Class.TYPE_HEAVY_TRUCK,
    "trailer": _Class.TYPE_SEMITRAILER,
    "bicycle": _Class.TYPE_BICYCLE,
    "tram": _Class.TYPE_TRAM,
    **dict.fromkeys(("passenger", "private", "taxi", "evehicle", "hov", "vip"), _Class.TYPE_CAR),
    **dict.fromkeys(("bus", "coach"), _Class.TYPE_BUS),
    **dict.fromkeys(("motorcycle", "moped"), _Class.TYPE_MOTORBIKE),
    **dict.fromkeys(("rail", "rail_urban", "rail_electric", "rail_fast"), _Class.TYPE_TRAIN),
}


class _Known(NamedTuple):
    id: int
    row: bytes
    reference: bytes


class Bodies:
    """The vehicles come first in `table`, and then those who walk."""

    def __init__(self, roads: Roads, step_seconds: float) -> None:
        self.table, self.references = np.empty(0, BODY), b""
        self.vehicles: tuple[str, ...] = ()
        self.rows: dict[int, int] = {}
        """By id."""
        self._lane_ids = defaultdict(lambda: ABSENT, roads.ids)
        self._flat, self._seconds = roads.flat, step_seconds
        self._walkers: tuple[str, ...] = ()
        self._known: dict[tuple[bool, str], _Known] = {}
        self._ids = count(FIRST_GIVEN_ID)

    def read(self) -> None:
        cars, people = libsumo.vehicle, libsumo.person
        walkers = tuple(name for name in people.getIDList() if not people.getVehicle(name))
        if ((vehicles := cars.getIDList()), walkers) != (self.vehicles, self._walkers):
            self._take_stock(vehicles, walkers)
        ask = [(cars, vehicles), (people, walkers)] if walkers else [(cars, vehicles)]

        def each(getter: str) -> Iterator[Any]:
            return chain(*[map(getattr(domain, getter), names) for domain, names in ask])

        states = chain(
            chain.from_iterable(each("getPosition3D")),
            each("getAngle"),
            repeat(0.0, len(self.table)) if self._flat else each("getSlope"),
            each("getSpeed"),
            map(cars.getAcceleration, vehicles),
            repeat(0.0, len(walkers)),
        )
        _place(self.table, np.fromiter(states, np.float64, 7 * len(self.table)), self._seconds)
        self.table["lane"] = list(map(self._lane_ids.__getitem__, each("getLaneID")))

    def _take_stock(self, vehicles: tuple[str, ...], walkers: tuple[str, ...]) -> None:
        yaws = dict(zip(self.rows, self.table["yaw"].tolist(), strict=True))
        keys = [(True, name) for name in vehicles] + [(False, name) for name in walkers]
        present = [self._known.get(key) or self._meet(*key) for key in keys]
        self.vehicles, self._walkers = vehicles, walkers
        self.rows = {known.id: row for row, known in enumerate(present)}
        self.table = np.frombuffer(bytearray().join(known.row for known in present), BODY)
        self.table["yaw"] = [yaws.get(known.id, math.nan) for known in present]
        self.references = named(self.table, [known.reference for known in present])

    def forget_arrived(self) -> None:
        """One that is only off the road for a while, as in a bus, keeps its id."""
        for name in libsumo.simulation.getArrivedIDList():
            self._known.pop((True, name), None)
        for name in libsumo.simulation.getArrivedPersonIDList():
            self._known.pop((False, name), None)

    def _meet(self, is_vehicle: bool, name: str) -> _Known:
        domain, row = libsumo.vehicle if is_vehicle else libsumo.person, np.zeros((), BODY)
        plain = is_vehicle and name.isdecimal() and len(name) < 10 and str(int(name)) == name
        number = row["id"] = int(name) if plain else next(self._ids)
        length, height = domain.getLength(name), domain.getHeight(name)
        row["length"], row["width"], row["height"] = length, domain.getWidth(name), height
        if is_vehicle:
            row["type"] = MovingObject.TYPE_VEHICLE
            row["subtype"] = _CLASSES.get(domain.getVehicleClass(name), _Class.TYPE_OTHER)
            row["rear_x"], row["rear_z"] = -REAR_AXLE * length, WHEEL_RADIUS - height / 2
        else:
            row["type"], row["subtype"], row["trailer"] = (
                MovingObject.TYPE_PEDESTRIAN,
                ABSENT,
                ABSENT,
            )
            row["rear_x"] = row["rear_y"] = row["rear_z"] = math.nan
        known = self._known[is_vehicle, name] = _Known(number, row.tobytes(), reference(NAME, name))
        return known


@kernel
def _place(bodies: Table, states: Floats, seconds: float) -> None:
    """`states` has each one's x, y and z, then all angles, slopes, speeds and accelerations.

    SUMO gives the middle of the front bumper on the ground, and degrees clockwise from north.
    """
    total = len(bodies)
    for row in range(total):
        body = bodies[row]
        x, y, z = states[3 * row : 3 * row + 3]
        angle, slope, speed, gain = states[3 * total + row :: total]
        yaw, climb = math.radians((270 - angle) % 360 - 180), math.radians(slope)
        cos, sin, level, rise = math.cos(yaw), math.sin(yaw), math.cos(climb), math.sin(climb)
        turned = (yaw - body["yaw"] + math.pi) % math.tau - math.pi
        turning = 0.0 if math.isnan(turned) else turned / seconds
        back = (body["length"] * level + body["height"] * rise) / 2
        body["x"], body["y"] = x - back * cos, y - back * sin
        body["z"] = z + (body["height"] * level - body["length"] * rise) / 2
        body["yaw"], body["pitch"], body["yaw_rate"] = yaw, 0.0 - climb, turning
        body["vx"], body["vy"], body["vz"] = speed * level * cos, speed * level * sin, speed * rise
        body["ax"] = gain * level * cos - body["vy"] * turning
        body["ay"] = gain * level * sin + body["vx"] * turning
        body["az"] = gain * rise
