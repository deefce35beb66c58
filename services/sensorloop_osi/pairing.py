"""Setting each SensorData beside the frame of ground truth that it was measured in."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS, nanoseconds
from sensorloop.formats.osi_trace import Trace, open_traces
from sensorloop.protobuf import parse
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi.coverage import viewpoint_of
from sensorloop_osi.rig import DEFAULT_RIG, as_rig, sensors_of
from sensorloop_osi.sighting import Scene, SceneStream, Sighting, Viewpoint

# How far apart in time the sensors that share a trace may be, in frames of ground truth.
FRAMES_KEPT = 256


class Pair(NamedTuple):
    sighting: Sighting
    sensor: str
    data: bytes
    """The serialized SensorData."""


def pairings(truth: Trace, detections: Path, rig: pb.Rig) -> list["Pairing"]:
    """One for each channel of SensorData in a file."""
    traces = open_traces(detections, [SensorData])
    return [Pairing(truth, trace, rig, len(traces) == 1) for trace in traces]


class Pairing:
    """Iterates over the measurements that lie within the time of the ground truth.

    A sensor is placed as `rig` says if it has the SensorData's id, and otherwise as the SensorData
    says. If `alone`, no other trace goes with this one, and a rig's only sensor needs no such id.
    """

    def __init__(self, truth: Trace, detections: Trace, rig: pb.Rig, alone: bool = True) -> None:
        self._truth, self._detections, self._rig = truth, detections, rig
        self._sensors = {sensor.id: sensor for sensor in sensors_of(rig)} if rig.sensors else {}
        self._default = Viewpoint.of(sensors_of(as_rig(DEFAULT_RIG))[0])
        self._placed: tuple[object, Viewpoint] = None, self._default
        self._unclaimed = alone and len(self._sensors) == 1
        self.outside = 0
        """Measurements from before the ground truth's first frame, or after its last."""

    def __iter__(self) -> Iterator[Pair]:
        scenes = self._truth.map(partial(SceneStream(self._rig).read, kind=self._truth.type))
        recent: list[Scene] = []
        coming, step_ns = next(scenes), 0
        for data, time_ns, name, viewpoint in self._detections.map(self._describe):
            while coming and coming.world.time_ns <= time_ns + JITTER_NS:
                if recent and (step_ns := coming.world.time_ns - recent[-1].world.time_ns) < 0:
                    raise InvalidError(f"{self._truth.path}: time goes backwards")
                recent = [*recent[-FRAMES_KEPT:], coming]
                coming = next(scenes, None)
            scene = next((s for s in recent[::-1] if s.world.time_ns <= time_ns + JITTER_NS), None)
            if not scene and len(recent) > FRAMES_KEPT:
                raise InvalidError(f"{self._detections.path}: time goes back to {time_ns / 1e9} s")
            if scene and (coming or time_ns <= recent[-1].world.time_ns + step_ns + JITTER_NS):
                yield Pair(Sighting(scene, viewpoint), name, data)
            else:
                self.outside += 1

    def _describe(self, data: bytes) -> tuple[bytes, int, str, Viewpoint]:
        message: SensorData = parse(SensorData, data)
        measured = message.HasField("last_measurement_time")
        time_ns = nanoseconds(message.last_measurement_time if measured else message.timestamp)
        if self._unclaimed:
            (self._sensors[message.sensor_id.value],) = self._sensors.values()
            self._unclaimed = False
        if sensor := self._sensors.get(message.sensor_id.value):
            viewpoint = Viewpoint.of(sensor)
            if not sensor.mounted:
                viewpoint = viewpoint.mounted_at(message.mounting_position)
        else:
            said = message.mounting_position, message.virtual_detection_area
            if said != self._placed[0]:
                self._placed = said, viewpoint_of(message, self._default)
            viewpoint = self._placed[1]
        known = sensor and sensor.id == message.sensor_id.value
        name = sensor.name if sensor and known else self._detections.channel
        return data, time_ns, name or f"sensor {message.sensor_id.value}", viewpoint
