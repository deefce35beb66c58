"""One file of a recording, and the two levels of its index."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from struct import error as StructError
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from sensorloop.batch import SIZE, Batch
from sensorloop.channel import CLOCKS, Channel
from sensorloop.errors import DamagedError, LimitError
from sensorloop.rec import format as rec
from sensorloop.rec import index, samples_block
from sensorloop.rec.format import ENTRY, NO_CHANNEL, Block, Type
from sensorloop.rec.index import Entries
from sensorloop.rec.mapped import map_file, read_header
from sensorloop.rec.scan import Unsound, last_marker, scan
from sensorloop.v1 import channel_pb2

T = TypeVar("T")

# Stands for the index block that the last blocks of an unclosed file do not have yet.
_TAIL = 0


class Segment:
    """Opening reads the summary alone; index blocks and samples are read when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = map_file(path)
        self._data = memoryview(self._file)
        self.size = len(self._data)
        self.header = read_header(path, self._file)
        self.closed = False
        self.summary: Entries = np.zeros(0, ENTRY)
        self._tail: Entries = np.zeros(0, ENTRY)
        if self.header and not self._read_summary():
            self._follow_index(self.header)
        self.channels: dict[int, Channel] = {}
        self.clock_offsets: dict[str, int] = {}
        """What to add to a time on each clock to get the host's time."""
        self._read_descriptions()

    def entries(self, wanted: Callable[[Entries], NDArray[np.bool_]]) -> Entries:
        """The entries that are `wanted`. It must also hold for the summary of any such entry."""
        found = [np.zeros(0, ENTRY)]
        for offset in dict.fromkeys(self.summary["offset"][wanted(self.summary)].tolist()):
            entries = self._tail if offset == _TAIL else self._index(offset)[1]
            found.append(entries[wanted(entries)])
        return np.concatenate(found)

    def batch(self, offset: int) -> Batch:
        with self._reading(offset):
            block = self._block(offset, Type.SAMPLES)
            channel = self.channels[block.channel]
            rows, payloads = samples_block.decode(block.body)
            if channel.sample_bytes or channel.dtype is not None:
                for size in set(rows[:, SIZE].tolist()):
                    channel.check_size(size)
        return Batch.packed(channel, rows, payloads)

    def annotations(self, kind: Type, parse: Callable[[memoryview, int], T]) -> Iterator[T]:
        """What `parse` makes of the body and the timestamp of each such block."""
        for offset in self.entries(lambda e: e["type"] == kind)["offset"].tolist():
            with self._reading(offset):
                block = self._block(offset, kind)
                parsed = parse(block.body, block.time_ns)
            yield parsed

    def _block(self, offset: int, kind: Type) -> Block:
        block = rec.read_block(self._data, offset)
        if block is None or block.type != kind:
            raise self._damaged(offset)
        return block

    def _damaged(self, offset: int, cause: str = "fails its checksum") -> DamagedError:
        return DamagedError(f"{self.path} is damaged: the block at byte {offset} {cause}")

    @contextmanager
    def _reading(self, offset: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, StructError, DecodeError, LimitError) as error:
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
            offset = rec.END.unpack_from(end.body)[2]
            self.summary = np.frombuffer(self._block(offset, Type.SUMMARY).body, ENTRY)
        self.closed = True
        return True

    def _follow_index(self, header: rec.Header) -> None:
        """For an unclosed file: back along the index blocks, and a scan of what follows them."""
        marker = last_marker(self._file, header.file_id)
        last = (
            rec.MARKER.unpack_from(marker.body)[2] if marker and marker.type == Type.MARKER else 0
        )
        parts, offset = [], last
        while offset:
            previous, entries = self._index(offset)
            parts.append(index.summed(entries, offset))
            offset = previous
        tail = []
        for found in scan(self._file, header.file_id, last or header.blocks_start):
            if isinstance(found, Unsound):
                if found.end < self.size:
                    raise self._damaged(found.start)
            elif found.type not in rec.STRUCTURE:
                with self._reading(found.offset):
                    tail.append(index.entry_of(found))
        self._tail = index.as_entries(tail)
        self.summary = np.concatenate([*reversed(parts), index.summed(self._tail, _TAIL)])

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
        of_channels = np.isin(self.summary["type"], (Type.SAMPLES, Type.GAP))
        numbers = set(self.summary["channel"][of_channels].tolist()) - {NO_CHANNEL}
        if unknown := numbers - self.channels.keys():
            raise DamagedError(f"{self.path} is damaged: channel {min(unknown)} is not described")
        clocks = {self.channels[number].clock for number in numbers}
        if damage and not clocks <= self.clock_offsets.keys():
            raise damage

    def _describe(self, offset: int, number: int, kind: Type) -> None:
        with self._reading(offset):
            if kind == Type.CLOCK:
                block = self._block(offset, kind)
                host_ns, clock = rec.CLOCK.unpack_from(block.body)
                self.clock_offsets.setdefault(CLOCKS[clock - 1], host_ns - block.time_ns)
            elif number not in self.channels:
                message = channel_pb2.Channel.FromString(bytes(self._block(offset, kind).body))
                self.channels[number] = Channel.from_proto(message)
