"""Sensor models that users write."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import timestamp
from sensorloop_osi.coverage import identity
from sensorloop_osi.rig import Sensor
from sensorloop_osi.sighting import Sighting
from sensorloop_osi.view import view_of
from sensorloop_runtime.user_code import blamed, load


class Model(Protocol):
    """One is made for each sensor and each run, with the `Sensor` as its argument."""

    def sense(self, view: SensorView) -> SensorData:
        """The detections, in the sensor's frame. Times, version and sensor are filled in."""


ModelType = Callable[[Sensor], Model]
Finder = Callable[[str], ModelType]
"""Gives the class that a rig names as a sensor's `model`."""


def models_in(folder: Path, confined: bool = True) -> Finder:
    """Finds "FILE.py:CLASS" from `folder`, and if `confined` only within it."""
    return partial(load, folder=folder, what="model", confined=confined)


class PluggedModel:
    """Shows a user's model the SensorView and nothing else."""

    def __init__(self, sensor: Sensor, model_type: ModelType) -> None:
        self._sensor = sensor
        self.detected = 0
        with blamed(f"the model {sensor.model}"):
            self._model = model_type(sensor)

    def sense(self, sighting: Sighting, ready_ns: int) -> bytes:
        view = view_of(sighting, self._sensor.id)
        with blamed(f"the model {self._sensor.model}"):
            detected = self._model.sense(view)
        if not isinstance(detected, SensorData):
            got = type(detected).__name__
            raise InvalidError(f"the model {self._sensor.model} gave a {got}, not a SensorData")
        data = identity(self._sensor.id, sighting.viewpoint)
        if detected.HasField("virtual_detection_area"):
            data.ClearField("virtual_detection_area")
        data.MergeFrom(detected)
        self.detected = len(data.moving_object)
        data.timestamp.CopyFrom(timestamp(ready_ns))
        data.last_measurement_time.CopyFrom(timestamp(sighting.scene.world.time_ns))
        return data.SerializeToString()
