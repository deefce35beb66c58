"""A rig's sensors, checked and with their presets' values."""

import math
import unicodedata
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from sensorloop.channel import checked_name
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import INVALID_ID
from sensorloop.job import parse
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi.presets import LIMITS, PRESETS, REPORTS, Quality
from sensorloop_osi.weather import conditions_of
from sensorloop_runtime.config import read_yaml

MAX_SENSORS = 64
MAX_RANGE = 100_000.0
RATES_HZ = (0.001, 10_000.0)
MAX_LATENCY_MS = 10_000.0
DEFAULT_RIG = {"sensors": [{"name": "surround", "range": 200, "fov_deg": [360, 180]}]}

_ZEROS = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Sensor:
    """osi.proto gives the units."""

    name: str
    id: int
    preset: str
    mounted: bool
    """False if the rig leaves the mounting position to a SensorView."""
    position: Sequence[float]
    orientation_deg: Sequence[float]
    range: float
    fov_deg: Sequence[float]
    rate_hz: float | None
    latency_ms: float
    reports: tuple[str, ...]
    quality: Quality
    seed: int
    """From the rig's seed and this sensor's name alone."""
    model: str
    parameters: Mapping[str, Any]


def as_rig(rig: pb.Rig | Mapping[str, Any], what: str = "the rig") -> pb.Rig:
    return rig if isinstance(rig, pb.Rig) else parse(rig, pb.Rig(), what)


def read_rig(path: Path) -> pb.Rig:
    rig = as_rig(read_yaml(path), str(path))
    try:
        sensors_of(rig)
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None
    return rig


def sensors_of(rig: pb.Rig) -> list[Sensor]:
    if not 1 <= len(rig.sensors) <= MAX_SENSORS:
        raise InvalidError(f"a rig has 1 to {MAX_SENSORS} sensors, not {len(rig.sensors)}")
    conditions_of(rig.weather)
    sensors = []
    for given in rig.sensors:
        try:
            sensors.append(_sensor(given, rig.seed))
        except InvalidError as error:
            raise InvalidError(f"the sensor {given.name!r:.200}: {error}") from None
    for key in "name", "id":
        ((value, count),) = Counter(getattr(sensor, key) for sensor in sensors).most_common(1)
        if count > 1:
            raise InvalidError(f"the rig has several sensors with the {key} {value!r}")
    return sensors


def _sensor(given: Any, seed: int) -> Sensor:
    def numbers(name: str, default: Sequence[float]) -> Sequence[float]:
        values = tuple(getattr(given, name)) or default
        if len(values) != len(default) or not all(map(math.isfinite, values)):
            raise InvalidError(f"{name} needs {len(default)} finite numbers, not {list(values)}")
        return tuple(map(float, values))

    def number(name: str, low: float, high: float) -> float:
        if not low <= (value := float(getattr(given, name))) <= high:
            raise InvalidError(f"{name} is from {low:g} to {high:g}, not {value:g}")
        return value

    # The name becomes part of a channel's name, and of a file's.
    if "/" in checked_name(given.name):
        raise InvalidError("a sensor's name has no /")
    if (name := given.preset.strip().lower() or "ideal") not in PRESETS:
        raise InvalidError(f"unknown preset {given.preset!r}; choose from {', '.join(PRESETS)}")
    preset = PRESETS[name]
    reach = float(given.range if given.HasField("range") else preset.range)
    if not 0 < reach <= MAX_RANGE:
        raise InvalidError(f"range is above 0 and at most {MAX_RANGE:g} m, not {reach:g}")
    horizontal, vertical = fov = numbers("fov_deg", preset.fov_deg)
    if not (0 < horizontal <= 360 and 0 < vertical <= 180):
        raise InvalidError(f"fov_deg is above 0 and at most 360 by 180, not {list(fov)}")
    reports = {word.lower() for word in given.reports or preset.reports}
    if unknown := reports - REPORTS.keys():
        raise InvalidError(f"it cannot report {min(unknown)!r}; choose from {', '.join(REPORTS)}")
    if given.id == INVALID_ID:
        raise InvalidError(f"{INVALID_ID} is OSI's invalid id")
    if given.parameters and not given.model:
        raise InvalidError("parameters are for a model of your own, and it names none")
    adjusted = {
        field.name: number(field.name, 0, LIMITS.get(field.name, 1))
        for field in fields(Quality)
        if given.HasField(field.name)
    }
    own = zlib.crc32(unicodedata.normalize("NFC", given.name).encode())
    return Sensor(
        name=given.name,
        id=given.id if given.HasField("id") else own,
        preset=name,
        mounted=bool(given.position or given.orientation_deg),
        position=numbers("position", _ZEROS),
        orientation_deg=numbers("orientation_deg", _ZEROS),
        range=reach,
        fov_deg=fov,
        rate_hz=number("rate_hz", *RATES_HZ) if given.HasField("rate_hz") else None,
        latency_ms=number("latency_ms", 0, MAX_LATENCY_MS),
        reports=tuple(word for word in REPORTS if word in reports),
        quality=replace(preset.quality, **adjusted),
        seed=seed ^ own << 32,
        model=given.model,
        parameters=MessageToDict(given.parameters),
    )
