"""One file of a recording, and the two levels of its index."""

import mmap
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from struct import error as StructError
from typing import Any, TypeVar
from weakref import WeakValueDictionary, ref

import numpy as np
from google.protobuf.message import DecodeError

from sensorloop.batch import SIZE, Batch
from sensorloop.channel import CLOCKS, Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import DamagedError, LimitError, NotFoundError
from sensorloop.rec import format as rec
from sensorloop.rec import index, samples_block
from sensorloop.rec.annotations import from_json
from sensorloop.rec.clocks import Reading, latched_clocks
from sensorloop.rec.codec import Opener
from sensorloop.rec.format import ENTRY, NO_CHANNEL, Block, Type
from sensorloop.rec.index import Entries, Mask
from sensorloop.rec.mapped import map_file, read_header
from sensorloop.rec.scan import Unsound, last_marker, scan
from sensorloop.v1 import channel_pb2

T = TypeVar("T")
Filter = Callable[[Entries], Mask]

# Each mapping takes a descriptor, and a recording can have thousands of segments.
MAX_MAPPED = 64
# What a parser raises on a block that has the right checksum and the wrong content.
MALFORMED = (ValueError, LookupError, StructError, DecodeError, LimitError)
# Stands for the index block that the last blocks of an unclosed file do not have yet.
TAIL = 0

# Every segment repeats the descriptions.
_parsed: WeakValueDictionary[bytes, Channel] = WeakValueDictionary()


def parse_channel(body: bytes) -> Channel:
    if not (channel := _parsed.get(body)):
        channel = _parsed[body] = Channel.from_proto(channel_pb2.Channel.FromString(body))
    return channel


def parse_clock(block: Block) -> tuple[str, int]:
    """The clock, and the host's time at its reading."""
    host_ns, number = rec.CLOCK.unpack_from(block.body)
    return dict(enumerate(CLOCKS, 1))[number], host_ns


def parse_samples(block: Block, channel: Channel, opener: Opener) -> Batch:
    rows, payload_bytes, stored_bytes = samples_block.decode(block)
    if channel.sample_bytes or channel.dtype is not None:
        for size in set(rows[:, SIZE].tolist()):
            channel.check_size(size)
    if len(payloads := opener.content(block, stored_bytes)) != payload_bytes:
        raise ValueError(f"it holds {len(payloads)} bytes, and declares {payload_bytes}")
    return Batch.packed(channel, rows, payloads)


