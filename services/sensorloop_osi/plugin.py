"""Sensor models that users write."""

import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.formats.osi_messages import timestamp
from sensorloop_osi.coverage import identity
from sensorloop_osi.rig import Sensor
from sensorloop_osi.sighting import Sighting
from sensorloop_osi.view import view_of


class Model(Protocol):
    """One is made for each sensor and each run, with the `Sensor` as its argument."""

    def sense(self, view: SensorView) -> SensorData:
        """The detections, in the sensor's frame. Times, version and sensor are filled in."""


ModelType = Callable[[Sensor], Model]
Finder = Callable[[str], ModelType]
"""Gives the class that a rig names as a sensor's `model`."""


def models_in(folder: Path, confined: bool = True) -> Finder:
    """Finds "FILE.py:CLASS" from `folder`, and if `confined` only within it."""

    def find(name: str) -> ModelType:
        file, _, attribute = name.rpartition(":")
        if not (file and attribute.isidentifier() and file.isprintable()):
            raise InvalidError(f"a model is named as FILE.py:CLASS, not as {name!r:.200}")
        path = folder / (file if file.endswith(".py") else f"{file}.py")
        if confined and (Path(file).is_absolute() or ".." in Path(file).parts):
            raise InvalidError(f"the model {name!r:.200} is outside {folder}")
        with _blamed(name):
            defined = runpy.run_path(str(path), run_name=path.stem) if path.is_file() else None
        if defined is None:
            raise NotFoundError(f"there is no {path} for the model {name}")
        if not callable(found := defined.get(attribute)):
            raise NotFoundError(f"{path} has no class {attribute}")
        return found  # type: ignore[no-any-return]

    return find


class PluggedModel:
    """Shows a user's model the SensorView and nothing else."""

    def __init__(self, sensor: Sensor, model_type: ModelType) -> None:
        self._sensor = sensor
        self.detected = 0
        with _blamed(sensor.model):
            self._model = model_type(sensor)

    def sense(self, sighting: Sighting, ready_ns: int) -> bytes:
        view = view_of(sighting, self._sensor.id)
        with _blamed(self._sensor.model):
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


@contextmanager
def _blamed(model: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise InvalidError(
            f"the model {model} failed at {where}: {type(error).__name__}: {error}"
        ) from error
