"""The OSI channels of an MCAP file, as the standard's multi-channel trace format has them."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import google.protobuf
import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader
from mcap.writer import Writer

from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.osi_messages import (
    OSI_VERSION,
    MessageType,
    nanoseconds,
    schema_of,
    type_named,
    version_text,
)
from sensorloop.protobuf import parse

MAGIC = b"\x89MCAP0\r\n"
MAX_RECORD_BYTES = 1 << 30

_TRACE = "net.asam.osi.trace"
# What the library and its decompressors raise for bytes that make no sense.
_DAMAGE = McapError, ValueError, KeyError, RuntimeError, struct.error, zstandard.ZstdError
_TOO_LARGE = OverflowError, MemoryError


def channels_in(path: Path) -> dict[str, MessageType]:
    """The type of each OSI channel, by topic. Its schema says so; many files lack the metadata."""
    with _opened(path) as file:
        summary = SeekingReader(file, record_size_limit=MAX_RECORD_BYTES).get_summary()
        schemas, channels = (summary.schemas, summary.channels) if summary else ({}, {})
        if not (schemas and channels):
            file.seek(0)
            for record in _records(file):
                if isinstance(record, records.Schema):
                    schemas[record.id] = record
                elif isinstance(record, records.Channel):
                    channels[record.id] = record
        found = {
            channel.topic: kind
            for channel in channels.values()
            if channel.schema_id
            and channel.message_encoding == "protobuf"
            and (kind := type_named(schemas[channel.schema_id].name))
        }
    if not found:
        raise InvalidError(f"{path} has no channel of OSI messages")
    return found


def read_channel(path: Path, topic: str) -> Iterator[bytes]:
    """In the order of the file, which needs no index and holds one chunk at a time."""
    ids, empty = set(), True
    with _opened(path) as file:
        for record in _records(file):
            if isinstance(record, records.Channel) and record.topic == topic:
                ids.add(record.id)
            elif isinstance(record, records.Message) and record.channel_id in ids:
                empty = False
                yield record.data
    if empty:
        raise InvalidError(f"{path}: the channel {topic} is empty")


def _records(file: IO[bytes]) -> Iterator[records.McapRecord]:
    return StreamReader(file, validate_crcs=True, record_size_limit=MAX_RECORD_BYTES).records


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with file_errors(path), path.open("rb") as file:
        end = file.seek(-len(MAGIC), os.SEEK_END)
        if end == 0 or file.read() != MAGIC:
            raise InvalidError(f"{path} is cut off: it lacks the end of an MCAP file")
        file.seek(0)
        try:
            yield file
        except (*_DAMAGE, *_TOO_LARGE) as error:
            raise InvalidError(f"{path} is damaged: {error or type(error).__name__}") from None


class McapWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._writer = Writer(file)
        self._writer.start(library="sensorloop")
        self._schemas: dict[MessageType, int] = {}
        self._channels: dict[str, tuple[int, MessageType]] = {}
        self._versions: list[str] = []

    def write(self, topic: str, kind: MessageType, data: bytes) -> None:
        message = parse(kind, data)
        if topic not in self._channels:
            version = message.version if message.HasField("version") else OSI_VERSION
            self._channels[topic] = self._register(topic, kind, version_text(version)), kind
        channel, holds = self._channels[topic]
        if holds is not kind:
            raise InvalidError(f"the channel {topic} holds {holds.__name__}, not {kind.__name__}")
        if not 0 <= (time_ns := nanoseconds(message.timestamp)) < 1 << 64:
            raise InvalidError(f"MCAP cannot hold the time {time_ns / 1e9:g} s")
        self._writer.add_message(channel, log_time=time_ns, data=data, publish_time=time_ns)

    def close(self) -> None:
        own, protobuf = version_text(OSI_VERSION), google.protobuf.__version__
        versions = sorted(self._versions or [own], key=lambda text: [*map(int, text.split("."))])
        self._writer.add_metadata(
            _TRACE,
            {
                "version": own,
                "min_osi_version": versions[0],
                "max_osi_version": versions[-1],
                "min_protobuf_version": protobuf,
                "max_protobuf_version": protobuf,
            },
        )
        self._writer.finish()  # type: ignore[no-untyped-call]

    def _register(self, topic: str, kind: MessageType, version: str) -> int:
        if kind not in self._schemas:
            schema = schema_of(kind)
            self._schemas[kind] = self._writer.register_schema(schema.name, "protobuf", schema.data)
        self._versions.append(version)
        metadata = {
            f"{_TRACE}.channel.osi_version": version,
            f"{_TRACE}.channel.protobuf_version": google.protobuf.__version__,
        }
        return self._writer.register_channel(topic, "protobuf", self._schemas[kind], metadata)
