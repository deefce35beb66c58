"""MCAP files, read from start to end, so that no index is needed and a cut costs only the cut.

Messages are never made into objects: their headers are gathered into a table, chunk by chunk.
"""

import json
import struct
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode

from sensorloop.batch import (
    FLAGS,
    OFFSET,
    PUBLISH,
    SEQUENCE,
    SIZE,
    TIME,
    Ints,
    new_rows,
    windows_of,
)
from sensorloop.channel import Schema
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.formats.importers.compression import decompressed, salvaged
from sensorloop.formats.importers.intake import CUT_OFF, DAMAGED, STEP_BYTES, Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.mcap_records import CHUNK, MAGIC, MESSAGE, PREFIX, checksum
from sensorloop.formats.parallel import in_parallel
from sensorloop.formats.topics import METADATA_RECORD, Topic, channel_of, video_in
from sensorloop.media.video import is_keyframe
from sensorloop.messages import protobuf
from sensorloop.rec.mapped import map_file
from sensorloop.sample import Flag

_MESSAGE, _CHUNK, _MESSAGE_INDEX = int(Opcode.MESSAGE), int(Opcode.CHUNK), int(Opcode.MESSAGE_INDEX)
_SMALL_BYTES = STEP_BYTES // 8


class _Part(NamedTuple):
    """A chunk's body, or records outside chunks."""

    start: int
    end: int
    chunk: bool


def read(source: Source, intake: Intake) -> None:
    reader = _Reader(source, intake)
    mapped = map_file(source.path)
    file, small, size = memoryview(mapped), list[bytes | memoryview](), 0
    for part, content in in_parallel(partial(_unpacked, intake.path, file), _parts(file, intake)):
        intake.reached(min(part.end, len(file)), mapped)
        if content is None:
            intake.skip(DAMAGED, part.end - part.start)
            continue
        # A round has a fixed cost, which small chunks share.
        if small and (size > STEP_BYTES or len(content) > _SMALL_BYTES):
            reader.take(memoryview(b"".join(small)))
            small, size = [], 0
        if len(content) > _SMALL_BYTES:
            reader.take(memoryview(content))
        else:
            small.append(content)
            size += len(content)
    reader.take(memoryview(b"".join(small)))


def _parts(file: memoryview, intake: Intake) -> Iterator[_Part]:
    start = at = len(MAGIC)
    unpack, last = PREFIX.unpack_from, len(file) - PREFIX.size
    while at <= last:
        opcode, length = unpack(file, at)
        end = at + PREFIX.size + length
        if not opcode or opcode == Opcode.FOOTER or (end > len(file) and opcode != _CHUNK):
            break
        if opcode in (_CHUNK, _MESSAGE_INDEX) or end - start > STEP_BYTES:
            if start < at:
                yield _Part(start, at, False)
            if opcode == _CHUNK:
                yield _Part(at + PREFIX.size, end, True)
            start = end if opcode in (_CHUNK, _MESSAGE_INDEX) else at
        at = end
    if start < at:
        yield _Part(start, at, False)
    if at <= last and opcode == Opcode.FOOTER and file[end : end + len(MAGIC)] == MAGIC:
        intake.skip("bytes after the file's end", len(file) - end - len(MAGIC))
    elif file[-len(MAGIC) :] != MAGIC or len(file) == len(MAGIC):
        intake.note("it is cut off")
        intake.skip(CUT_OFF, len(file) - at)
    else:
        raise InvalidError(f"{intake.path} is damaged after byte {min(at, start, len(file))}")


def _unpacked(path: Path, file: memoryview, part: _Part) -> tuple[_Part, bytes | memoryview | None]:
    body = file[part.start : part.end]
    if not part.chunk:
        return part, body
    whole = part.end <= len(file)
    if len(body) < CHUNK.size:
        return part, None if whole else b""
    _, _, size, crc, length = CHUNK.unpack_from(body)
    method = str(body[CHUNK.size :][: min(length, 16)], "latin-1")
    stored = int.from_bytes(body[CHUNK.size + length :][:8], "little")
    packed = body[CHUNK.size + length + 8 :]
    if method not in ("", "zstd", "lz4"):
        if method.isascii() and method.isalnum() and stored == len(packed):
            raise InvalidError(f"{path} is compressed with {method}; import reads zstd and lz4")
        return part, None if whole else b""
    if not whole:
        return part, salvaged(method, packed)
    content = decompressed(method, packed[:stored], size)
    return part, content if content is not None and crc in (0, checksum(content)) else None


