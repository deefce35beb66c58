"""A rig at work on one simulation."""

import bisect
from collections import deque
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS, MessageType
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi.model import BuiltInModel
from sensorloop_osi.plugin import Finder, PluggedModel
from sensorloop_osi.rig import Sensor, as_rig, sensors_of
from sensorloop_osi.sighting import Scene, SceneStream, Sighting, Viewpoint
from sensorloop_osi.trigger import Trigger
from sensorloop_osi.view import view_of


class Measurement(NamedTuple):
    sensor: str
    ready_ns: int
    """The time of the trigger and the latency: the SensorData's timestamp."""
    data: bytes
    """A serialized SensorData."""
    view: bytes
    """A serialized SensorView, if views were asked for."""
    sighting: Sighting
    origin: Any
    """What was given with the frame that was measured."""
    detected: int
    """How many moving objects it reports."""


class Session:
    """Takes frames in their order, and gives each measurement once simulation time has reached it.

    When time goes backwards, a new run begins, with new tracks. For one thread at a time.
    """

    def __init__(
        self, rig: pb.Rig | Mapping[str, Any], views: bool = False, models: Finder | None = None
    ) -> None:
        rig = as_rig(rig)
        self.sensors = sensors_of(rig)
        self.scenes = SceneStream(rig)
        self._units = [_Unit(sensor, views, models) for sensor in self.sensors]
        self._before: tuple[Scene, Any] | None = None
        self._held: deque[Measurement] = deque()

    def sense(
        self, frame: bytes, kind: MessageType = GroundTruth, origin: Any = None
    ) -> list[Measurement]:
        """`frame` is a serialized GroundTruth or, if `kind` says so, a SensorView."""
        scene = self.scenes.read(frame, kind)
        now, ready = scene.world.time_ns, []
        if self._before and now < self._before[0].world.time_ns - JITTER_NS:
            ready = self.finish()
        before, self._before = self._before, (scene, origin)
        for unit in self._units:
            overdue, due = unit.trigger.advance(now) if unit.trigger else (None, True)
            if before and overdue is not None:
                self._hold(unit.measure(*before, overdue))
            if due:
                self._hold(unit.measure(scene, origin, now))
        while self._held and self._held[0].ready_ns <= now + JITTER_NS:
            ready.append(self._held.popleft())
        return ready

    def snapshot(self, frame: bytes, kind: MessageType = GroundTruth) -> list[Measurement]:
        """Each sensor's measurement of a frame at once, whatever its rate and latency."""
        scene = self.scenes.read(frame, kind)
        return [unit.measure(scene, None, scene.world.time_ns) for unit in self._units]

    def finish(self) -> list[Measurement]:
        """Ends the run, and gives the measurements that latency still holds back."""
        held, self._held, self._before = list(self._held), deque(), None
        for unit in self._units:
            unit.reset()
        return held

    def _hold(self, measurement: Measurement) -> None:
        if self._held and self._held[-1].ready_ns > measurement.ready_ns:
            bisect.insort(self._held, measurement, key=attrgetter("ready_ns"))
        else:
            self._held.append(measurement)


class _Unit:
    """One sensor, with its trigger and its model."""

    def __init__(self, sensor: Sensor, views: bool, models: Finder | None) -> None:
        self._sensor, self._views = sensor, views
        self._viewpoint = Viewpoint.of(sensor)
        self._latency_ns = round(sensor.latency_ms * 1e6)
        if sensor.model and not models:
            raise InvalidError(f"the sensor {sensor.name!r} names a model, and none can be loaded")
        self._model_type = models(sensor.model) if models and sensor.model else None
        self.reset()
        self._model: BuiltInModel | PluggedModel | None = self._new_model()

    def reset(self) -> None:
        self.trigger = Trigger(self._sensor.rate_hz) if self._sensor.rate_hz else None
        self._model = None

    def measure(self, scene: Scene, origin: Any, trigger_ns: int) -> Measurement:
        viewpoint, given = self._viewpoint, scene.world.view
        if given is not None and not self._sensor.mounted:
            viewpoint = viewpoint.mounted_at(given.mounting_position)
        sighting, ready_ns = Sighting(scene, viewpoint), trigger_ns + self._latency_ns
        self._model = self._model or self._new_model()
        data = self._model.sense(sighting, ready_ns)
        view = view_of(sighting, self._sensor.id).SerializeToString() if self._views else b""
        return Measurement(
            self._sensor.name, ready_ns, data, view, sighting, origin, self._model.detected
        )

    def _new_model(self) -> BuiltInModel | PluggedModel:
        if self._model_type:
            return PluggedModel(self._sensor, self._model_type)
        return BuiltInModel(self._sensor)
