"""An indexed, compressed MCAP file from columns of messages.

The library's writer takes one message at a time, on one thread. This uses its records, and builds
whole chunks with NumPy, on several.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import zstandard
from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode

from sensorloop.batch import ARRIVAL, OFFSET, PUBLISH, SEQUENCE, SIZE, TIME, Ints, windows_of
from sensorloop.channel import Schema
from sensorloop.errors import LimitError
from sensorloop.formats.mcap_records import CHUNK, MAGIC, MESSAGE, PREFIX, checksum
from sensorloop.formats.parallel import in_parallel
from sensorloop.formats.topics import Topic

CHUNK_BYTES = 1 << 20
MAX_TOPICS = 65535

_COMPRESSION = b"zstd"
# From so many payloads of one size on, they are copied with one call.
_MANY = 8


class Messages(NamedTuple):
    """Of one topic. Those of equal time go into the file by their ARRIVAL."""

    topic: int
    rows: Ints
    data: memoryview


class _Chunk(NamedTuple):
    times: tuple[int, int]
    size: int
    crc: int
    packed: bytes
    indexes: dict[int, Ints]
    """By topic: each message's time, and its offset in the chunk."""


class McapFile:
    def __init__(self, file: IO[bytes], profile: str) -> None:
        self._file = file
        self._schemas: dict[Schema, records.Schema] = {}
        self._channels: list[records.Channel] = []
        self._chunks: list[records.ChunkIndex] = []
        self._attachments: list[records.AttachmentIndex] = []
        self._metadata: list[records.MetadataIndex] = []
        self._counts: Counter[int] = Counter()
        file.write(MAGIC)
        self._write(records.Header(profile, "sensorloop"))

    def topic(self, topic: Topic) -> int:
        if len(self._channels) >= MAX_TOPICS:
            raise LimitError(f"an MCAP file holds at most {MAX_TOPICS} topics")
        name, encoding, schema, metadata = topic
        if schema and schema not in self._schemas:
            self._schemas[schema] = records.Schema(id=len(self._schemas) + 1, **schema._asdict())
            self._write(self._schemas[schema])
        number, schema_id = len(self._channels) + 1, self._schemas[schema].id if schema else 0
        self._channels.append(records.Channel(number, name, encoding, dict(metadata), schema_id))
        self._write(self._channels[-1])
        return number

    def attach(self, name: str, media_type: str, time_ns: int, content: bytes) -> None:
        place = self._write(records.Attachment(time_ns, time_ns, name, media_type, content))
        index = records.AttachmentIndex(*place, time_ns, time_ns, len(content), name, media_type)
        self._attachments.append(index)

    def metadata(self, name: str, fields: dict[str, str]) -> None:
        place = self._write(records.Metadata(name, fields))
        self._metadata.append(records.MetadataIndex(*place, name))

    def add(self, steps: Iterable[Sequence[Messages]]) -> None:
        """Each step is later than the one before. `topic` may be called while they are made."""
        for chunk in in_parallel(_chunk_of, _gathered(steps)):
            start, stored = self._file.tell(), len(chunk.packed)
            head = CHUNK.pack(*chunk.times, chunk.size, chunk.crc, len(_COMPRESSION))
            head += _COMPRESSION + stored.to_bytes(8, "little")
            self._file.writelines(
                [PREFIX.pack(Opcode.CHUNK, len(head) + stored), head, chunk.packed]
            )
            end, offsets = self._file.tell(), {}
            for topic, index in chunk.indexes.items():
                offsets[topic] = self._file.tell()
                self._file.write(PREFIX.pack(Opcode.MESSAGE_INDEX, 6 + index.nbytes))
                self._file.write(struct.pack("<HI", topic, index.nbytes) + index.tobytes())
                self._counts[topic] += len(index)
            self._chunks.append(
                records.ChunkIndex(
                    chunk_length=end - start,
                    chunk_start_offset=start,
                    compression=_COMPRESSION.decode(),
                    compressed_size=stored,
                    message_start_time=chunk.times[0],
                    message_end_time=chunk.times[1],
                    message_index_length=self._file.tell() - end,
                    message_index_offsets=offsets,
                    uncompressed_size=chunk.size,
                )
            )

    def finish(self) -> None:
        self._write(records.DataEnd(0))
        statistics = records.Statistics(
            attachment_count=len(self._attachments),
            channel_count=len(self._channels),
            channel_message_counts=self._counts,
            chunk_count=len(self._chunks),
            message_count=self._counts.total(),
            message_start_time=min((c.message_start_time for c in self._chunks), default=0),
            message_end_time=max((c.message_end_time for c in self._chunks), default=0),
            metadata_count=len(self._metadata),
            schema_count=len(self._schemas),
        )
        groups: dict[Opcode, Iterable[records.McapRecord]] = {
            Opcode.SCHEMA: self._schemas.values(),
            Opcode.CHANNEL: self._channels,
            Opcode.STATISTICS: [statistics],
            Opcode.CHUNK_INDEX: self._chunks,
            Opcode.ATTACHMENT_INDEX: self._attachments,
            Opcode.METADATA_INDEX: self._metadata,
        }
        start, summary, offsets = self._file.tell(), bytearray(), []
        for opcode, members in groups.items():
            if group := _bytes_of(members):
                offsets.append(records.SummaryOffset(opcode, start + len(summary), len(group)))
                summary += group
        # The checksum covers the footer up to itself.
        summary += _bytes_of([*offsets, records.Footer(start, start + len(summary), 0)])[:-4]
        self._file.writelines([summary, checksum(bytes(summary)).to_bytes(4, "little"), MAGIC])

    def _write(self, record: records.McapRecord) -> tuple[int, int]:
        """Returns its offset and its length."""
        return self._file.tell(), self._file.write(_bytes_of([record]))


