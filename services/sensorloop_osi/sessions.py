"""A rig at work on one stream of ground truth."""

from google.protobuf.message import DecodeError
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.channel import Calibration, Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_world import World, schema_of
from sensorloop.sample import Sample
from sensorloop.v1.osi_pb2 import Rig
from sensorloop_osi.ideal import IdealSensor
from sensorloop_osi.rig import sensors_of
from sensorloop_runtime.transform import Result


class RigSession:
    def __init__(self, rig: Rig) -> None:
        self.sensors = sensors_of(rig)
        self._models = [IdealSensor(sensor) for sensor in self.sensors]
        self._world = World(rig.host_id if rig.HasField("host_id") else None)

    def sense(self, ground_truth: bytes | memoryview) -> list[bytes]:
        """A serialized SensorData for each sensor."""
        try:
            self._world.update(GroundTruth.FromString(bytes(ground_truth)))
        except DecodeError:
            raise InvalidError("the payload is not an osi3.GroundTruth") from None
        return [model.sense(self._world).SerializeToString() for model in self._models]


class ChannelSession(RigSession):
    """The same, from a channel to a channel for each sensor."""

    def __init__(self, rig: Rig, truth: Channel) -> None:
        super().__init__(rig)
        expected = GroundTruth.DESCRIPTOR.full_name
        holds = truth.schema.name if truth.schema else truth.encoding
        if holds not in (expected, "protobuf", "raw"):
            raise InvalidError(f"{truth.name} holds {holds}, not {expected}")
        self._outputs = [
            Channel(
                f"{truth.name}/{sensor.name}",
                "protobuf",
                kind="osi",
                clock=truth.clock,
                clock_accuracy_ns=truth.clock_accuracy_ns,
                rate_hz=truth.rate_hz,
                simulated=True,
                calibration=Calibration(sensor.position, sensor.orientation_deg),
                schema=schema_of(SensorData),
                source=truth.name,
            )
            for sensor in self.sensors
        ]

    def process(self, sample: Sample, after_gap: bool) -> list[Result]:
        return list(map(Result, self._outputs, self.sense(sample.payload)))

    def close(self) -> None:
        """It holds nothing but memory."""
