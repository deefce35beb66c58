"""The top-level messages of ASAM OSI, and telling one from another by its bytes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages
from osi3.osi_common_pb2 import Timestamp
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_hostvehicledata_pb2 import HostVehicleData
from osi3.osi_motionrequest_pb2 import MotionRequest
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView
from osi3.osi_streamingupdate_pb2 import StreamingUpdate
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate
from osi3.osi_version_pb2 import InterfaceVersion

from sensorloop.channel import Channel, Schema

OSI_VERSION = InterfaceVersion(version_major=3, version_minor=8, version_patch=0)
INVALID_ID = (1 << 64) - 1
JITTER_NS = 1000
"""Simulators' timestamps are off by a nanosecond or so. Times this close count as the same."""
COMPLETE = {"static_content": "in every frame"}
"""The metadata of a channel whose frames need nothing from earlier ones."""
RUN = "simulation_run"
"""A key in a channel's metadata. Static content holds only while its value stays the same."""

MessageType = Any
"""One of the classes in TYPES."""

TYPES: dict[str, MessageType] = {
    "gt": GroundTruth,
    "sv": SensorView,
    "sd": SensorData,
    "tc": TrafficCommand,
    "tu": TrafficUpdate,
    "tcu": TrafficCommandUpdate,
    "hvd": HostVehicleData,
    "mr": MotionRequest,
    "su": StreamingUpdate,
}
"""By the letters that stand for them in the names of traces."""
TRUTHS: tuple[MessageType, ...] = (GroundTruth, SensorView)


def type_named(name: str) -> MessageType | None:
    """The type for "gt", "GroundTruth" or "osi3.GroundTruth", in any letter case."""
    word = name.lower().removeprefix("osi3.").replace("_", "").replace("-", "")
    return next((t for key, t in TYPES.items() if word in (key, t.__name__.lower())), None)


def type_in(channel: Channel) -> MessageType | None:
    """That of a channel's messages, if they are OSI's."""
    name = channel.schema.name if channel.schema and channel.encoding == "protobuf" else ""
    return type_named(name) if name.startswith("osi3.") else None


def types_that_fit(messages: Sequence[bytes]) -> list[MessageType]:
    """The types that account for most of the bytes; none if that is under half of them.

    Nothing in a message names its type, and the wrong one often parses too. It then leaves fields
    that it does not know, and the right one does so only for those of a later version.
    """
    known: dict[MessageType, int] = {}
    for kind in TYPES.values():
        with suppress(DecodeError):
            parsed = [kind.FromString(message) for message in messages]
            for message in parsed:
                message.DiscardUnknownFields()
            known[kind] = sum(message.ByteSize() for message in parsed)
    most = max(known.values(), default=0)
    enough = 2 * most > sum(map(len, messages))
    return [kind for kind, size in known.items() if size == most and enough]


def nanoseconds(timestamp: Timestamp) -> int:
    return timestamp.seconds * 10**9 + timestamp.nanos


@cache
def time_reader(kind: MessageType) -> Callable[[bytes | memoryview], int]:
    """A function that gives a serialized message's time, and parses nothing else."""
    file = FileDescriptorProto(name="stamp.proto", dependency=[Timestamp.DESCRIPTOR.file.name])
    field = file.message_type.add(name="Stamp").field.add(name="timestamp")
    field.type_name = f".{Timestamp.DESCRIPTOR.full_name}"
    field.number = kind.DESCRIPTOR.fields_by_name["timestamp"].number
    stamp: Any = GetMessages([*FileDescriptorSet.FromString(schema_of(kind).data).file, file])[
        "Stamp"
    ]
    return lambda data: nanoseconds(stamp.FromString(data).timestamp)


def timestamp(time_ns: int) -> Timestamp:
    return Timestamp(seconds=time_ns // 10**9, nanos=time_ns % 10**9)


def version_text(version: InterfaceVersion) -> str:
    return f"{version.version_major}.{version.version_minor}.{version.version_patch}"


def osi_channel(name: str, message: MessageType, **fields: Any) -> Channel:
    """A channel of OSI messages, on the simulation's clock unless `fields` say otherwise."""
    fields = {"clock": "simulation", "simulated": True, **fields}
    return Channel(name, "protobuf", kind="osi", schema=schema_of(message), **fields)


@cache
def schema_of(message: MessageType) -> Schema:
    """A protobuf type with all its definitions, so that a recording can be read without them."""
    files: dict[str, FileDescriptor] = {}

    def collect(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            if dependency.name not in files:
                collect(dependency)
        files[file.name] = file

    collect(message.DESCRIPTOR.file)
    definitions = FileDescriptorSet()
    for file in files.values():
        definitions.file.add().ParseFromString(file.serialized_pb)
    return Schema(message.DESCRIPTOR.full_name, "protobuf", definitions.SerializeToString())
