"""SUMO's vehicles and pedestrians as a table, in OSI's terms."""

import math
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_object_pb2 import MovingObject

from sensorloop.bridges.simulators.osi_writing import BODY, named, reference
from sensorloop.bridges.simulators.sumo.library import NAME, libsumo
from sensorloop.columns.writer import ABSENT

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

    def __init__(self, lane_ids: dict[str, int], step_seconds: float) -> None:
        self.table, self.references = np.empty(0, BODY), b""
        self.vehicles: tuple[str, ...] = ()
        self.rows: dict[int, int] = {}
        """By id."""
        self._lane_ids, self._seconds = lane_ids | {"": ABSENT}, step_seconds
        self._walkers: tuple[str, ...] = ()
        self._known: dict[tuple[bool, str], _Known] = {}
        self._ids = count(FIRST_GIVEN_ID)

    def read(self) -> None:
        cars, people = libsumo.vehicle, libsumo.person
        walkers = tuple(name for name in people.getIDList() if not people.getVehicle(name))
        if ((vehicles := cars.getIDList()), walkers) != (self.vehicles, self._walkers):
            self._take_stock(vehicles, walkers)
        table = self.table

        def each(getter: str) -> Any:
            return chain(
                map(getattr(cars, getter), vehicles), map(getattr(people, getter), walkers)
            )

        def column(getter: str) -> Any:
            return np.fromiter(each(getter), np.float64, len(table))

        # SUMO gives the middle of the front bumper on the ground, and degrees clockwise from north.
        front = np.fromiter(chain.from_iterable(each("getPosition3D")), np.float64).reshape(-1, 3).T
        yaw, climb = _wrapped(np.radians(90 - column("getAngle"))), np.radians(column("getSlope"))
        cos, sin, level, rise = np.cos(yaw), np.sin(yaw), np.cos(climb), np.sin(climb)
        ahead = np.array([cos * level, sin * level, rise])
        up = np.array([-cos * rise, -sin * rise, level])
        speed, speeding_up = column("getSpeed"), np.zeros(len(table))
        speeding_up[: len(vehicles)] = list(map(cars.getAcceleration, vehicles))
        turning = np.nan_to_num(_wrapped(yaw - table["yaw"]) / self._seconds)
        centre = front - ahead * table["length"] / 2 + up * table["height"] / 2
        table["x"], table["y"], table["z"] = centre
        table["yaw"], table["pitch"], table["yaw_rate"] = yaw, 0.0 - climb, turning
        table["vx"], table["vy"], table["vz"] = ahead * speed
        table["ax"] = ahead[0] * speeding_up - table["vy"] * turning
        table["ay"] = ahead[1] * speeding_up + table["vx"] * turning
        table["az"] = ahead[2] * speeding_up
        table["lane"] = [self._lane_ids.get(lane, ABSENT) for lane in each("getLaneID")]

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


def _wrapped(angles: Any) -> Any:
    return (angles + math.pi) % math.tau - math.pi
