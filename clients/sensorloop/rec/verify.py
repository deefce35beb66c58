"""Checking every byte of a recording."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sensorloop.errors import DamagedError, Error
from sensorloop.rec import format as rec
from sensorloop.rec import index
from sensorloop.rec.format import Block, Header, Neighbour, Type
from sensorloop.rec.mapped import as_path, map_file, read_header, segment_paths
from sensorloop.rec.parts import missing_text
from sensorloop.rec.recording import Recording
from sensorloop.rec.scan import Unsound, scan
from sensorloop.rec.segment import Segment


@dataclass
class Problem:
    """`start` and `end` are the bytes of `file` that are concerned."""

    file: str
    start: int
    end: int
    message: str


@dataclass
class Report:
    samples: int = 0
    """In sound blocks."""
    size: int = 0
    sealed: bool = True
    """Whether every file has a seal, and it is right."""
    crashed: bool = False
    """Whether a file was closed or sealed after a crash."""
    problems: list[Problem] = field(default_factory=list)


def verify(
    path: str | os.PathLike[str], progress: Callable[[int], None] = lambda _: None
) -> Report:
    """Tests each checksum, the index and the seal. `progress` is told each number of bytes done."""
    report = Report()
    last: dict[bytes, Header] = {}
    # By recording: its latest segment, if that says that another follows.
    unfinished: dict[bytes, Path] = {}

    def missing(file: Path, what: str) -> None:
        if as_path(path).is_dir():
            report.problems.append(Problem(str(file), 0, 0, f"{file} {what}"))

    for file in segment_paths(as_path(path)):
        check = _FileCheck(file, report, progress)
        if not (header := check.run(last)):
            continue
        before = last.get(header.recording_id)
        if before and not header.follows(before):
            missing(file, f"is segment {header.segment}, where {before.segment + 1} should be")
        elif not before and check.neighbours & Neighbour.PREVIOUS:
            missing(file, f"is segment {header.segment}, and those before it are missing")
        last[header.recording_id] = header
        unfinished.pop(header.recording_id, None)
        if check.neighbours & Neighbour.NEXT:
            unfinished[header.recording_id] = file
    for file in unfinished.values():
        missing(file, "is followed by a segment that is missing")
    for host in parts_missing_in(as_path(path)):
        report.problems.append(Problem(str(path), 0, 0, f"{path}: {missing_text([host])}"))
    return report


def parts_missing_in(path: Path) -> list[str]:
    """The hosts whose parts a folder lacks, as far as it can be read."""
    if path.is_dir():
        with suppress(Error), Recording(path) as recording:
            return recording.missing_parts
    return []


class _FileCheck:
    def __init__(self, path: Path, report: Report, progress: Callable[[int], None]) -> None:
        self._path, self._report, self._progress = path, report, progress
        self._file = map_file(path)
        self._size = len(self._file)
        self._entries = bytearray()
        self._closed = self._continues = False
        self._sound = True
        self.neighbours = 0

    def run(self, last: dict[bytes, Header]) -> Header | None:
        """`last` has the latest segment of each recording so far."""
        self._report.size += self._size
        try:
            header = read_header(self._path, self._file)
        except DamagedError as error:
            self._report.problems.append(
                Problem(str(self._path), error.start, error.end, str(error))
            )
            header = None
        else:
            if header is None:
                self._problem(0, self._size, "it is cut off before its first block")
        self._continues = bool(header and header.follows(last.get(header.recording_id)))
        self._report.sealed &= header is not None and self._check_blocks(header)
        return header

    def _check_blocks(self, header: Header) -> bool:
        """Returns whether the seal is there and right."""
        data, sealed = memoryview(self._file), any(header.seal)
        digest = hashlib.sha256(rec.without_seal(data[: header.blocks_start]))
        start = header.blocks_start
        self._progress(start)
        for found in scan(self._file, header.file_id, start):
            self._take(found)
            if sealed:
                digest.update(data[start : found.end])
            self._progress(found.end - start)
            start = found.end
        if self._sound and not self._closed:
            self._problem(self._size, self._size, "it was never closed, or its end is cut off")
        if self._sound and sealed and digest.digest() != header.seal:
            self._problem(
                rec.SEAL.start, rec.SEAL.stop, "its seal is not the SHA-256 of its content"
            )
        if self._sound:
            self._check_index()
        return sealed and digest.digest() == header.seal

    def _take(self, found: Block | Unsound) -> None:
        if isinstance(found, Unsound):
            if found.excused:
                return
            what = "are damaged" if found.end < self._size else "are damaged or cut off"
            self._problem(found.start, found.end, f"bytes {found.start} to {found.end} {what}")
            return
        self._closed = found.type == Type.END
        self.neighbours = found.time_ns if self._closed else 0
        self._report.crashed |= found.type == Type.CRASH
        if found.type in rec.STRUCTURE:
            return
        try:
            entry = index.entry_of(found)
        except ValueError as error:
            self._problem(found.offset, found.end, f"the block at byte {found.offset}: {error}")
        else:
            self._entries += index.as_entries([entry]).tobytes()
            repeated = self._continues and found.flags & rec.BlockFlag.CARRIED
            self._report.samples += entry.count * (found.type == Type.SAMPLES and not repeated)

    def _check_index(self) -> None:
        found = np.frombuffer(self._entries, rec.ENTRY)
        try:
            segment = Segment(self._path)
            listed = segment.entries(lambda entries: np.ones(len(entries), bool))
        except DamagedError as error:
            self._report.problems.append(Problem(str(self._path), 0, self._size, str(error)))
            return
        totals = index.summed(segment.summary, 0), index.summed(found, 0)
        if not (np.array_equal(listed, found) and np.array_equal(*totals)):
            self._problem(0, self._size, "its index does not agree with its blocks")

    def _problem(self, start: int, end: int, what: str) -> None:
        self._sound = False
        self._report.problems.append(Problem(str(self._path), start, end, f"{self._path}: {what}"))