def _bytes_of(some: Iterable[records.McapRecord]) -> bytes:
    builder = RecordBuilder()
    for record in some:
        record.write(builder)
    return bytes(builder.end())


def _gathered(steps: Iterable[Sequence[Messages]]) -> Iterator[list[Messages]]:
    parts, size = list[Messages](), 0
    for step in steps:
        parts += step
        size += sum(int(p.rows[:, SIZE].sum()) + MESSAGE.itemsize * len(p.rows) for p in step)
        if size >= CHUNK_BYTES:
            yield parts
            parts, size = [], 0
    if size:
        yield parts


def _chunk_of(parts: list[Messages]) -> _Chunk:
    def column(index: int) -> Ints:
        return np.concatenate([part.rows[:, index] for part in parts])

    times, counts = column(TIME), [len(part.rows) for part in parts]
    heads, lengths = np.empty(len(times), MESSAGE), column(SIZE) + MESSAGE.itemsize
    heads["opcode"], heads["length"] = Opcode.MESSAGE, lengths - PREFIX.size
    heads["channel"] = topics = np.repeat([part.topic for part in parts], counts)
    heads["log_time"], heads["publish_time"] = times, column(PUBLISH)
    heads["sequence"] = column(SEQUENCE)
    order, starts = np.lexsort((column(ARRIVAL), times)), np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]
    content = np.empty(lengths.sum(), np.uint8).data
    windows_of(content, MESSAGE.itemsize)[starts] = heads.view(f"V{MESSAGE.itemsize}")
    for part, places in zip(parts, np.split(starts, np.cumsum(counts)[:-1]), strict=True):
        _scatter(part, content, places + MESSAGE.itemsize)
    entries = np.column_stack((times, starts))[order]
    by_topic = np.argsort(topics := topics[order], kind="stable")
    numbers, firsts = np.unique(topics[by_topic], return_index=True)
    indexes = dict(zip(numbers.tolist(), np.split(entries[by_topic], firsts[1:]), strict=True))
    packed = zstandard.compress(content)
    span = entries.item(0, 0), entries.item(-1, 0)
    return _Chunk(span, len(content), checksum(content), packed, indexes)


def _scatter(part: Messages, content: memoryview, places: Ints) -> None:
    sizes, offsets = part.rows[:, SIZE], part.rows[:, OFFSET]
    kinds = set(sizes.tolist())
    if len(sizes) < _MANY * len(kinds):
        for place, at, size in zip(places.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            content[place : place + size] = part.data[at : at + size]
        return
    for size in filter(None, kinds):
        same = sizes == size
        windows_of(content, size)[places[same]] = windows_of(part.data, size)[offsets[same]]
