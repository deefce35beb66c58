"""What a SensorData says about its own sensor: who it is, where it sits and what it covers."""

import math

import numpy as np
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_messages import OSI_VERSION
from sensorloop_osi.sighting import Viewpoint

RIM_STEP = math.radians(30)


def identity(sensor_id: int, viewpoint: Viewpoint) -> SensorData:
    """The fields that are the same in all of a sensor's messages.

    The detection area is two fans: a level one, and an upright one along the sensor's x axis.
    """
    data = SensorData(version=OSI_VERSION, mounting_position=viewpoint.mounting_position())
    data.sensor_id.value = sensor_id
    for opening, axis in (viewpoint.horizontal, "y"), (viewpoint.vertical, "z"):
        fan = data.virtual_detection_area.polygon.add()
        fan.vertex.add(x=0, y=0, z=0)
        for angle in np.linspace(-0.5, 0.5, 1 + 2 * math.ceil(opening / RIM_STEP / 2)) * opening:
            rim = {"x": math.cos(angle), "y": 0.0, "z": 0.0, axis: math.sin(angle)}
            fan.vertex.add(**{name: part * viewpoint.range for name, part in rim.items()})
    return data


def viewpoint_of(data: SensorData, default: Viewpoint) -> Viewpoint:
    """As far as the message tells. The openings are the smallest that hold its detection area."""
    viewpoint = default
    if data.HasField("mounting_position"):
        viewpoint = viewpoint.mounted_at(data.mounting_position)
    polygons = data.virtual_detection_area.polygon
    x, y, z = np.reshape([(v.x, v.y, v.z) for each in polygons for v in each.vertex], (-1, 3)).T
    flat = np.hypot(x, y)
    if not 0 < (reach := float(np.hypot(flat, z).max(initial=0))) < math.inf:
        return viewpoint
    horizontal = 2 * float(abs(np.arctan2(y, x + 0.0)).max())
    vertical = 2 * float(abs(np.arctan2(z, flat)).max())
    return Viewpoint(
        viewpoint.mount, reach, horizontal or default.horizontal, vertical or default.vertical
    )
