"""Which fields of OSI messages are read into which columns."""

from collections.abc import Mapping

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.columns import table_type
from sensorloop.columns.reader import Reader
from sensorloop.formats.osi_messages import MessageType

THING = table_type(
    "span id type subtype classification outline velocity",
    "x y z roll pitch yaw length width height vx vy vz "
    "roll_rate pitch_rate yaw_rate rear_x rear_y rear_z",
)
"""An object, sign, light or marking. `classification`, `outline` and `velocity` are spans."""
DETECTED = table_type(
    "tracked tracking_id labelled id velocity", "x y z roll pitch yaw length width height vx vy vz"
)
"""`tracked` and `labelled` are spans that tell whether it has each of the two ids."""
POINT = table_type("parent dash", "x y z width height")
"""A point of a line or an outline."""
LINE = table_type("span id type color", "")
PART = table_type("parent classification", "")

STATIC = (
    "stationary_object",
    "traffic_sign",
    "traffic_light",
    "road_marking",
    "lane_boundary",
    "lane",
    "environmental_conditions",
    "proj_string",
    "map_reference",
)
"""The fields of GroundTruth that a simulator may send only once."""
FRAME = table_type(
    "seconds nanos named host view_seconds view_nanos view_named view_host mount host_data "
    + " ".join(STATIC),
    "",
)
"""`named` is a span that tells whether the host is given."""


def vector(path: str, prefix: str = "") -> dict[str, str]:
    return {prefix + axis: f"{path}.{axis}" for axis in "xyz"}


def box(base: str) -> dict[str, str]:
    """The columns of a BaseMoving or BaseStationary that make a box."""
    return {
        **vector(f"{base}.position"),
        **{angle: f"{base}.orientation.{angle}" for angle in ("roll", "pitch", "yaw")},
        **{side: f"{base}.dimension.{side}" for side in ("length", "width", "height")},
    }


def frame_reader(message: MessageType) -> Reader:
    truth = "" if message is GroundTruth else "global_ground_truth."
    fields = _time_and_host("", truth) | {name: truth + name for name in STATIC}
    if truth:
        fields |= _time_and_host("view_", "")
        fields |= {"mount": "mounting_position", "host_data": "host_vehicle_data"}
    return Reader(message, "", FRAME, fields)


def _time_and_host(prefix: str, within: str) -> dict[str, str]:
    paths = {"seconds": "timestamp.seconds", "nanos": "timestamp.nanos"}
    paths |= {"named": "host_vehicle_id", "host": "host_vehicle_id.value"}
    return {prefix + column: within + path for column, path in paths.items()}


def moving_reader(message: MessageType) -> Reader:
    fields = {
        "id": "id.value",
        "type": "type",
        "subtype": "vehicle_classification.type",
        "classification": "vehicle_classification",
        "outline": "base.base_polygon",
        "velocity": "base.velocity",
        **box("base"),
        **vector("base.velocity", "v"),
        **{f"{a}_rate": f"base.orientation_rate.{a}" for a in ("roll", "pitch", "yaw")},
        **vector("vehicle_attributes.bbcenter_to_rear", "rear_"),
    }
    rows = "moving_object" if message is GroundTruth else "global_ground_truth.moving_object"
    return Reader(message, rows, THING, fields, copied=("classification", "outline"))


def _things(rows: str, within: str = "", more: Mapping[str, str] = {}) -> Reader:
    fields = {"id": "id.value", "classification": f"{within}classification"}
    return Reader(GroundTruth, rows, THING, {**fields, **box(f"{within}base"), **more})


def _points(rows: str, fields: Mapping[str, str]) -> Reader:
    return Reader(GroundTruth, rows, POINT, fields)


ITEMS = {
    "stationary_object": _things(
        "stationary_object",
        more={"outline": "base.base_polygon"},
    ),
    "traffic_sign": _things("traffic_sign", "main_sign."),
    "traffic_light": _things("traffic_light"),
    "road_marking": _things("road_marking"),
    "lane_boundary": Reader(
        GroundTruth,
        "lane_boundary",
        LINE,
        {"id": "id.value", "type": "classification.type", "color": "classification.color"},
    ),
    "lane": Reader(GroundTruth, "lane", LINE, {"id": "id.value"}),
}
PARTS = {
    "stationary_object": _points("stationary_object.base.base_polygon", {"x": "x", "y": "y"}),
    "traffic_sign": Reader(
        GroundTruth, "traffic_sign.supplementary_sign", PART, {"classification": "classification"}
    ),
    "lane_boundary": _points(
        "lane_boundary.boundary_line",
        vector("position") | {name: name for name in ("width", "height", "dash")},
    ),
    "lane": _points("lane.classification.centerline", {axis: axis for axis in "xyz"}),
}
_DETECTED = {
    "tracked": "header.tracking_id",
    "tracking_id": "header.tracking_id.value",
    "labelled": "header.ground_truth_id",
    "id": "header.ground_truth_id.value",
    **box("base"),
}
DETECTIONS = {
    "moving_object": Reader(
        SensorData,
        "moving_object",
        DETECTED,
        {**_DETECTED, "velocity": "base.velocity", **vector("base.velocity", "v")},
    ),
    "stationary_object": Reader(SensorData, "stationary_object", DETECTED, _DETECTED),
}
