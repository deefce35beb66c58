"""What is sound in a damaged file, found without trusting its header or its index."""

import hashlib
import mmap
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from sensorloop.channel import Channel
from sensorloop.errors import DamagedError, Error, InvalidError
from sensorloop.rec import format as rec
from sensorloop.rec.clocks import Reading, latched_clocks
from sensorloop.rec.format import ENTRY, Block, Entry, Header, Type
from sensorloop.rec.mapped import map_file, read_header
from sensorloop.rec.scan import Unsound, marker_at, scan
from sensorloop.rec.segment import MALFORMED, parse_channel, parse_clock

# How far into a file without a header its id is looked for. A flush comes far sooner.
MAX_SEARCH_BYTES = 4 << 30


class Survey:
    def __init__(self, path: Path, progress: Callable[[int], None]) -> None:
        self.path = path
        file = map_file(path)
        self.size = len(file)
        self.unsound: list[Unsound] = []
        self.offsets = array("q")
        """The sound blocks that hold more than structure and descriptions."""
        self.lost: set[Entry] = set()
        """The blocks that an index lists, and that are not sound."""
        self.indexed: list[range] = []
        """The bytes of which a sound index says what they held."""
        self.channels: dict[int, Channel] = {}
        self.clocks: dict[str, Reading] = {}
        self.closed = self.encrypted = False
        self.failure: Error | None = None
        """Why nothing at all can be made of it."""
        self.header = self._read_header(file)
        self._recent: set[int] = set()
        self._sampled: set[int] = set()
        start = self.header.blocks_start if self.header else self.size
        progress(start)
        for found in scan(file, self.header.file_id if self.header else b"", start):
            if isinstance(found, Block):
                self._take(memoryview(file), found)
            elif not found.excused:
                self.unsound.append(found)
            self.closed = isinstance(found, Block) and found.type == Type.END
            progress(found.end - start)
            start = found.end
        if self.unsound:
            self.offsets = array("q", sorted(self.offsets))
        self.latched_clocks = latched_clocks(
            channel for number, channel in self.channels.items() if number in self._sampled
        )

    def has_a_wrong_seal(self) -> bool:
        if not (self.header and any(self.header.seal)):
            return False
        data = memoryview(map_file(self.path))
        digest = hashlib.sha256(rec.without_seal(data[: rec.HEADER_BYTES]))
        digest.update(data[rec.HEADER_BYTES :])
        return digest.digest() != self.header.seal

    def _take(self, file: memoryview, block: Block) -> None:
        # One that is malformed is as good as none, and has a second copy or a gap.
        with suppress(*MALFORMED):
            self._parse(file, block)

    def _parse(self, file: memoryview, block: Block) -> None:
        self._recent.add(block.offset)
        self.encrypted |= bool(block.flags & rec.BlockFlag.ENCRYPTED)
        if block.type == Type.CHANNEL:
            self.channels.setdefault(block.channel, parse_channel(bytes(block.body)))
        elif block.type == Type.CLOCK:
            clock, host_ns = parse_clock(block)
            self.clocks.setdefault(clock, (block.time_ns, host_ns))
        elif block.type == Type.INDEX:
            (previous,) = rec.U64.unpack_from(block.body)
            entries = np.frombuffer(block.body, ENTRY, offset=rec.U64.size).tolist()
            for entry in (Entry._make(row) for row in entries if row[0] not in self._recent):
                # After damage a scan may go on at the next marker, past blocks that are sound.
                passed = entry.offset < block.offset and rec.read_block(file, entry.offset)
                if passed and passed.type not in rec.STRUCTURE:
                    self._take(file, passed)
                else:
                    self.lost.add(entry)
            self.indexed.append(range(previous, block.offset))
            # After a crash, the next index may list the same blocks again.
            self._recent = {offset for offset in self._recent if offset > previous}
        elif block.type not in rec.STRUCTURE:
            self.offsets.append(block.offset)
            self._sampled.add(block.channel)

    def _read_header(self, file: mmap.mmap) -> Header | None:
        try:
            header = read_header(self.path, file)
        except (DamagedError, InvalidError) as error:
            if not _is_sound(start := file[: rec.HEADER_BYTES]):
                header = _repaired(start) or _guessed(file)
            elif isinstance(error, DamagedError):
                header = Header._make(rec.HEADER.unpack_from(start))
            else:
                raise
            self.failure = None if header else error
        else:
            if header:
                return header
        self.unsound.append(
            Unsound(0, min(header.blocks_start, self.size) if header else self.size)
        )
        return header


def _is_sound(header: bytes | bytearray) -> bool:
    return header[rec.HEADER.size :] == rec.CRC.pack(Header.crc_of(bytes(header).ljust(512)))


def _repaired(stored: bytes) -> Header | None:
    """The header, if one flipped bit is all that is wrong. Its salt could cost the whole file."""
    header = bytearray(stored)
    for bit in range(8 * len(header)):
        header[bit // 8] ^= 1 << bit % 8
        if _is_sound(header):
            return Header._make(rec.HEADER.unpack_from(header))
        header[bit // 8] ^= 1 << bit % 8
    return None


def _guessed(file: mmap.mmap) -> Header | None:
    """What is left of the header, with the file's id from a marker, which ends each flush."""
    ends = range(rec.ALIGNMENT, min(len(file), MAX_SEARCH_BYTES) + 1, rec.ALIGNMENT)
    sizes = rec.block_bytes(rec.MARKER.size), rec.block_bytes(rec.END.size)
    markers = (marker_at(file, end - size) for end in ends for size in sizes)
    if not (marker := next(filter(None, markers), None)):
        return None
    starts = range(rec.HEADER_BYTES, marker.offset, rec.DESCRIPTOR.size)[: rec.NO_CHANNEL]
    count = next((n for n, at in enumerate(starts) if _starts_description(file, at)), 0)
    return Header._make(rec.HEADER.unpack_from(file))._replace(
        channel_count=count,
        start_time_ns=0,
        sync_source=0,
        features=0,
        seal=bytes(32),
        file_id=rec.MARKER.unpack_from(marker.body)[0],
    )


def _starts_description(file: mmap.mmap, offset: int) -> bool:
    return file[offset + 2] == Type.CHANNEL and bool(rec.read_block(memoryview(file), offset))
