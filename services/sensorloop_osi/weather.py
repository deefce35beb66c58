"""How far a sensor reaches in the weather of the ground truth, or in the rig's own."""

from typing import Any

from osi3.osi_environment_pb2 import EnvironmentalConditions

from sensorloop.errors import InvalidError
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi.presets import Quality

# The part of a sensor's loss that each of OSI's levels brings about. Others bring about none.
SEVERITY = {
    "precipitation": {
        "VERY_LIGHT": 0.05,
        "LIGHT": 0.15,
        "MODERATE": 0.3,
        "HEAVY": 0.55,
        "VERY_HEAVY": 0.8,
        "EXTREME": 1.0,
    },
    "fog": {"POOR_VISIBILITY": 0.03, "MIST": 0.1, "LIGHT": 0.3, "THICK": 0.7, "DENSE": 1.0},
    "ambient_illumination": {
        "LEVEL1": 1.0,
        "LEVEL2": 0.8,
        "LEVEL3": 0.6,
        "LEVEL4": 0.4,
        "LEVEL5": 0.25,
        "LEVEL6": 0.1,
    },
}
_FIELDS: Any = EnvironmentalConditions.DESCRIPTOR.fields_by_name
_LEVELS = {
    name: {
        value.name.removeprefix(f"{name.upper()}_"): value.number
        for value in _FIELDS[name].enum_type.values
    }
    for name in SEVERITY
}


def conditions_of(weather: pb.Weather) -> EnvironmentalConditions:
    conditions = EnvironmentalConditions()
    for name, levels in _LEVELS.items():
        if given := getattr(weather, name):
            level = given.upper().replace(" ", "_").removeprefix(f"{name.upper()}_")
            if level not in levels:
                known = ", ".join(levels).lower()
                raise InvalidError(f"weather: unknown {name} {given!r}; choose from {known}")
            setattr(conditions, name, levels[level])
    return conditions


def share_of_range(quality: Quality, conditions: EnvironmentalConditions) -> float:
    share = 1.0
    losses = quality.precipitation_loss, quality.fog_loss, quality.darkness_loss
    for (name, severities), loss in zip(SEVERITY.items(), losses, strict=True):
        for level, severity in severities.items():
            if getattr(conditions, name) == _LEVELS[name][level]:
                share *= 1 - loss * severity
    return share
