"""The table of a sensor's detections, and where its columns go in SensorData."""

import math
from collections.abc import Mapping

import numpy as np
from osi3.osi_detectedlane_pb2 import DetectedLaneBoundary
from osi3.osi_detectedobject_pb2 import DetectedItemHeader
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.columns import Table, table_type
from sensorloop.columns.writer import ABSENT, Writer
from sensorloop.formats.osi_tables import box, vector

DETECTION = table_type(
    "id tracking_id sensor_id state type subtype classification outline outline_rmse "
    "first_subtype second_type second_subtype second_classification",
    "share distance aim_x aim_y aim_z existence age probability second_probability "
    "x y z roll pitch yaw length width height vx vy vz "
    "x_rmse y_rmse z_rmse roll_rmse pitch_rmse yaw_rmse length_rmse width_rmse height_rmse "
    "vx_rmse vy_rmse vz_rmse",
)
"""The aim is the point that is measured. `outline` spans whatever list is copied as it is."""
LINE_POINT = table_type("number dash", "x y z width height x_rmse y_rmse z_rmse")
HEADING = table_type("seconds nanos measured_seconds measured_nanos cycle qualifier", "")


def blank(sensor_id: int) -> Table:
    """One row, with all that is the same for most."""
    row = np.zeros(1, DETECTION)
    row["sensor_id"], row["probability"] = np.uint64(sensor_id).astype(np.int64), 1.0
    row["state"] = DetectedItemHeader.MEASUREMENT_STATE_MEASURED
    row[["first_subtype", "second_type", "second_subtype"]] = ABSENT
    row[["vx", "vy", "vz", "vx_rmse", "vy_rmse", "vz_rmse", "second_probability"]] = math.nan
    return row


def _similar_classes() -> Table:
    """By type and vehicle type, the pair that looks most like it."""
    kind, vehicle = MovingObject, MovingObject.VehicleClassification
    table = np.full((len(kind.Type.keys()), max(vehicle.Type.values()) + 1, 2), ABSENT)
    table[:, :, 0] = kind.TYPE_PEDESTRIAN
    table[kind.TYPE_PEDESTRIAN] = kind.TYPE_VEHICLE, vehicle.TYPE_BICYCLE
    vehicles = table[kind.TYPE_VEHICLE]
    vehicles[:] = kind.TYPE_VEHICLE, vehicle.TYPE_VAN
    vehicles[vehicle.TYPE_VAN, 1] = vehicle.TYPE_CAR
    vehicles[vehicle.TYPE_HEAVY_TRUCK, 1] = vehicle.TYPE_BUS
    vehicles[vehicle.TYPE_MOTORCYCLE, 1] = vehicle.TYPE_BICYCLE
    for name in "BUS", "TRAM", "TRAIN", "SEMITRACTOR", "SEMITRAILER", "WORK_MACHINE":
        vehicles[vehicle.Type.Value(f"TYPE_{name}"), 1] = vehicle.TYPE_HEAVY_TRUCK
    for name in "BICYCLE", "WHEELCHAIR", "STANDUP_SCOOTER", "MICROMOBILITY_DEVICE":
        vehicles[vehicle.Type.Value(f"TYPE_{name}")] = kind.TYPE_PEDESTRIAN, ABSENT
    return table


SIMILAR = _similar_classes()

_HEADER = {
    "header.tracking_id.value": "tracking_id",
    "header.ground_truth_id.value": "id",
    "header.existence_probability": "existence",
    "header.age": "age",
    "header.measurement_state": "state",
    "header.sensor_id.value": "sensor_id",
}


def _paths(columns: Mapping[str, str], suffix: str = "") -> dict[str, str]:
    return {path: column + suffix for column, path in columns.items()}


def _boxes(within: str = "") -> dict[str, str]:
    return _paths(box(f"{within}base")) | _paths(box(f"{within}base_rmse"), "_rmse")


def _classified(within: str = "") -> dict[str, str]:
    return _boxes(within) | {f"{within}candidate.{n}": n for n in ("probability", "classification")}


_FIELDS = {
    "moving_object": {
        **_boxes(),
        **_paths(vector("base.velocity", "v")),
        **_paths(vector("base_rmse.velocity", "v"), "_rmse"),
        "base.base_polygon": "outline",
        "candidate:0.probability": "probability",
        "candidate:0.type": "type",
        # Either the true classification is copied, or a wrong one is written.
        "candidate:0.vehicle_classification:0": "classification",
        "candidate:0.vehicle_classification:1.type": "first_subtype",
        "candidate:1.probability": "second_probability",
        "candidate:1.type": "second_type",
        "candidate:1.vehicle_classification:0": "second_classification",
        "candidate:1.vehicle_classification:1.type": "second_subtype",
    },
    "stationary_object": _classified() | {"base.base_polygon": "outline"},
    "traffic_sign": _classified("main_sign.") | {"supplementary_sign": "outline"},
    "traffic_light": _classified(),
    "road_marking": _classified(),
    "lane_boundary": {
        "candidate.probability": "probability",
        "candidate.classification.type": "type",
        "candidate.classification.color": "subtype",
        "boundary_line": "outline",
        "boundary_line_rmse": "outline_rmse",
    },
}
WRITERS = {
    field: Writer(SensorData, field, DETECTION, _HEADER | paths) for field, paths in _FIELDS.items()
}
LINE_WRITERS = (
    Writer(
        DetectedLaneBoundary,
        "boundary_line",
        LINE_POINT,
        _paths(vector("position")) | {name: name for name in ("width", "height", "dash")},
    ),
    Writer(
        DetectedLaneBoundary, "boundary_line_rmse", LINE_POINT, _paths(vector("position"), "_rmse")
    ),
)


def heading_writer(fields: list[str]) -> Writer:
    """Writes the times of a SensorData, and the header of each of its lists in `fields`."""
    paths = {f"timestamp.{part}": part for part in ("seconds", "nanos")}
    for time in "last_measurement_time", *(f"{field}_header.measurement_time" for field in fields):
        paths |= {f"{time}.{part}": f"measured_{part}" for part in ("seconds", "nanos")}
    paths |= {f"{field}_header.cycle_counter": "cycle" for field in fields}
    paths |= {f"{field}_header.data_qualifier": "qualifier" for field in fields}
    return Writer(SensorData, "", HEADING, paths)
