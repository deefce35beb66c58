"""What the OSI standard asks of single fields, by message and field name."""

import math
from typing import NamedTuple


class Range(NamedTuple):
    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return (
            f"below {self.low:g}"
            if self.high == math.inf
            else f"outside {self.low:g} to {self.high:g}"
        )


REQUIRED = {
    "GroundTruth": ("timestamp",),
    "SensorView": ("timestamp", "sensor_id", "mounting_position"),
    "SensorData": ("timestamp", "sensor_id", "mounting_position"),
    "TrafficCommand": ("timestamp", "traffic_participant_id"),
    "TrafficCommandUpdate": ("timestamp", "traffic_participant_id"),
    "TrafficUpdate": ("timestamp",),
    "MovingObject": ("id", "base"),
    "StationaryObject": ("id", "base"),
    "TrafficSign": ("id", "main_sign"),
    "MainSign": ("base",),
    "TrafficLight": ("id", "base"),
    "RoadMarking": ("id", "base"),
    "Lane": ("id",),
    "LaneBoundary": ("id",),
    "LogicalLaneBoundary": ("id",),
    "DetectedItemHeader": ("tracking_id",),
    "DetectedMovingObject": ("header", "base"),
    "DetectedStationaryObject": ("header", "base"),
    "DetectedTrafficSign": ("header", "main_sign"),
    "DetectedTrafficLight": ("header", "base"),
    "DetectedLaneBoundary": ("header",),
    "ActionHeader": ("action_id",),
    "ExternalReference": ("type",),
}
"""Beside the version and the host's id, which a stream may give only once."""

PLACED = [name for name, fields in REQUIRED.items() if "base" in fields]

_TYPED = [
    "StationaryObject",
    "TrafficSign.MainSign",
    "TrafficLight",
    "RoadMarking",
    "Lane",
    "LaneBoundary",
]
CLASSIFIED = {
    **dict.fromkeys(_TYPED, "classification"),
    "MovingObject": "type",
    "MovingObject.VehicleClassification": "type",
    "StationaryObject.Classification": "type",
    "TrafficSign.MainSign.Classification": "type",
    "TrafficLight.Classification": "color",
    "RoadMarking.Classification": "type",
    "Lane.Classification": "type",
    "LaneBoundary.Classification": "type",
}
"""What says what a thing is. Ground truth has to set it, and has no use for UNKNOWN."""

_POSITIVE, _SHARE, _PERCENT = Range(0), Range(0, 1), Range(0, 100)

RANGES = {
    "Timestamp.seconds": _POSITIVE,
    "Timestamp.nanos": Range(0, 999_999_999),
    "Dimension3d.length": _POSITIVE,
    "Dimension3d.width": _POSITIVE,
    "Dimension3d.height": _POSITIVE,
    "Spherical3d.distance": _POSITIVE,
    "VehicleAttributes.radius_wheel": _POSITIVE,
    "VehicleAttributes.number_wheels": Range(1),
    "DetectedItemHeader.existence_probability": _SHARE,
    "DetectedItemHeader.age": _POSITIVE,
    "DetectedMovingObject.percentage_side_lane_left": _PERCENT,
    "DetectedMovingObject.percentage_side_lane_right": _PERCENT,
    "DetectedLaneBoundary.boundary_line_confidences": _SHARE,
    "EnvironmentalConditions.atmospheric_pressure": Range(80_000, 120_000),
    "EnvironmentalConditions.temperature": Range(170, 340),
    "EnvironmentalConditions.relative_humidity": _PERCENT,
    "TimeOfDay.seconds_since_midnight": Range(0, 86_399),
    "Wind.speed": _POSITIVE,
    "Sun.intensity": _POSITIVE,
    **{
        f"RoadCondition.surface_{name}": _POSITIVE
        for name in ("temperature", "water_film", "freezing_point", "ice", "roughness")
    },
}


def range_of(message: str, field: str) -> Range | None:
    """`message` is the type's own name, without those that it is nested in."""
    return _SHARE if field == "probability" else RANGES.get(f"{message}.{field}")
