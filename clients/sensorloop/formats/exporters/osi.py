"""OSI traces, one for each channel."""

from pathlib import Path

from sensorloop.channel import Channel
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.osi_messages import MessageType, type_named
from sensorloop.formats.osi_trace import write_trace


def write(outflow: Outflow, path: Path) -> None:
    outflow.keep(_type_of, "OSI messages")
    packed = path.suffix.lower() in (".xz", ".gz")
    for name, own in outflow.files(path, "".join(path.suffixes[-1 - packed :])):
        with write_trace(own) as add:
            for _, sample in outflow.samples(name):
                add("", _type_of(sample.info), bytes(sample.payload))


def _type_of(channel: Channel) -> MessageType | None:
    name = channel.schema.name if channel.schema and channel.encoding == "protobuf" else ""
    return type_named(name) if name.startswith("osi3.") else None
