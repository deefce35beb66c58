"""Lays one ADAS-REC file out: header, blocks, markers, the running index and the end."""

import secrets
import threading
import time

from sensorloop.batch import FLAGS, MISSED, TIME, Ints
from sensorloop.channel import CLOCKS, Channel
from sensorloop.errors import LimitError
from sensorloop.rec import format as rec
from sensorloop.rec import index, samples_block
from sensorloop.rec.disk import Appender
from sensorloop.rec.format import NO_CHANNEL, BlockFlag, Entry, Header, Type
from sensorloop.sample import Flag

MARKER_EVERY_BYTES = 1 << 20
# What a reader of a file that was never closed has to scan, at most.
INDEX_EVERY_BYTES = 128 << 20
INDEX_EVERY_BLOCKS = 4096


class FileBuilder:
    """Not thread-safe. The header goes out with the first block, and lists the channels so far."""

    def __init__(self, out: Appender, sync_source: int, recording_id: bytes, segment: int) -> None:
        self._out = out
        file_id = secrets.token_bytes(16)
        self._header = Header(
            rec.MAGIC, rec.VERSION, 0, time.time_ns(), sync_source, 0, b"", file_id,
            recording_id or file_id, segment, 0,
        )  # fmt: skip
        self._channels: list[Channel] = []
        self._positions: list[int] = []
        self._described = 0
        self._clocks: dict[str, tuple[int, int]] = {}
        self._entries: list[Entry] = []
        self._summary = bytearray()
        self._last_index = self._last_marker = self._flushed = 0
        self._synced = threading.Event()

    def add_channel(self, channel: Channel) -> int:
        if len(self._channels) >= NO_CHANNEL:
            raise LimitError(f"{self._out.path} has {NO_CHANNEL} channels, the limit")
        self._channels.append(channel)
        self._positions.append(1)
        return len(self._channels) - 1

    def relate_clock(self, clock: str, time_ns: int, host_ns: int) -> None:
        """Stores that `clock` read `time_ns` at `host_ns`, unless the clock is related already."""
        if clock not in self._clocks:
            self._begin()
            self._clock(clock, time_ns, host_ns)
            self._clocks[clock] = time_ns, host_ns

    def samples(self, number: int, rows: Ints, payloads: memoryview) -> None:
        self._begin()
        for row in rows[rows[:, MISSED] > 0]:
            self.gap(number, int(row[MISSED]), int(row[TIME]))
        flags = BlockFlag.KEYFRAME if (rows[:, FLAGS] & Flag.KEYFRAME).any() else 0
        entry = index.samples_entry(self._out.size, number, flags, rows, len(payloads))
        self._indexed(
            entry, payloads, samples_block.encode(rows, len(payloads), self._positions[number])
        )
        self._positions[number] += len(rows)

    def gap(self, number: int, count: int, time_ns: int) -> None:
        self._begin()
        self._small(Type.GAP, number, time_ns, rec.U64.pack(count), count)

    def annotation(self, kind: Type, host_ns: int, body: bytes) -> None:
        self._begin()
        self._small(kind, NO_CHANNEL, host_ns, body)

    def flush(self) -> threading.Event:
        """An event that is set when all blocks so far are on the disk."""
        self._begin()
        if self._out.size > self._flushed:
            self._pad_for(rec.MARKER.size)
            self._marker()
            self._flushed, self._synced = self._out.size, self._out.sync()
        return self._synced

    def finish(self) -> threading.Event:
        self._begin()
        # Second copies, so that one damaged block cannot cost a whole channel.
        for number in range(len(self._channels)):
            self._channel(number)
        for clock, readings in self._clocks.items():
            self._clock(clock, *readings)
        self._index()
        summary = self._out.size
        self._block(Type.SUMMARY, memoryview(self._summary))
        self._pad_for(rec.END.size)
        self._block(Type.END, rec.END.pack(self._header.file_id, self._out.size, summary, 0))
        return self._out.sync()

    def _begin(self) -> None:
        """Writes what has to come before the next block."""
        self._out.check()
        if not self._out.size:
            descriptors = b"".join(rec.descriptor(*item) for item in enumerate(self._channels))
            count, crc = len(self._channels), rec.crc32c(descriptors)
            self._out.append(self._header._replace(channel_count=count, descriptors_crc=crc).pack())
            self._out.append(descriptors)
        while self._described < len(self._channels):
            self._channel(self._described)
            self._described += 1

    def _channel(self, number: int) -> None:
        body = self._channels[number].to_proto().SerializeToString(deterministic=True)
        self._small(Type.CHANNEL, number, 0, body)

    def _clock(self, clock: str, time_ns: int, host_ns: int) -> None:
        self._small(
            Type.CLOCK, NO_CHANNEL, time_ns, rec.CLOCK.pack(host_ns, CLOCKS.index(clock) + 1)
        )

    def _small(self, kind: Type, channel: int, time_ns: int, body: bytes, count: int = 1) -> None:
        self._indexed(Entry(self._out.size, time_ns, time_ns, 0, count, 0, channel, kind, 0), body)

    def _indexed(self, entry: Entry, *body: bytes | memoryview) -> None:
        self._block(
            Type(entry.type),
            *body,
            channel=entry.channel,
            flags=entry.flags,
            time_ns=entry.min_time_ns,
        )
        self._entries.append(entry)
        size = self._out.size
        if len(self._entries) >= INDEX_EVERY_BLOCKS or size - self._last_index >= INDEX_EVERY_BYTES:
            self._index()
            self._marker()
        elif size - self._last_marker >= MARKER_EVERY_BYTES:
            self._marker()

    def _index(self) -> None:
        entries, previous = index.as_entries(self._entries), self._last_index
        self._last_index, self._entries = self._out.size, []
        self._block(Type.INDEX, rec.U64.pack(previous), entries.tobytes())
        self._summary += index.summed(entries, self._last_index).tobytes()

    def _marker(self) -> None:
        self._last_marker = offset = self._out.size
        self._block(Type.MARKER, rec.MARKER.pack(self._header.file_id, offset, self._last_index))

    def _pad_for(self, body_bytes: int) -> None:
        """Pads so that a block with such a body ends on the boundary of direct I/O."""
        empty = rec.block_bytes(0)
        size = -(self._out.size + empty + rec.block_bytes(body_bytes)) % rec.ALIGNMENT
        self._block(Type.PADDING, bytes(size))

    def _block(
        self,
        kind: Type,
        *body: bytes | memoryview,
        channel: int = NO_CHANNEL,
        flags: int = 0,
        time_ns: int = 0,
    ) -> None:
        head, tail = rec.envelope(self._out.size, channel, kind, flags, time_ns, body)
        for part in head, *body, tail:
            self._out.append(part)