class _Reader:
    def __init__(self, source: Source, intake: Intake) -> None:
        self._source, self._intake = source, intake
        self._schemas: dict[int, Schema] = {}
        self._inlets: dict[int, Inlet] = {}
        self._videos: dict[int, Schema] = {}

    def take(self, data: memoryview) -> None:
        """Takes records, of which the last may be cut off."""
        starts: list[int] = []
        at, unpack, last, size = 0, PREFIX.unpack_from, len(data) - PREFIX.size, len(data)
        while at <= last:
            opcode, length = unpack(data, at)
            if (end := at + 9 + length) > size:
                break
            if opcode == _MESSAGE and length >= 22:
                starts.append(at)
            else:
                self._other(opcode, data[at + PREFIX.size : end])
            at = end
        self._intake.skip(CUT_OFF, size - at)
        if not starts:
            return
        places = np.array(starts)
        heads = windows_of(data, MESSAGE.itemsize)[places].view(MESSAGE)
        rows = new_rows(len(heads))
        rows[:, TIME], rows[:, PUBLISH] = heads["log_time"], heads["publish_time"]
        rows[:, SEQUENCE] = heads["sequence"]
        rows[:, SIZE] = heads["length"] - (MESSAGE.itemsize - PREFIX.size)
        rows[:, OFFSET] = places + MESSAGE.itemsize
        if (late := rows[:, TIME] < 0).any():
            self._intake.skip("messages logged after the year 2262", int(late.sum()))
            heads, rows = heads[~late], rows[~late]
        if self._videos:
            sound = np.ones(len(rows), bool)
            for place in np.flatnonzero(np.isin(heads["channel"], list(self._videos))):
                sound[place] = self._unwrap(int(heads["channel"][place]), rows[place], data)
            heads, rows = heads[sound], rows[sound]
        self._intake.add_rows(self._inlets, heads["channel"], rows, data)

    def _unwrap(self, number: int, row: Ints, data: memoryview) -> bool:
        """Narrows the `row` of a message of our own video to the packet inside."""
        message = data[row.item(OFFSET) :][: row.item(SIZE)]
        try:
            parsed: Any = protobuf.read(protobuf.class_of(self._videos[number]), message)
        except DecodeError:
            self._intake.skip(DAMAGED, len(message))
            return False
        packet = parsed.data
        row[OFFSET], row[SIZE] = row[OFFSET] + bytes(message).find(packet), len(packet)
        row[FLAGS] = Flag.KEYFRAME * is_keyframe(self._inlets[number].channel.encoding, packet)
        return True

    def _other(self, opcode: int, body: memoryview) -> None:
        if opcode not in (Opcode.SCHEMA, Opcode.CHANNEL, Opcode.ATTACHMENT, Opcode.METADATA):
            return
        stream, intake = ReadDataStream(BytesIO(body)), self._intake
        try:
            if opcode == Opcode.SCHEMA:
                schema = records.Schema.read(stream)
                self._schemas[schema.id] = Schema(schema.name, schema.encoding, schema.data)
            elif opcode == Opcode.CHANNEL:
                self._channel(records.Channel.read(stream))
            elif opcode == Opcode.ATTACHMENT:
                attachment = records.Attachment.read(stream)
                intake.attach(attachment.name, attachment.data, attachment.media_type)
            # ROS 2 keeps counts there, which would be wrong of any other file.
            elif (record := records.Metadata.read(stream)).name != "rosbag2":
                intake.attach(record.name, json.dumps(record.metadata).encode(), METADATA_RECORD)
        except (McapError, UnicodeDecodeError, OverflowError, struct.error):
            intake.skip(DAMAGED, len(body))

    def _channel(self, record: records.Channel) -> None:
        # The summary repeats them all.
        if record.id not in self._inlets:
            schema = self._schemas.get(record.schema_id)
            topic = Topic(record.topic, record.message_encoding, schema, record.metadata)
            name = self._source.named(topic.name)
            if schema and (video := video_in(topic, name)):
                self._videos[record.id], channel = schema, video
            else:
                channel = channel_of(topic, name)
            self._inlets[record.id] = self._intake.inlet(channel, shared=True)
            self._intake.from_mcap.append(self._inlets[record.id])
