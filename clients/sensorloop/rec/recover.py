"""Writing all that is sound in a damaged recording to a new file."""

import hashlib
import heapq
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sensorloop.batch import MISSED, PUBLISH, TIME
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.rec import annotations, index
from sensorloop.rec import format as rec
from sensorloop.rec.clocks import first_readings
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
        for _, channel in sorted(surveys[0].channels.items()):
            copy.declare(channel)
        for clock, reading in first_readings((s.clocks, s.latched_clocks) for s in surveys).items():
            copy.relate_clock(clock, reading)
        salvage = _Salvage(copy, report, packing.key)
        for survey in surveys:
            salvage.take(survey, progress)
        salvage.finish()
    report.samples = copy.samples
    return report


class _Salvage:
    def __init__(self, copy: Copy, report: Recovery, key: bytes | None) -> None:
        self._copy, self._report, self._key = copy, report, key
        self._last: Header | None = None
        # By channel: lost, and not yet told with a later sample.
        self._missed: dict[str, list[tuple[Channel, Loss]]] = {}
        self._positions: dict[str, int] = {}
        # What later segments repeat.
        self._attached: set[tuple[int, bytes]] = set()
        self._tags: bytes | None = None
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
                if block:
                    self._keep(survey, block, opener, header.follows(last))
                elif entry and not (entry.flags & BlockFlag.CARRIED and header.follows(last)):
                    self._lose(survey, entry)
                progress(offset - done)
                done = offset
        progress(survey.size - done)
        self._account(survey)
        self._last = header or last

    def finish(self) -> None:
        for name in list(self._missed):
            self._store_gaps(name)
        self._report.lost = [loss for loss in self._report.lost if loss.count]

    def _keep(self, survey: Survey, block: Block, opener: Opener, follows: bool) -> None:
        """Of what a segment repeats, it keeps what is missing so far."""
        entry = None
        try:
            entry = index.entry_of(block)
            if block.type == Type.SAMPLES:
                channel = _channel(survey, block.channel)
                if not (follows and block.flags & BlockFlag.CARRIED) or _stands_alone(channel):
                    self._keep_samples(channel, block, opener)
            elif block.type == Type.GAP:
                self._keep_gap(survey, entry)
            elif block.type in _PARSERS:
                body = block.body if block.type == Type.NOTE else opener.content(block)
                _PARSERS[Type(block.type)](body)
                self._keep_annotation(block, bytes(body))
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
        if carried and _stands_alone(channel):
            _found([loss for _, loss in self._missed.get(channel.name, ())], batch.rows.item(TIME))
        batch.rows[0, MISSED] += self._store_gaps(channel.name)
        self._host_ns = batch.rows.item(-1, PUBLISH)
        # For a clock whose own blocks are gone.
        self._copy.relate_clock(channel.clock, (batch.rows.item(TIME), batch.rows.item(PUBLISH)))
        self._copy.add(batch, carried)

    def _keep_annotation(self, block: Block, body: bytes) -> None:
        repeated = False
        if block.type == Type.ATTACHMENT:
            identity = block.time_ns, hashlib.sha256(body).digest()
            if not (repeated := identity in self._attached) and block.flags & BlockFlag.CARRIED:
                _found([x for x in self._report.lost if x.what == "attachment"], block.time_ns)
            self._attached.add(identity)
        elif block.type == Type.NOTE and json.loads(body)["type"] == annotations.TAGS:
            repeated, self._tags = body == self._tags, body
        if not (repeated and block.flags & BlockFlag.CARRIED):
            self._copy.annotation(Type(block.type), block.time_ns, body)

    def _store_gaps(self, name: str) -> int:
        """Returns how many of the channel's samples have been lost since the last time."""
        losses = self._missed.pop(name, [])
        for channel, loss in losses:
            if loss.count:
                self._copy.gap(channel, loss.count, loss.start_ns)
        return sum(loss.count for _, loss in losses)

    def _keep_gap(self, survey: Survey, entry: Entry) -> None:
        channel = None if entry.channel == NO_CHANNEL else _channel(survey, entry.channel)
        self._copy.gap(channel, entry.count, entry.min_time_ns)

    def _lose(self, survey: Survey, entry: Entry) -> None:
        counts = entry.count, entry.min_time_ns, entry.max_time_ns
        if entry.type == Type.GAP:
            # Its entry says all that it did.
            self._keep_gap(survey, entry)
        elif entry.type == Type.SAMPLES:
            channel = _channel(survey, entry.channel)
            self._report.lost.append(loss := Loss("samples", channel.name, *counts))
            self._missed.setdefault(channel.name, []).append((channel, loss))
        elif entry.type in _PARSERS:
            self._report.lost.append(Loss(Type(entry.type).name.lower(), "", *counts))

    def _account(self, survey: Survey) -> None:
        for start, end, _ in survey.unsound:
            if end == survey.size:
                continue
            known = any(start in part and end <= part.stop for part in survey.indexed)
            note = self._damage if known else self._uncounted
            note(survey.path, start, end, f"bytes {start} to {end} are damaged")
        if survey.closed and not survey.unsound and survey.has_a_wrong_seal():
            what = "its seal is not the SHA-256 of its content, although each block is sound"
            self._damage(survey.path, rec.SEAL.start, rec.SEAL.stop, what)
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


def _stands_alone(channel: Channel) -> bool:
    """Whether what a segment repeats of it is one sample, which needs no other."""
    return channel.latched and channel.encoding not in VIDEO


def _found(losses: Sequence[Loss], time_ns: int) -> None:
    """Takes what a later segment has repeated off the loss that it was part of."""
    for loss in reversed(losses):
        if loss.count and loss.start_ns <= time_ns <= loss.end_ns:
            loss.count -= 1
            return


def _channel(survey: Survey, number: int) -> Channel:
    """Samples whose description is gone are still worth their bytes."""
    if number not in survey.channels:
        survey.channels[number] = Channel(f"unknown/{number}", "raw")
    return survey.channels[number]
