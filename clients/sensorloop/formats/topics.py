"""Topics of MCAP files and ROS bags as channels, and back."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import yaml
from google.protobuf.message import DecodeError

from sensorloop.channel import MAX_DESCRIPTION_BYTES, Channel, Schema
from sensorloop.encodings import VIDEO
from sensorloop.v1 import channel_pb2
from sensorloop.yaml_limits import bounded

MESSAGE_ENCODINGS = ("ros1", "cdr", "protobuf", "json")
FOXGLOVE_VIDEO = "foxglove.CompressedVideo"
QOS = "offered_qos_profiles"
METADATA_RECORD = "application/x-mcap-metadata+json"
"""The media type of an attachment that holds one of MCAP's metadata records."""
FROM_MCAP = "from_mcap"
"""The note of the channels that were MCAP topics, and whether each had sequence numbers."""

# In a channel's metadata: what its topic had, where a channel cannot have that.
_TOPIC, _ENCODING = "mcap_topic", "mcap_encoding"
# In a topic's metadata: the whole description of a channel that a topic cannot express.
_DESCRIPTION = "sensorloop.channel"
# The same for a channel of video, whose packets the topic has inside messages for viewers.
_VIDEO = "sensorloop.video"
# What a topic for viewers keeps of its channel, and further if it takes that one's place.
_TIMING = "clock", "clock_accuracy_ns", "simulated"
_SENSOR = "kind", "rate_hz", "latched", "calibration"
# What a channel has after a name that was taken.
_NUMBER = re.compile(r"#\d+$")
# The text of a std_msgs/String, after the zero with which its length ends.
_OUSTER = re.compile(rb"(?<=\0)\{[^\0]*beam_altitude_angles[^\0]*\}")
_KINDS = {
    "osi": r"^osi3\.",
    "radar": r"radar",
    "camera": r"\b(Raw|Compressed)?(Image|Video)$",
    "lidar": r"\b(PointCloud2?|(MultiEcho)?LaserScan|Velodyne(Scan|Packet)|PandarScan)$",
    "imu": r"\bImu$",
    "gnss": r"\b(NavSatFix|LocationFix|GPSFix)$|^(ublox|nmea)_msgs/",
    "can": r"^(can|ros2_socketcan)_msgs/",
}


class Topic(NamedTuple):
    """A channel as MCAP has it."""

    name: str
    encoding: str
    schema: Schema | None
    metadata: Mapping[str, str] = {}


def channel_of(topic: Topic, name: str) -> Channel:
    metadata = dict(topic.metadata)
    if described := _described(metadata.get(_DESCRIPTION)):
        return replace(described, name=name, schema=topic.schema)
    if topic.encoding not in MESSAGE_ENCODINGS:
        metadata[_ENCODING] = topic.encoding
    if not topic.name or topic.name.lstrip("/") not in name or _NUMBER.search(topic.name):
        metadata[_TOPIC] = topic.name
    type_name = topic.schema.name if topic.schema else ""
    kind = next((k for k, names in _KINDS.items() if re.search(names, type_name, re.I)), "other")
    return Channel(
        name,
        topic.encoding if topic.encoding in MESSAGE_ENCODINGS else "raw",
        kind="radar" if kind == "lidar" and "radar" in name.lower() else kind,
        latched=metadata.get("latching") in ("1", "true") or _is_durable(metadata.get(QOS, "")),
        schema=topic.schema,
        metadata=metadata,
    )


def topic_of(channel: Channel) -> Topic:
    """The topic for the channel's own payloads, from which `channel_of` gives the channel back."""
    metadata = dict(channel.metadata)
    name = metadata.pop(_TOPIC, _NUMBER.sub("", channel.name))
    topic = Topic(name, metadata.pop(_ENCODING, channel.encoding), channel.schema, metadata)
    if channel_of(topic, channel.name) == channel:
        return topic
    metadata[_DESCRIPTION] = _description(channel)
    return topic._replace(name=channel.name)


def is_same_topic(one: Channel, other: Channel) -> bool:
    """Of two channels that want one name, which two odd topics may have been given."""
    first, second = ((c.encoding, c.schema, c.dtype, c.width, c.height) for c in (one, other))
    alike = (one.metadata.get(key) == other.metadata.get(key) for key in (_TOPIC, _ENCODING))
    return first == second and all(alike)


def showing(topic: Topic, channel: Channel, in_its_place: bool) -> Topic:
    """A topic for viewers, with what `import` needs to put it on the clock of `channel`."""
    if in_its_place and topic.schema and topic.schema.name == FOXGLOVE_VIDEO:
        return topic._replace(metadata={_VIDEO: _description(channel)})
    usual = channel_of(topic._replace(name="shown"), "shown")
    kept = replace(usual, **{n: getattr(channel, n) for n in _TIMING + _SENSOR * in_its_place})
    return topic if kept == usual else topic._replace(metadata={_DESCRIPTION: _description(kept)})


def video_in(topic: Topic, name: str) -> Channel | None:
    """The channel of video that the topic shows, if it is one of ours."""
    channel = _described(topic.metadata.get(_VIDEO))
    fits = topic.schema and topic.schema.name == FOXGLOVE_VIDEO
    return replace(channel, name=name) if fits and channel and channel.encoding in VIDEO else None


def _description(channel: Channel) -> str:
    described = replace(channel, schema=None).to_proto().SerializeToString(deterministic=True)
    return base64.b64encode(described).decode()


def _described(text: str | None) -> Channel | None:
    with suppress(ValueError, DecodeError):
        if text:
            return Channel.from_proto(channel_pb2.Channel.FromString(base64.b64decode(text)))
    return None


class OusterTopics:
    """Ouster's driver sends, on a topic of its own, the metadata that its packets are read by."""

    def __init__(self) -> None:
        self._by_namespace: dict[str, str] = {}

    def completed(self, channel: Channel, first: memoryview) -> Channel:
        """Takes each channel with its first payload, in the order of those."""
        namespace, _, name = channel.name.rpartition("/")
        if name == "metadata" and (found := _OUSTER.search(first[: MAX_DESCRIPTION_BYTES // 2])):
            self._by_namespace[namespace] = found[0].decode(errors="replace")
        elif name == "lidar_packets" and (text := self._by_namespace.get(namespace)):
            return replace(channel, metadata={**channel.metadata, "ouster": text})
        return channel


def _is_durable(qos: str) -> bool:
    """Whether all publishers offer transient-local durability, which is ROS 2's latching."""
    with suppress(yaml.YAMLError, TypeError, KeyError):
        profiles = yaml.safe_load(bounded(qos))
        return bool(profiles) and all(p["durability"] in (1, "transient_local") for p in profiles)
    return False