class Segment:
    """Opening reads the summary alone; index blocks and samples are read when asked for."""

    def __init__(
        self, path: Path, key: bytes | None = None, mapped: "deque[ref[Segment]] | None" = None
    ) -> None:
        """`mapped` has the segments of the same recording whose files are mapped now."""
        self.path = path
        self._mapped = deque() if mapped is None else mapped
        self._view: memoryview | None = None
        file = map_file(path)
        self.size = len(file)
        self.header = read_header(path, file)
        self._keep(file)
        self.closed = False
        self.sound_end = self.size
        """Where a write begins that was cut off, if there is one."""
        self.crash_offset = 0
        """Not 0 if the file was closed or sealed after a crash."""
        self.continues = False
        """Whether the segment before it is there, so that its carried blocks are repeats."""
        self.summary: Entries = np.zeros(0, ENTRY)
        self.tail: Entries = np.zeros(0, ENTRY)
        self.channels: dict[int, Channel] = {}
        self.clocks: dict[str, Reading] = {}
        self.latched_clocks: set[str] = set()
        if self.header:
            self.opener = Opener(path, self.header, key)
            if not self._read_summary():
                self._follow_index(file, self.header)
            self._read_descriptions()

    @property
    def sealed(self) -> bool:
        return self.closed and bool(self.header and any(self.header.seal))

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        """The keys of `channels`, by name."""
        found: dict[str, list[int]] = {}
        for number, channel in self.channels.items():
            found.setdefault(channel.name, []).append(number)
        return found

    def select(self, entries: Entries, wanted: Filter) -> Entries:
        """The entries that are `wanted`, and no repeats."""
        mask = wanted(entries)
        return entries[mask & ~index.carried(entries) if self.continues else mask]

    def entries_at(self, offset: int, wanted: Filter) -> Entries:
        """Those of one index block, which the summary names by its `offset`."""
        return self.select(self.tail if offset == TAIL else self._index(offset)[1], wanted)

    def entries(self, wanted: Filter) -> Entries:
        """The entries that are `wanted`. It must also hold for the summary of any such entry."""
        found = [self.entries_at(offset, wanted) for offset in self._indexes(wanted)]
        return np.concatenate([np.zeros(0, ENTRY), *found])

    def batch(self, offset: int) -> Batch:
        with self._reading(offset):
            block = self._block(offset, Type.SAMPLES)
            return parse_samples(block, self.channels[block.channel], self.opener)

    def latched(self) -> Iterator[Batch]:
        """A copy of each latched channel's last sample."""
        numbers = [n for n, c in self.channels.items() if c.latched and c.encoding not in VIDEO]
        return self.last_samples(numbers)

    def last_samples(self, numbers: list[int]) -> Iterator[Batch]:
        """A copy of the last sample of each of those channels, in the order of the file."""
        if not numbers:
            return
        found = self.entries(lambda e: (e["type"] == Type.SAMPLES) & np.isin(e["channel"], numbers))
        for offset in sorted(dict(found[["channel", "offset"]].tolist()).values()):
            last = self.batch(offset).take(slice(-1, None)).repacked()
            yield last._replace(data=memoryview(bytes(last.data)))

    def annotations(self, kind: Type, parse: Callable[[memoryview, int], T]) -> Iterator[T]:
        """What `parse` makes of the content and the timestamp of each MARK or ATTACHMENT."""
        for offset in self.entries(lambda e: e["type"] == kind)["offset"].tolist():
            with self._reading(offset):
                block = self._block(offset, kind)
                parsed = parse(self.opener.content(block), block.time_ns)
            yield parsed

    def notes(self, kind: str | None = None) -> Iterator[dict[str, Any]]:
        """The notes of one type or of all, newest first, each with its `host_time_ns`."""

        def is_note(entries: Entries) -> Mask:
            mask: Mask = entries["type"] == Type.NOTE
            return mask

        for place in reversed(self._indexes(is_note)):
            for offset in self.entries_at(place, is_note)["offset"][::-1].tolist():
                with self._reading(offset):
                    block = self._block(offset, Type.NOTE)
                    note = from_json(block.body, type=str)
                if kind in (None, note["type"]):
                    yield note | {"host_time_ns": block.time_ns}

    @property
    def _data(self) -> memoryview:
        if view := self._view:
            return view
        file = map_file(self.path)
        header = read_header(self.path, file)
        if not (header and self.header and header.file_id == self.header.file_id):
            raise NotFoundError(f"{self.path} has been replaced since it was opened")
        return self._keep(file)

    def _keep(self, file: mmap.mmap) -> memoryview:
        view = self._view = memoryview(file)[: self.size]
        self._mapped.append(ref(self))
        if len(self._mapped) > MAX_MAPPED and (oldest := self._mapped.popleft()()):
            oldest._view = None
        return view

    def _indexes(self, wanted: Filter) -> list[int]:
        return list(dict.fromkeys(self.select(self.summary, wanted)["offset"].tolist()))

    def _block(self, offset: int, kind: Type) -> Block:
        block = rec.read_block(self._data, offset)
        if block is None or block.type != kind:
            raise self._damaged(offset)
        return block

    def _damaged(self, offset: int, cause: str = "fails its checksum") -> DamagedError:
        end = rec.declared_end(self._data, offset) or self.size
        message = f"{self.path} is damaged: the block at byte {offset} {cause}"
        return DamagedError(f"{message}; `sensorloop recover` saves all the rest", offset, end)

    @contextmanager
    def _reading(self, offset: int) -> Iterator[None]:
        try:
            yield
        except MALFORMED as error:
            raise self._damaged(offset, f"is malformed: {error}") from None

    def _index(self, offset: int) -> tuple[int, Entries]:
        with self._reading(offset):
            body = self._block(offset, Type.INDEX).body
            (previous,) = rec.U64.unpack_from(body)
            if previous >= offset:
                raise ValueError("the index before it lies after it")
            return previous, np.frombuffer(body, ENTRY, offset=rec.U64.size)

    def _read_summary(self) -> bool:
        end = rec.read_block(self._data, self.size - rec.block_bytes(rec.END.size))
        if end is None or end.type != Type.END:
            return False
        with self._reading(end.offset):
            _, _, offset, self.crash_offset = rec.END.unpack_from(end.body)
            self.summary = np.frombuffer(bytes(self._block(offset, Type.SUMMARY).body), ENTRY)
        self.closed = True
        return True

    def _follow_index(self, file: mmap.mmap, header: rec.Header) -> None:
        """For an unclosed file: back along the index blocks, and a scan of what follows them."""
        marker = last_marker(file, header.file_id)
        last = rec.MARKER.unpack_from(marker.body)[2] if marker and marker.type != Type.END else 0
        parts, offset = [], last
        while offset:
            previous, entries = self._index(offset)
            parts.append(index.summed(entries, offset))
            offset = previous
        tail = []
        for found in scan(file, header.file_id, last or header.blocks_start):
            if isinstance(found, Unsound):
                if found.end == self.size:
                    self.sound_end = found.start
                elif not found.excused:
                    raise self._damaged(found.start)
            elif found.type not in rec.STRUCTURE:
                with self._reading(found.offset):
                    tail.append(index.entry_of(found))
        self.tail = index.as_entries(tail)
        self.summary = np.concatenate([*reversed(parts), index.summed(self.tail, TAIL)])

    def _read_descriptions(self) -> None:
        entries = self.entries(lambda e: (e["type"] == Type.CHANNEL) | (e["type"] == Type.CLOCK))
        damage = None
        for offset, number, kind in entries[["offset", "channel", "type"]].tolist():
            try:
                self._describe(offset, number, Type(kind))
            except DamagedError as error:
                damage = damage or error
        # Each stands twice in a closed file, and one sound copy is enough.
        if damage and not self.closed:
            raise damage
        of_channels = (self.summary["type"] == Type.SAMPLES) | (self.summary["type"] == Type.GAP)
        numbers = set(self.summary["channel"][of_channels].tolist()) - {NO_CHANNEL}
        if unknown := numbers - self.channels.keys():
            raise DamagedError(f"{self.path} is damaged: channel {min(unknown)} is not described")
        self.latched_clocks = latched_clocks(self.channels[number] for number in numbers)
        clocks = {self.channels[number].clock for number in numbers}
        if damage and not clocks <= self.clocks.keys():
            raise damage

    def _describe(self, offset: int, number: int, kind: Type) -> None:
        with self._reading(offset):
            if kind == Type.CLOCK:
                block = self._block(offset, kind)
                clock, host_ns = parse_clock(block)
                self.clocks.setdefault(clock, (block.time_ns, host_ns))
            elif number not in self.channels:
                self.channels[number] = parse_channel(bytes(self._block(offset, kind).body))
