"""Removing an object from OSI messages, and adding one."""

from abc import abstractmethod
from typing import Any

from google.protobuf import message
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Body, Files, PayloadEffect, number
from sensorloop_replay.faults.lidar import PEDESTRIAN

MESSAGES: dict[str, Any] = {
    m.DESCRIPTOR.full_name: m for m in (GroundTruth, SensorView, SensorData)
}
OBJECT_TYPES = {
    "pedestrian": (MovingObject.TYPE_PEDESTRIAN, PEDESTRIAN),
    "vehicle": (MovingObject.TYPE_VEHICLE, (4.5, 1.8, 1.5)),
    "animal": (MovingObject.TYPE_ANIMAL, (1.2, 0.4, 1.0)),
    "other": (MovingObject.TYPE_OTHER, (1.0, 1.0, 1.0)),
}
# The greatest id stands for none. The default is far from those that simulators count up to.
MAX_ID, DEFAULT_ID = (1 << 64) - 2, 1 << 31


class _ObjectEffect(PayloadEffect):
    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        name = channel.schema.name if channel.schema else ""
        if channel.encoding != "protobuf" or name not in MESSAGES:
            raise InvalidError(
                f"{channel.name} holds {name or channel.encoding}, not {', '.join(MESSAGES)}"
            )
        self._message = MESSAGES[name]
        self._detected = self._message is SensorData

    @abstractmethod
    def edit(self, scene: Any, seconds: float) -> bool:
        """Changes ground truth or sensor data, and says whether it has."""

    def alter(self, payload: memoryview, key: int, seconds: float) -> bytes | None:
        try:
            whole = self._message.FromString(payload)
        except message.DecodeError as error:
            raise DecodeError(f"{self.channel.name}: {error}") from None
        scene = whole.global_ground_truth if self._message is SensorView else whole
        return whole.SerializeToString(deterministic=True) if self.edit(scene, seconds) else None


class RemoveObject(_ObjectEffect):
    """A detection goes by its ground truth's id, or where it names none, by its tracking id."""

    takes = ("object_id",)

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._id = number(fault, "object_id", 0, MAX_ID)

    def edit(self, scene: Any, seconds: float) -> bool:
        found = [
            (objects, index)
            for objects in (scene.moving_object, scene.stationary_object)
            for index, item in enumerate(objects)
            if any(identifier.value == self._id for identifier in self._ids(item))
        ]
        for objects, index in reversed(found):
            del objects[index]
        return bool(found)

    def _ids(self, item: Any) -> Any:
        if not self._detected:
            return [item.id]
        return item.header.ground_truth_id or [item.header.tracking_id]


class AddObject(_ObjectEffect):
    takes = ("object_id", "object_type", "position", "size", "velocity")

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        if (word := fault.object_type.lower() or "pedestrian") not in OBJECT_TYPES:
            raise InvalidError(f"object_type is one of {', '.join(OBJECT_TYPES)}, not {word!r:.60}")
        self._type, size = OBJECT_TYPES[word]
        self._body = Body.of(fault, size)
        self._id = int(number(fault, "object_id", 0, MAX_ID, DEFAULT_ID + fault.id))

    def edit(self, scene: Any, seconds: float) -> bool:
        body = self._body
        base = {
            "position": dict(zip("xyz", body.at(seconds), strict=True)),
            "velocity": dict(zip("xyz", body.velocity, strict=True)),
            "dimension": dict(zip(("length", "width", "height"), body.size, strict=True)),
            "orientation": {"roll": 0, "pitch": 0, "yaw": body.yaw},
        }
        if self._detected:
            header = {
                "tracking_id": {"value": self._id},
                "existence_probability": 1,
                "age": seconds,
                "measurement_state": "MEASUREMENT_STATE_MEASURED",
            }
            candidate = {"probability": 1, "type": self._type}
            scene.moving_object.add(header=header, base=base, candidate=[candidate])
        else:
            scene.moving_object.add(id={"value": self._id}, base=base, type=self._type)
        return True
