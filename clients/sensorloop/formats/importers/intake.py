"""Where importers put what they read: it names channels, moves times, batches, and counts."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensorloop.batch import (
    DUE,
    FLAGS,
    OFFSET,
    PUBLISH,
    SEQUENCE,
    SIZE,
    TIME,
    Batch,
    Ints,
    new_rows,
    place_payloads,
)
from sensorloop.channel import Channel
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import InvalidError, LimitError
from sensorloop.formats.importers.compression import unpacked_payload
from sensorloop.formats.importers.source import Source, as_name
from sensorloop.formats.report import Report, Skipped
from sensorloop.formats.topics import OusterTopics, is_same_topic
from sensorloop.layouts import holds_frames
from sensorloop.rec.annotations import ANY_CONTENT
from sensorloop.rec.selection import EARLIEST_NS, LATEST_NS
from sensorloop.rec.writer import Writer
from sensorloop.sender import ROW_BYTES

STEP_BYTES = 2 << 20
"""About how much an importer takes at a time."""
CUT_OFF = "bytes at the end, which is cut off"
DAMAGED = "bytes that are damaged"

# Copying a smaller payload costs less than handing it over by itself.
_LARGE_BYTES = 512 << 10
_RELEASED_BYTES = 16 << 20


@dataclass(eq=False)
class Inlet:
    """A channel that is being filled. Its name is settled when its first sample comes."""

    number: int
    channel: Channel
    shared: bool = False
    """Whether, as topics do, it joins an earlier channel of its name and type at any time."""
    settled: bool = False


@dataclass
class _Filled:
    channel: Channel
    count: int = 0
    end_ns: int = EARLIEST_NS
    numbered: bool = False
    next_number: int = 0
    shift: int | None = None
    """What is added to the numbers of the file that is being read, once it has had a sample."""
    counting: bool = True
    """Whether that file has given no number but 0."""

    def number(self, sequence: Ints) -> None:
        """Numbers that begin anew in a further file, as in a split bag, go on instead."""
        if self.shift is None:
            first, self.counting = sequence.item(0), True
            self.shift = max(self.next_number - first, 0) if first <= 1 else 0
        self.counting = self.counting and not sequence.any()
        if self.counting:
            sequence[:] = np.arange(len(sequence)) + self.next_number
        else:
            sequence += self.shift
            self.numbered = True
        self.next_number = sequence.item(-1) + 1


class Intake:
    """Times are taken at face value, on whichever clock: sources are aligned by their offsets."""

    def __init__(self, writer: Writer, scratch: Path, progress: Callable[[float], None]) -> None:
        self.report = Report()
        self.scratch = scratch
        """A folder for temporary files."""
        self.from_mcap: list[Inlet] = []
        self.zstd_payloads = False
        """Whether each payload is compressed by itself, as in some ROS 2 bags."""
        self._writer, self._progress = writer, progress
        self._source = Source(Path())
        self._ouster = OusterTopics()
        self._filled: dict[str, _Filled] = {}
        self._inlets: dict[int, Inlet] = {}
        self._waiting: list[Any] = []
        self._waiting_bytes = self._position = self._released = 0

    @contextmanager
    def reading(self, source: Source, size: int) -> Iterator[None]:
        """Around an importer's work on one file."""
        self._source, self._position, self._released = source, 0, 0
        yield
        self.flush()
        silent = [
            self._settle(inlet, LATEST_NS) for inlet in self._inlets.values() if not inlet.settled
        ]
        self._writer.declare(silent)
        for inlet in self._inlets.values():
            self._filled[inlet.channel.name].shift = None
        self._inlets.clear()
        self._progress(size - self._position)

    @property
    def path(self) -> Path:
        """The file that is being read."""
        return self._source.path

    def is_numbered(self, name: str) -> bool:
        """Whether a channel's source gave sequence numbers. Otherwise they count from 0."""
        return self._filled[name].numbered

    def inlet(self, channel: Channel, shared: bool = False) -> Inlet:
        inlet = Inlet(len(self._inlets), channel, shared)
        self._inlets[inlet.number] = inlet
        return inlet

    def add(self, inlet: Inlet, time_ns: int, payload: bytes, flags: int = 0) -> None:
        if large := (size := len(payload)) >= _LARGE_BYTES:
            self.flush()
        # One flat list: a tuple for each sample would keep the garbage collector busy.
        self._waiting += inlet.number, time_ns, payload, flags
        self._waiting_bytes += size + ROW_BYTES
        if large or self._waiting_bytes >= STEP_BYTES:
            self.flush()

    def add_records(
        self,
        inlets: Inlet | Mapping[int, Inlet],
        times_ns: Ints,
        records: NDArray[Any],
        ids: ArrayLike = 0,
        sizes: Ints | None = None,
    ) -> None:
        """A sample for each of the `records`, or for the first `sizes` bytes of each."""
        rows = new_rows(len(records))
        rows[:, TIME] = rows[:, PUBLISH] = self._checked(times_ns)
        rows[:, SIZE] = records.itemsize if sizes is None else sizes
        rows[:, OFFSET] = np.arange(len(rows)) * records.itemsize
        data = np.ascontiguousarray(records).view(np.uint8).data
        by_id = {0: inlets} if isinstance(inlets, Inlet) else inlets
        self.add_rows(by_id, np.broadcast_to(ids, len(rows)), rows, data)

    def add_rows(
        self, inlets: Mapping[int, Inlet], ids: NDArray[Any], rows: Ints, data: memoryview
    ) -> None:
        """Samples of any channels in the source's order, with payloads anywhere in `data`."""
        if self.zstd_payloads and len(rows):
            ids, rows, data = self._expanded(ids, rows, data)
        if not len(rows):
            return
        self._move(rows)
        # A writer takes the order of arrival from this column, and does not store it.
        rows[:, DUE] = np.arange(1, len(rows) + 1)
        places = _places(ids)
        # Several inlets may fill one channel, whose samples have to keep their order.
        by_name: dict[str, list[int]] = {}
        for first, id_ in sorted((own.item(0), id_) for id_, own in places.items()):
            if not (inlet := inlets.get(id_)):
                self.skip("messages of no known channel", len(places[id_]))
                continue
            if not inlet.settled:
                payload = data[rows.item(first, OFFSET) :][: rows.item(first, SIZE)]
                inlet.channel = self._ouster.completed(inlet.channel, payload)
                self._settle(inlet, rows.item(first, TIME))
            by_name.setdefault(inlet.channel.name, []).append(id_)
        batches = []
        for own in by_name.values():
            some = rows
            if len(own) < len(places):
                some = rows[np.sort(np.concatenate([places[id_] for id_ in own]), kind="stable")]
            batches += self._batches(inlets[own[0]].channel, some, data)
        self._writer.write(batches)

    def flush(self) -> None:
        if not self._waiting:
            return
        numbers, times, payloads, flags = (self._waiting[n::4] for n in range(4))
        self._waiting, self._waiting_bytes = [], 0
        rows = new_rows(len(times))
        rows[:, TIME] = rows[:, PUBLISH] = self._checked(np.array(times))
        rows[:, FLAGS] = flags if any(flags) else 0
        self.add_rows(self._inlets, np.array(numbers), rows, place_payloads(rows, payloads))

    def attach(self, name: str, content: bytes, media_type: str = "") -> None:
        try:
            self._writer.attach(as_name(name), content, as_name(media_type or ANY_CONTENT))
        except LimitError:
            self.skip("attachments over a recording's limit")

    def skip(self, what: str, count: int = 1) -> None:
        self.report.skip(str(self._source.path), what, count)

    def has_skipped(self, what: str) -> bool:
        return Skipped(str(self.path), what) in self.report.skipped

    def note(self, text: str) -> None:
        if (note := f"{self._source.path}: {text}") not in self.report.notes:
            self.report.notes.append(note)

    def reached(self, position: int, mapped: mmap.mmap | None = None) -> None:
        """Says how far the file has been read. Its `mapped` pages until there are let go."""
        self._progress(position - self._position)
        self._position = position
        if mapped and position - self._released > _RELEASED_BYTES:
            mapped.madvise(mmap.MADV_DONTNEED, 0, position - position % mmap.PAGESIZE)
            self._released = position

    def _expanded(
        self, ids: NDArray[Any], rows: Ints, data: memoryview
    ) -> tuple[NDArray[Any], Ints, memoryview]:
        places = rows[:, [OFFSET, SIZE]].tolist()
        payloads = [unpacked_payload(data[at : at + size]) for at, size in places]
        sound = [payload for payload in payloads if payload is not None]
        self.skip("messages whose compression is damaged", len(rows) - len(sound))
        kept = np.array([payload is not None for payload in payloads])
        rows = rows[kept]
        return ids[kept], rows, place_payloads(rows, sound) if sound else data

    def _batches(self, channel: Channel, rows: Ints, data: memoryview) -> list[Batch]:
        largest = rows[:, SIZE].max()
        if largest > MAX_PAYLOAD_BYTES:
            fitting = rows[rows[:, SIZE] <= MAX_PAYLOAD_BYTES]
            self.skip(f"payloads of over {MAX_PAYLOAD_BYTES} bytes", len(rows) - len(fitting))
            return self._batches(channel, fitting, data) if len(fitting) else []
        filled = self._filled[channel.name]
        if channel.sample_bytes or channel.dtype is not None:
            for size in {int(largest), *rows[rows[:, SIZE] != largest, SIZE].tolist()}:
                channel.check_size(size)
        filled.number(rows[:, SEQUENCE])
        filled.count += len(rows)
        filled.end_ns = max(filled.end_ns, int(rows[:, TIME].max()))
        self.report.channels[channel.name] = filled.count
        cuts = [0, len(rows)]
        if largest >= _LARGE_BYTES and len(rows) > 1:
            # Large payloads go by themselves, which spares copying them together.
            large = np.flatnonzero(rows[:, SIZE] >= _LARGE_BYTES)
            cuts = np.unique([*cuts, *large, *large + 1]).tolist()
        return [Batch(channel, rows[start:stop], data) for start, stop in pairwise(cuts)]

    def _settle(self, inlet: Inlet, first_ns: int) -> Channel:
        """It goes on with an earlier channel that fits, and else takes the next free name."""
        wanted = inlet.channel
        for number in count(1):
            name = wanted.name if number == 1 else f"{wanted.name}#{number}"
            if not (filled := self._filled.get(name)):
                inlet.channel = replace(wanted, name=name) if number > 1 else wanted
                self._filled[name] = _Filled(inlet.channel)
                self._writer.relate_clock(wanted.clock, 0, 0)
                self.report.channels[name] = 0
                if number > 1:
                    self.note(f"{wanted.name} is taken, so further channels have a number after it")
                break
            earlier = filled.channel
            if inlet.shared and is_same_topic(earlier, wanted):
                inlet.channel = earlier
                break
            if first_ns >= filled.end_ns and _continues(earlier, wanted):
                inlet.channel = replace(wanted, name=name)
                break
        inlet.settled = True
        return inlet.channel

    def _move(self, rows: Ints) -> None:
        if offset := self._source.offset_ns:
            times = rows[:, [TIME, PUBLISH]]
            ends = offset, int(times.min()) + offset, int(times.max()) + offset
            if min(ends) < EARLIEST_NS or max(ends) > LATEST_NS:
                raise self._out_of_range()
            rows[:, [TIME, PUBLISH]] = times + offset

    def _checked(self, times_ns: NDArray[Any]) -> Ints:
        """NumPy gives integers that are too large another type."""
        if times_ns.dtype != np.int64:
            raise self._out_of_range()
        return times_ns

    def _out_of_range(self) -> InvalidError:
        return InvalidError(f"{self._source.path} has a time that 64 bits of ns cannot hold")


def _places(ids: NDArray[Any]) -> dict[int, NDArray[np.intp]]:
    """Where each id stands, in order."""
    if (ids == ids[0]).all():
        return {ids.item(0): np.arange(len(ids))}
    order = np.argsort(ids, kind="stable")
    present, starts = np.unique(ids[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))


def _continues(earlier: Channel, later: Channel) -> bool:
    """Whether they are equal but for their names, and for the width of CAN frames."""
    # Comparing this first spares making a channel for each of a capture's many streams.
    if earlier.metadata != later.metadata:
        return False
    dtype = earlier.dtype if holds_frames(earlier) and holds_frames(later) else later.dtype
    return earlier == replace(later, name=earlier.name, dtype=dtype)
