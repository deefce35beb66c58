"""A rig's sensors, checked and with their defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sensorloop.channel import checked_name
from sensorloop.errors import InvalidError
from sensorloop.v1 import osi_pb2 as pb

MAX_SENSORS = 64
PRESETS = ("ideal",)
DEFAULT_RANGE = 100.0
DEFAULT_FOV_DEG = (70.0, 30.0)


@dataclass(frozen=True)
class Sensor:
    """osi.proto gives the units."""

    id: int
    name: str
    position: Sequence[float]
    orientation_deg: Sequence[float]
    range: float
    fov_deg: Sequence[float]


def sensors_of(rig: pb.Rig) -> list[Sensor]:
    if not 1 <= len(rig.sensors) <= MAX_SENSORS:
        raise InvalidError(f"a rig has 1 to {MAX_SENSORS} sensors, not {len(rig.sensors)}")
    names = [sensor.name for sensor in rig.sensors]
    for name in names:
        checked_name(name)  # It becomes part of a channel's name.
        if names.count(name) > 1:
            raise InvalidError(f"the rig has several sensors called {name!r}")
    return [_sensor(number, sensor) for number, sensor in enumerate(rig.sensors, 1)]


def _sensor(number: int, given: pb.Sensor) -> Sensor:
    def invalid(cause: str) -> InvalidError:
        return InvalidError(f"the sensor {given.name!r}: {cause}")

    def numbers(name: str, default: Sequence[float]) -> Sequence[float]:
        values = tuple(getattr(given, name)) or default
        if len(values) != len(default) or not all(map(math.isfinite, values)):
            raise invalid(f"{name} needs {len(default)} finite numbers, not {list(values)}")
        return values

    if (given.preset.lower() or PRESETS[0]) not in PRESETS:
        raise invalid(f"unknown preset {given.preset!r}; choose from {', '.join(PRESETS)}")
    reach = given.range if given.HasField("range") else DEFAULT_RANGE
    if not reach > 0:
        raise invalid(f"range has to be above 0 m, not {reach}")
    horizontal, vertical = fov = numbers("fov_deg", DEFAULT_FOV_DEG)
    if not (0 < horizontal <= 360 and 0 < vertical <= 180):
        raise invalid(f"fov_deg is above 0 and at most 360 by 180, not {list(fov)}")
    zeros = (0.0, 0.0, 0.0)
    return Sensor(
        number,
        given.name,
        numbers("position", zeros),
        numbers("orientation_deg", zeros),
        reach,
        fov,
    )
