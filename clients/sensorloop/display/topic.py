"""Topics, and the shape of what fills them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from sensorloop.channel import Channel, Schema
from sensorloop.extras import extra
from sensorloop.sample import Sample

with extra("view", "showing samples in Foxglove's types"):
    from foxglove import messages

MESSAGE_ENCODINGS = {
    "cdr": "ros2msg",
    "ros1": "ros1msg",
    "protobuf": "protobuf",
    "json": "jsonschema",
}
"""With the usual encoding of each one's schema."""
BULKY_BYTES = 32 << 10
LATEST_NS = (1 << 32) * 10**9 - 1


class Topic(NamedTuple):
    name: str
    encoding: str
    schema: Schema | None


class Shown(NamedTuple):
    topic: Topic
    time_ns: int
    data: bytes


class Display(ABC):
    """Follows one channel's samples, in their order. One that cannot be decoded raises."""

    topics: list[Topic]

    @abstractmethod
    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        """`time_ns` is the sample's time on the clock that the viewer goes by."""

    def is_bulky(self, sample: Sample) -> bool:
        """Whether it makes a large message, which a viewer that is behind can do without."""
        return len(sample.payload) >= BULKY_BYTES

    def pass_over(self, sample: Sample) -> None:
        """For a sample that is not to be shown."""
        self.finish()

    def finish(self) -> list[Shown]:
        """What it still holds. It then starts afresh, as it must after samples were left out."""
        return []


def as_recorded(channel: Channel) -> Topic | None:
    """For ROS, protobuf and JSON, which viewers decode themselves."""
    if not (usual := MESSAGE_ENCODINGS.get(channel.encoding)):
        return None
    schema = channel.schema
    if schema and not schema.data:
        schema = _defined(schema.name, usual) or schema
    return Topic(channel.name, channel.encoding, schema)


def _defined(name: str, encoding: str) -> Schema | None:
    if encoding.startswith("ros"):
        from sensorloop.messages.ros_types import known_schema

        return known_schema(name, encoding)
    from sensorloop.formats.osi_messages import schema_of, type_named

    return schema_of(kind) if name.startswith("osi3.") and (kind := type_named(name)) else None


def foxglove_topic(name: str, kind: Any) -> Topic:
    schema = kind.get_schema()
    return Topic(name, "protobuf", Schema(schema.name, schema.encoding, bytes(schema.data)))


def viewable(time_ns: int) -> int:
    """Viewers know no time before their zero, and count seconds in 32 bits."""
    return min(max(time_ns, 0), LATEST_NS)


def stamp(time_ns: int) -> messages.Timestamp:
    return messages.Timestamp(*divmod(viewable(time_ns), 10**9))
