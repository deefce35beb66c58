"""ROS 2 bags in SQLite, which every distribution plays."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorloop.channel import Channel, Schema
from sensorloop.errors import DecodeError, Error, StorageError
from sensorloop.extras import extra
from sensorloop.formats.exporters.outflow import UNDECODABLE, Outflow, file_names
from sensorloop.formats.exporters.ros2_messages import Conversion, conversions_of
from sensorloop.formats.names import distinct
from sensorloop.formats.topics import QOS, topic_of

with extra("ros", "a ROS 2 bag"):
    from rosbags import interfaces as ros
    from rosbags.rosbag2 import ReaderError, Writer
    from rosbags.rosbag2.metadata import parse_qos
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

# The last in which Humble can read a topic's quality of service.
VERSION = 8

_NO_HASH = f"RIHS00_{0:064}"
_FOREVER = ros.QosTime(9223372036, 854775807)
_LATCHED = ros.Qos(
    ros.QosHistory.KEEP_LAST, 1, ros.QosReliability.RELIABLE, ros.QosDurability.TRANSIENT_LOCAL,
    _FOREVER, _FOREVER, ros.QosLiveliness.AUTOMATIC, _FOREVER, False,
)  # fmt: skip


def write(outflow: Outflow, path: Path) -> None:
    """`path` is a .db3 file, or else stands for the bag's folder, which is its parent."""
    outflow.avoid_negative_times()
    conversions = {channel: _conversions(outflow, channel) for channel in outflow.channels}
    if outflow.channels:
        outflow.keep(conversions.get, "data that ROS 2 can hold")
    topics = dict(zip(outflow.totals, distinct(map(_ros_name, outflow.totals)), strict=True))
    with _bag(path) as bag:
        connections: dict[tuple[str, str], ros.Connection] = {}
        routes: dict[int, list[tuple[ros.Connection, Conversion]]] = {}
        for channel in outflow.channels:
            name = topic_of(channel).name if channel.encoding == "cdr" else topics[channel.name]
            for conversion in conversions[channel]:
                key = name + conversion.suffix, conversion.schema.name
                if key not in connections:
                    connections[key] = _connect(bag, key[0], conversion.schema, channel)
                routes.setdefault(id(channel), []).append((connections[key], conversion))
        time_ns = 0
        for time_ns, sample in outflow.samples():
            for connection, conversion in routes[id(sample.decoder.channel)]:
                try:
                    for data in conversion.convert(sample, time_ns):
                        bag.write(connection, time_ns, data)
                except DecodeError:
                    if conversion.suffix:
                        outflow.report.skip(sample.channel, f"extra messages for {UNDECODABLE}")
                    else:
                        outflow.skip(sample.channel)
        for connection, conversion in (route for some in routes.values() for route in some):
            with suppress(DecodeError):
                for data in conversion.finish():
                    bag.write(connection, time_ns, data)


def _conversions(outflow: Outflow, channel: Channel) -> list[Conversion]:
    found: list[Conversion] = []
    try:
        for conversion in conversions_of(channel):
            found.append(conversion)
            if outflow.extra_topics is False:
                break
    except Error as error:
        outflow.note(channel, error)
    return found


@contextmanager
def _bag(path: Path) -> Iterator[Writer]:
    # rosbags puts its path into a URI as it is, where a # or a ? in it would lead elsewhere.
    folder, (name,) = os.open(path.parent, os.O_RDONLY), file_names([path.stem])
    draft = Path(f"/proc/self/fd/{folder}/.bag/{name}")
    try:
        with Writer(draft, version=VERSION) as bag:  # type: ignore[arg-type]
            yield bag
        if path.suffix.lower() == ".db3":
            (draft / f"{name}.db3").rename(path)
        else:
            for file in draft.iterdir():
                file.rename(path.with_name(file.name))
    except sqlite3.Error as error:
        raise StorageError(f"{path.name}: {error}") from None
    finally:
        os.close(folder)


def _ros_name(channel: str) -> str:
    parts = (re.sub(r"\W+", "_", part, flags=re.A) for part in channel.split("/") if part)
    return "/" + "/".join(f"n{part}" if part[0].isdigit() else part for part in parts)


def _connect(bag: Writer, topic: str, schema: Schema, channel: Channel) -> ros.Connection:
    offered = [_LATCHED] * channel.latched
    with suppress(ReaderError, KeyError, TypeError, AttributeError):
        offered = parse_qos(channel.metadata.get(QOS, "")) or offered
    text = schema.data.decode(errors="replace")
    digest = channel.metadata.get("topic_type_hash") or _hash_of(schema.name, text)
    return bag.add_connection(
        topic, schema.name, msgdef=text, rihs01=digest, offered_qos_profiles=offered
    )


def _hash_of(name: str, definition: str) -> str:
    # The parser raises whatever it runs into, and a bag plays without the hash.
    with suppress(Exception):
        if definition:
            types = get_typestore(Stores.EMPTY)
            types.fielddefs |= get_types_from_msg(definition, name)
            return types.hash_rihs01(name)
    return _NO_HASH
