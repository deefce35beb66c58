"""ROS 1 bags, read from start to end. rosbags' own reader needs the index, and holds all of it."""

import struct
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from itertools import permutations
from typing import NamedTuple

import numpy as np

from sensorloop.batch import OFFSET, PUBLISH, SIZE, TIME, new_rows, windows_of
from sensorloop.channel import Schema
from sensorloop.errors import InvalidError
from sensorloop.extras import extra
from sensorloop.formats.importers.compression import decompressed, salvaged
from sensorloop.formats.importers.intake import CUT_OFF, DAMAGED, STEP_BYTES, Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.parallel import in_parallel
from sensorloop.formats.topics import Topic, channel_of
from sensorloop.rec.mapped import map_file

with extra("ros", "a ROS 1 bag"):
    from rosbags.rosbag1.reader import Header, ReaderError, RecordType

MAGIC = b"#ROSBAG V2.0\n"

_length = struct.Struct("<I").unpack_from
# A message's header has three fields, in any order. Each is a length, a name and a value.
_FIELDS = {"op": ("S8", None), "conn": ("S9", "<u4"), "time": ("S9", "(2,)<u4")}
_MARKS = {"op": b"\4\0\0\0op=\2", "conn": b"\x09\0\0\0conn=", "time": b"\x0d\0\0\0time="}
_HEADERS = [
    np.dtype(
        [
            member
            for name in order
            for member in zip((f"{name}=", name), _FIELDS[name], strict=True)
            if member[1]
        ]
    )
    for order in permutations(_FIELDS)
]
_HEADER_BYTES = _HEADERS[0].itemsize


class _Part(NamedTuple):
    """Records, as they are stored."""

    start: int
    end: int
    compression: str = "none"
    size: int | None = 0
    """Once decompressed; None if they are cut off."""


def read(source: Source, intake: Intake) -> None:
    mapped = map_file(source.path)
    file, inlets = memoryview(mapped), dict[int, Inlet]()
    if not MAGIC.startswith(file[: len(MAGIC)]):
        raise InvalidError(f"{source.path} is no ROS bag of version 2.0; `rosbag fix` converts it")
    for part, content in in_parallel(partial(_unpacked, file), _parts(file, intake)):
        if content is None:
            intake.skip(DAMAGED, part.end - part.start)
        else:
            _take(memoryview(content), inlets, source, intake)
        intake.reached(part.end, mapped)


def _parts(file: memoryview, intake: Intake) -> Iterator[_Part]:
    start = at = len(MAGIC)
    indexed = False
    while at + 4 <= len(file) and (body := at + 8 + _length(file, at)[0]) <= len(file):
        end = body + _length(file, body - 4)[0]
        try:
            header = Header.read(BytesIO(file[at:body]))
            kind = header.get_uint8("op")
            if kind == RecordType.BAGHEADER:
                indexed = 0 < header.get_uint64("index_pos") <= len(file)
                if header.get("encryptor"):
                    raise InvalidError(f"{intake.path} is encrypted; `rosbag decrypt` opens it")
            elif kind == RecordType.CHUNK:
                method, size = header.get_string("compression"), header.get_uint32("size")
                if method not in ("none", "bz2", "lz4"):
                    raise ReaderError(method)
        except (ReaderError, UnicodeDecodeError):
            if indexed:
                raise InvalidError(f"{intake.path} is damaged at byte {at}") from None
            break
        if kind not in (RecordType.MSGDATA, RecordType.CONNECTION) or at - start > STEP_BYTES:
            if start < at:
                yield _Part(start, at)
            start = at if kind in (RecordType.MSGDATA, RecordType.CONNECTION) else end
        if kind == RecordType.CHUNK:
            # The chunk that a recorder was writing when it died says that it is empty.
            if end > len(file) or (end == body and method != "none"):
                intake.note("it is cut off")
                yield _Part(body, len(file), method, None)
                return
            yield _Part(body, end, method, size)
        if end > len(file):
            break
        at = end
    if start < at:
        yield _Part(start, at)
    if at != len(file) or not indexed:
        intake.note("it is cut off")
        intake.skip(CUT_OFF, len(file) - at)


def _unpacked(file: memoryview, part: _Part) -> tuple[_Part, bytes | memoryview | None]:
    stored = file[part.start : part.end]
    if part.size is None:
        return part, salvaged(part.compression, stored)
    return part, decompressed(part.compression, stored, part.size)


def _take(data: memoryview, inlets: dict[int, Inlet], source: Source, intake: Intake) -> None:
    starts, at, size = [], 0, len(data)
    try:
        while (end := (body := at + 8 + _length(data, at)[0]) + _length(data, body - 4)[0]) <= size:
            starts.append(at)
            at = end
    except struct.error:
        pass
    intake.skip(CUT_OFF, size - at)
    bounds = np.array([*starts, at])
    places, ends = bounds[:-1], bounds[1:]
    rows, ids = new_rows(len(places)), np.full(len(places), -1)
    rows[:, OFFSET] = places + _HEADER_BYTES + 8
    rows[:, SIZE] = ends - rows[:, OFFSET]
    unknown = np.flatnonzero(rows[:, SIZE] >= 0)
    for dtype in _HEADERS:
        if not len(unknown):
            break
        heads = windows_of(data, _HEADER_BYTES)[places[unknown] + 4].view(dtype)
        fits = np.logical_and.reduce([heads[f"{name}="] == mark for name, mark in _MARKS.items()])
        ids[unknown[fits]] = heads["conn"][fits]
        rows[unknown[fits], TIME] = heads["time"][fits].astype(np.int64) @ [10**9, 1]
        unknown = unknown[~fits]
    for start, end in zip(places[ids < 0].tolist(), ends[ids < 0].tolist(), strict=True):
        try:
            number, topic = _connection(BytesIO(data[start:end]))
        except (ReaderError, UnicodeDecodeError, KeyError):
            intake.skip(DAMAGED, end - start)
            continue
        if number not in inlets:
            inlets[number] = intake.inlet(channel_of(topic, source.named(topic.name)), shared=True)
    rows[:, PUBLISH] = rows[:, TIME]
    intake.add_rows(inlets, ids[ids >= 0], rows[ids >= 0], data)


def _connection(record: BytesIO) -> tuple[int, Topic]:
    header, fields = Header.read(record), Header.read(record)
    schema = Schema(fields.get_string("type"), "ros1msg", fields.pop("message_definition"))
    metadata = {key: fields.get_string(key) for key in fields if key not in ("type", "topic")}
    return header.get_uint32("conn"), Topic(header.get_string("topic"), "ros1", schema, metadata)
