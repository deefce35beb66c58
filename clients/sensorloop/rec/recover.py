"""Writing all that is sound in a damaged recording to a new file."""

import heapq
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sensorloop.batch import MISSED, PUBLISH, TIME
from sensorloop.channel import Channel
from sensorloop.rec import annotations, index
from sensorloop.rec import format as rec
from sensorloop.rec.codec import Opener
from sensorloop.rec.copied import AS_THE_SOURCES, Copy, Packing
from sensorloop.rec.format import NO_CHANNEL, Block, BlockFlag, Entry, Feature, Header, Type
from sensorloop.rec.mapped import as_path, map_file, segment_paths
from sensorloop.rec.samples_block import POSITION
from sensorloop.rec.segment import MALFORMED, parse_samples
from sensorloop.rec.survey import Survey
from sensorloop.rec.verify import Problem


@dataclass
class Loss:
    """What one block held: a channel's samples, or a `mark`, an `attachment` or a `note`."""

    what: str
    channel: str
    count: int
    start_ns: int
    end_ns: int


@dataclass
class Recovery:
    samples: int = 0
    """In the new file."""
    damage: list[Problem] = field(default_factory=list)
    lost: list[Loss] = field(default_factory=list)
    counted: bool = True
    """Whether `lost` is all. It is not where the index went too, or where a file has no end."""


def recover(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    packing: Packing = AS_THE_SOURCES,
    progress: Callable[[int], None] = lambda _: None,
) -> Recovery:
    """Leaves `source` as it is. `progress` is told of each byte of it twice.

    In the new file each loss is a gap, or an interruption where it could not be counted.
    """
    report = Recovery()
    surveys = [Survey(path, progress) for path in segment_paths(as_path(source))]
    if (failure := surveys[0].failure) and all(survey.failure for survey in surveys):
        raise failure
    for survey in surveys:
        if survey.header and survey.encrypted:
            # A header that was guessed does not know.
            features = survey.header.features | Feature.ENCRYPTION
            survey.header = survey.header._replace(features=features)
    headers = [survey.header for survey in surveys if survey.header]
    with Copy(as_path(out), headers, packing, "recover") as copy:
        for channel in {c.name: c for s in surveys[:1] for c in s.channels.values()}.values():
            copy.declare(channel)
        for survey in surveys:
            for clock, reading in survey.clocks.items():
                copy.relate_clock(clock, reading)
        salvage = _Salvage(copy, report, packing.key)
        for survey in surveys:
            salvage.take(survey, progress)
    report.samples = copy.samples
    return report


