"""Sensor data inside other people's messages, as one of our own channels would hold it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from importlib import import_module
from typing import Any

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, Error, InvalidError
from sensorloop.media.decode import Native
from sensorloop.messages.decoder import decoder_of

# By the schema's name, as ROS 1 spells it.
WRAPPINGS = {
    "sensor_msgs/Image": "cameras.Image",
    "sensor_msgs/CompressedImage": "cameras.CompressedImage",
    "foxglove.RawImage": "cameras.Image",
    "foxglove.CompressedImage": "cameras.CompressedImage",
    "sensor_msgs/PointCloud2": "clouds.PointCloud2",
    "sensor_msgs/LaserScan": "clouds.LaserScan",
    "foxglove.PointCloud": "clouds.FoxgloveCloud",
    "velodyne_msgs/VelodyneScan": "clouds.VelodyneScan",
    "ouster_ros/PacketMsg": "clouds.OusterPacket",
    "ouster_sensor_msgs/PacketMsg": "clouds.OusterPacket",
    "sensor_msgs/Imu": "motion.Imu",
    "sensor_msgs/NavSatFix": "motion.NavSatFix",
}
VIDEO_MESSAGES = "foxglove.CompressedVideo", "foxglove_msgs/CompressedVideo"
MAX_LAYOUTS = 64
MISFITS = (AttributeError, TypeError, ValueError, OverflowError, IndexError)
"""What using a message's fields can raise: a schema may give a standard name to anything."""


class Wrapping(ABC):
    """For one channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._decoders: dict[tuple[Any, ...], Any] = {}

    def unwrap(self, message: Any, time_ns: int) -> Native:
        try:
            return self._unwrap(message, time_ns)
        except MISFITS as error:
            raise self.refusal(error) from None

    def refusal(self, misfit: Exception) -> DecodeError:
        cause = str(misfit).removeprefix(f"{self.channel.name}: ")
        return DecodeError(f"{self.channel.name}: {cause}")

    @abstractmethod
    def _unwrap(self, message: Any, time_ns: int) -> Native: ...

    def changes(self, message: Any, content: memoryview) -> dict[str, Any]:
        """The fields with which `message` would unwrap to another payload."""
        assert self.channel.schema
        raise InvalidError(f"the content of a {self.channel.schema.name} cannot be altered")

    def _native(self, payload: Any, encoding: str, **layout: Any) -> Native:
        """Samples of one layout share their description, which takes long to make."""
        key = (encoding, *layout.values())
        if not (decoder := self._decoders.get(key)):
            if len(self._decoders) >= MAX_LAYOUTS:
                self._decoders.clear()
            try:
                inner = replace(self.channel, encoding=encoding, schema=None, **layout)
            except Error as error:
                raise ValueError(error) from None
            decoder = self._decoders[key] = decoder_of(inner)
        decoder.channel.check_size(len(payload))
        return Native(decoder, memoryview(payload).toreadonly())


def wrapping_of(channel: Channel) -> Wrapping | None:
    if not (path := _path(channel)):
        return None
    module, name = path.split(".")
    wrapping: Wrapping = getattr(import_module(f"{__package__}.{module}"), name)(channel)
    return wrapping


def holds_pictures(channel: Channel) -> bool:
    """Whether its payloads are messages with a picture in each."""
    return _path(channel).startswith("cameras.") or holds_video(channel)


def holds_video(channel: Channel) -> bool:
    """Whether those pictures depend on earlier ones. `messages.video` follows them."""
    return _type_name(channel) in VIDEO_MESSAGES


def wraps(channel: Channel) -> bool:
    """Whether its payloads are messages with any sensor's data inside, each by itself."""
    return bool(_path(channel))


def _path(channel: Channel) -> str:
    return WRAPPINGS.get(_type_name(channel), "")


def _type_name(channel: Channel) -> str:
    if not channel.schema or channel.encoding not in ("cdr", "ros1", "protobuf"):
        return ""
    return channel.schema.name.replace("/msg/", "/")
