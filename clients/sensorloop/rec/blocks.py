"""Appends blocks, and gives them their structure: markers, the running index and the end."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from sensorloop.rec import format as rec
from sensorloop.rec import index
from sensorloop.rec.disk import Appender
from sensorloop.rec.format import NO_CHANNEL, Entry, Type

MARKER_EVERY_BYTES = 1 << 20
# What a reader of a file that was never closed has to scan, at most.
INDEX_EVERY_BYTES = 128 << 20
INDEX_EVERY_BLOCKS = 4096


class Blocks:
    """Not thread-safe."""

    def __init__(
        self,
        out: Appender,
        file_id: bytes,
        summary: bytes = b"",
        last_index: int = 0,
        unindexed: Iterable[Entry] = (),
    ) -> None:
        """The last three are where an earlier writer left off."""
        self._out, self._file_id = out, file_id
        self._summary, self._entries = bytearray(summary), list(unindexed)
        self._last_index = last_index
        self._last_marker = self._crash = 0
        self._flushed: tuple[int, Future[None]] | None = None

    def add(self, entry: Entry, *body: bytes | memoryview) -> None:
        """Appends the block that `entry` lists."""
        self._block(entry.type, body, entry.channel, entry.flags, entry.min_time_ns)
        self._entries.append(entry)
        size = self._out.size
        if len(self._entries) >= INDEX_EVERY_BLOCKS or size - self._last_index >= INDEX_EVERY_BYTES:
            self._index()
            self._marker()
        elif size - self._last_marker >= MARKER_EVERY_BYTES:
            self._marker()

    def crash(self, sound_end: int) -> None:
        """Says that the first writer got as far as `sound_end`."""
        self._crash = sound_end
        fields = self._file_id, self._out.size, self._last_index, sound_end
        self._block(Type.CRASH, [rec.CRASH.pack(*fields)])

    def flush(self) -> Future[None]:
        """Done when all blocks so far are on the disk."""
        if not self._flushed or self._out.size > self._flushed[0]:
            self._pad_for(rec.MARKER.size)
            self._marker()
            self._flushed = self._out.size, self._out.sync()
        return self._flushed[1]

    def finish(self, neighbours: int = 0) -> Future[None]:
        self._index()
        summary = self._out.size
        self._block(Type.SUMMARY, [memoryview(self._summary)])
        self._pad_for(rec.END.size)
        body = rec.END.pack(self._file_id, self._out.size, summary, self._crash)
        self._block(Type.END, [body], time_ns=neighbours)
        return self._out.close()

    def _index(self) -> None:
        entries, previous = index.as_entries(self._entries), self._last_index
        self._last_index, self._entries = self._out.size, []
        self._block(Type.INDEX, [rec.U64.pack(previous), entries.tobytes()])
        self._summary += index.summed(entries, self._last_index).tobytes()

    def _marker(self) -> None:
        self._last_marker = offset = self._out.size
        self._block(Type.MARKER, [rec.MARKER.pack(self._file_id, offset, self._last_index)])

    def _pad_for(self, body_bytes: int) -> None:
        """Pads so that a block with such a body ends on the boundary of direct I/O."""
        empty = rec.block_bytes(0)
        size = -(self._out.size + empty + rec.block_bytes(body_bytes)) % rec.ALIGNMENT
        self._block(Type.PADDING, [bytes(size)])

    def _block(
        self,
        kind: int,
        body: Sequence[bytes | memoryview],
        channel: int = NO_CHANNEL,
        flags: int = 0,
        time_ns: int = 0,
    ) -> None:
        head, tail = rec.envelope(self._out.size, channel, kind, flags, time_ns, body)
        for part in head, *body, tail:
            self._out.append(part)