class _Salvage:
    def __init__(self, copy: Copy, report: Recovery, key: bytes | None) -> None:
        self._copy, self._report, self._key = copy, report, key
        self._last: Header | None = None
        # By channel: lost, and not yet told with a later sample.
        self._missed: Counter[str] = Counter()
        self._positions: dict[str, int] = {}
        self._host_ns = 0

    def take(self, survey: Survey, progress: Callable[[int], None]) -> None:
        path, header, last = survey.path, survey.header, self._last
        if (
            header
            and last
            and last.recording_id == header.recording_id
            and not header.follows(last)
        ):
            self._uncounted(path, 0, 0, f"segments before {header.segment} are missing")
        done = 0
        if header:
            self._copy.next_source()
            data, opener = memoryview(map_file(path)), Opener(path, header, self._key)
            sound = ((offset, None) for offset in survey.offsets)
            lost = ((entry.offset, entry) for entry in sorted(survey.lost))
            for offset, entry in heapq.merge(sound, lost, key=lambda item: item[0]):
                block = None if entry else rec.read_block(data, offset)
                flags = block.flags if block else entry.flags if entry else 0
                if flags & BlockFlag.CARRIED and header.follows(last):
                    continue
                if entry:
                    self._lose(survey, entry)
                elif block:
                    self._keep(survey, block, opener)
                progress(offset - done)
                done = offset
        progress(survey.size - done)
        self._account(survey)
        self._last = header or last

    def _keep(self, survey: Survey, block: Block, opener: Opener) -> None:
        entry = None
        try:
            entry = index.entry_of(block)
            if block.type == Type.SAMPLES:
                self._keep_samples(_channel(survey, block.channel), block, opener)
            elif block.type == Type.GAP:
                self._keep_gap(survey, entry)
            elif block.type in _PARSERS:
                body = block.body if block.type == Type.NOTE else opener.content(block)
                _PARSERS[Type(block.type)](body)
                self._copy.annotation(Type(block.type), block.time_ns, bytes(body))
        except MALFORMED as error:
            what = f"the block at byte {block.offset} is malformed: {error}"
            (self._damage if entry else self._uncounted)(survey.path, block.offset, block.end, what)
            if entry:
                self._lose(survey, entry)

    def _keep_samples(self, channel: Channel, block: Block, opener: Opener) -> None:
        batch = parse_samples(block, channel, opener)
        last, carried = self._positions.get(channel.name), bool(block.flags & BlockFlag.CARRIED)
        self._positions[channel.name] = batch.rows.item(-1, POSITION)
        if carried and last is not None and 0 <= last - batch.rows.item(POSITION) < 1 << 32:
            # After a missing segment, the next may still repeat some of what is there.
            repeats = last + 1 - batch.rows.item(POSITION)
            if repeats >= len(batch.rows):
                self._positions[channel.name] = last
                return
            batch = batch.take(slice(repeats, None))
        batch.rows[0, MISSED] += self._missed.pop(channel.name, 0)
        self._host_ns = batch.rows.item(-1, PUBLISH)
        # For a clock whose own blocks are gone.
        self._copy.relate_clock(channel.clock, (batch.rows.item(TIME), batch.rows.item(PUBLISH)))
        self._copy.add(batch, carried)

    def _keep_gap(self, survey: Survey, entry: Entry) -> None:
        channel = None if entry.channel == NO_CHANNEL else _channel(survey, entry.channel)
        self._copy.gap(channel, entry.count, entry.min_time_ns)

    def _lose(self, survey: Survey, entry: Entry) -> None:
        name = ""
        if entry.type == Type.GAP:
            # Its entry says all that it did.
            self._keep_gap(survey, entry)
        elif entry.type == Type.SAMPLES:
            name = (channel := _channel(survey, entry.channel)).name
            self._copy.gap(channel, entry.count, entry.min_time_ns)
            self._missed[name] += entry.count
        if name or entry.type in _PARSERS:
            what, times = Type(entry.type).name.lower(), (entry.min_time_ns, entry.max_time_ns)
            self._report.lost.append(Loss(what, name, entry.count, *times))

    def _account(self, survey: Survey) -> None:
        for start, end, _ in survey.unsound:
            if end == survey.size:
                continue
            known = any(start in part and end <= part.stop for part in survey.indexed)
            note = self._damage if known else self._uncounted
            note(survey.path, start, end, f"bytes {start} to {end} are damaged")
        if not survey.closed:
            start = next((u.start for u in survey.unsound if u.end == survey.size), survey.size)
            what = f"it has no end, and is sound up to byte {start} of {survey.size}"
            self._uncounted(survey.path, start, survey.size, what)

    def _damage(self, path: Path, start: int, end: int, what: str) -> None:
        self._report.damage.append(Problem(str(path), start, end, f"{path}: {what}"))

    def _uncounted(self, path: Path, start: int, end: int, what: str) -> None:
        self._damage(path, start, end, what)
        self._report.counted = False
        self._copy.gap(None, 0, self._host_ns or time.time_ns())


_PARSERS: dict[Type, Callable[[memoryview], object]] = {
    Type.MARK: annotations.parse_mark,
    Type.ATTACHMENT: lambda body: annotations.parse_attachment(body, 0),
    Type.NOTE: lambda body: annotations.from_json(body, type=str),
}


def _channel(survey: Survey, number: int) -> Channel:
    """Samples whose description is gone are still worth their bytes."""
    if number not in survey.channels:
        survey.channels[number] = Channel(f"unknown/{number}", "raw")
    return survey.channels[number]
