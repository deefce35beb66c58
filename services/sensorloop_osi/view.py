"""A sensor's SensorView: the host, its own data, and the ground truth that the sensor can see."""

from typing import Any

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_hostvehicledata_pb2 import HostVehicleData
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.columns import cut
from sensorloop.formats.osi_messages import OSI_VERSION, timestamp
from sensorloop.geometry import Floats
from sensorloop.protobuf import parse
from sensorloop_osi import scenery
from sensorloop_osi.sighting import MOVING, Sighting


def view_of(sighting: Sighting, sensor_id: int) -> SensorView:
    world, viewpoint = sighting.scene.world, sighting.viewpoint
    view = SensorView(version=OSI_VERSION, timestamp=timestamp(world.time_ns))
    view.sensor_id.value = sensor_id
    view.mounting_position.CopyFrom(viewpoint.mounting_position())
    configuration = view.generic_sensor_view.add().view_configuration
    configuration.sensor_id.value = sensor_id
    configuration.mounting_position.CopyFrom(view.mounting_position)
    configuration.field_of_view_horizontal = viewpoint.horizontal
    configuration.field_of_view_vertical = viewpoint.vertical

    parts = [cut(world.data, world.moving["span"].item(world.host))]
    for field in MOVING, *scenery.FIELDS:
        things, sights = sighting.of(field)
        parts += [cut(things.source, s) for s in things.rows["span"][sights["share"] > 0].tolist()]
    parts += [world.static[field].data for field in ("proj_string", "map_reference")]
    truth = view.global_ground_truth
    truth.CopyFrom(parse(GroundTruth, b"".join(parts)))
    truth.version.CopyFrom(OSI_VERSION)
    truth.timestamp.CopyFrom(view.timestamp)
    host = truth.moving_object[0]
    truth.host_vehicle_id.value = view.host_vehicle_id.value = host.id.value
    if (conditions := sighting.scene.scenery.conditions).ByteSize():
        truth.environmental_conditions.CopyFrom(conditions)
    _add_lines(sighting, truth)

    if world.view is not None and world.view.HasField("host_vehicle_data"):
        view.host_vehicle_data.CopyFrom(world.view.host_vehicle_data)
    else:
        _describe(host, sighting, view.host_vehicle_data)
    return view


def _add_lines(sighting: Sighting, truth: GroundTruth) -> None:
    """A line that leaves the view and comes back stays in one piece, since it has one id."""
    for field in "lane_boundary", "lane":
        section = sighting.scene.world.static[field]
        parents = section.parts["parent"]
        kept: dict[int, tuple[int, int]] = {}
        for first, end in sighting.lines(field, sighting.viewpoint.range)[0].tolist():
            number = parents.item(first)
            kept[number] = kept.get(number, (first,))[0], end
        for number, (first, end) in kept.items():
            item = getattr(truth, field).add()
            item.CopyFrom(getattr(section.truth, field)[number])
            line = item.classification.centerline if field == "lane" else item.boundary_line
            start = int(parents.searchsorted(number))
            del line[end - start :], line[: first - start]
    # A lane with no centre line in view, or none at all, is seen by its boundaries.
    boundaries = {boundary.id.value for boundary in truth.lane_boundary}
    for number, lane in enumerate(section.truth.lane):
        sides = lane.classification
        edges = *sides.left_lane_boundary_id, *sides.right_lane_boundary_id
        edges += (*sides.free_lane_boundary_id,)
        if number not in kept and any(edge.value in boundaries for edge in edges):
            truth.lane.append(lane)
            truth.lane[-1].classification.ClearField("centerline")


def _describe(host: MovingObject, sighting: Sighting, data: HostVehicleData) -> None:
    """Localization is of the box's centre. Motion is of the rear axle, along the vehicle's axes."""
    world, base = sighting.scene.world, host.base
    data.version.CopyFrom(OSI_VERSION)
    data.timestamp.CopyFrom(timestamp(world.time_ns))
    data.host_vehicle_id.value = host.id.value
    data.location.CopyFrom(base)
    data.vehicle_localization.position.CopyFrom(base.position)
    data.vehicle_localization.orientation.CopyFrom(base.orientation)
    frame, motion = world.vehicle_frame(), data.vehicle_motion
    _set(motion.position, frame.position)
    motion.orientation.CopyFrom(base.orientation)
    if base.HasField("orientation_rate"):
        motion.orientation_rate.CopyFrom(base.orientation_rate)
    spin = sighting.poses["spin"][0]
    swing = np.cross(spin, frame.position - _get(base.position))
    if base.HasField("velocity"):
        _set(motion.velocity, (_get(base.velocity) + swing) @ frame.rotation)
    if base.HasField("acceleration"):
        _set(
            motion.acceleration, (_get(base.acceleration) + np.cross(spin, swing)) @ frame.rotation
        )


def _get(vector: Any) -> Floats:
    return np.array((vector.x, vector.y, vector.z))


def _set(vector: Any, values: Floats) -> None:
    vector.x, vector.y, vector.z = values.tolist()
