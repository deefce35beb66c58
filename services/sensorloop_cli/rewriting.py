"""`recover`, `cut` and `merge`: each writes one new file, and leaves its sources as they are."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from sensorloop.channel import as_patterns, matches
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.rec import edit
from sensorloop.rec import recover as salvage
from sensorloop.rec.copied import Packing
from sensorloop.rec.keys import load_key
from sensorloop.rec.recording import Recording
from sensorloop_cli.output import print_json, print_table, printable, progress, size_text
from sensorloop_cli.recordings import size_of


class Target(NamedTuple):
    path: Path
    force: bool
    compress: bool | None
    encrypt: bool | None
    key_file: Path | None
    as_json: bool

    @property
    def packing(self) -> Packing:
        key = load_key(self.key_file) if self.key_file else None
        return Packing(self.compress, self.encrypt, key)


class Window(NamedTuple):
    """Each bound in seconds from the first sample or from a mark, or on the recording's clock."""

    start: float | None
    end: float | None
    mark: str | None
    start_ns: int | None
    end_ns: int | None

    def bounds(self, recording: Recording) -> tuple[int | None, int | None]:
        zero, _ = recording.span() or (0, 0)
        if self.mark:
            times = [mark.time_ns for mark in recording.marks if mark.name == self.mark]
            if not times:
                raise NotFoundError(f"{recording.path} has no mark {self.mark!r}")
            zero = times[0]

        def bound(seconds: float | None, time_ns: int | None) -> int | None:
            if seconds is not None and not math.isfinite(seconds * 1e9):
                raise InvalidError(f"a bound is a number of seconds, not {seconds}")
            return time_ns if seconds is None else zero + round(seconds * 1e9)

        return bound(self.start, self.start_ns), bound(self.end, self.end_ns)


def recover(source: Path, target: Target) -> None:
    with (
        draft_of(target, [source]) as draft,
        progress("recovering", 2 * size_of(source)) as advance,
    ):
        report = salvage.recover(source, draft, target.packing, advance)
    _conclude(target, asdict(report))
    if target.as_json:
        return
    print(*(printable(problem.message) for problem in report.damage), sep="\n", end="")
    print("" if report.damage else "nothing was damaged")
    if report.lost:
        rows = [(x.channel or x.what, x.count, x.start_ns, x.end_ns) for x in report.lost]
        print_table(["lost", ">count", ">from ns", ">to ns"], rows)
    if not report.counted:
        print("more may have been lost than can be counted")
    elif report.damage and not report.lost:
        print("nothing was lost")


def cut(source: Path, patterns: Sequence[str], window: Window, target: Target) -> None:
    packing = target.packing
    with Recording(source, packing.key) as recording, draft_of(target, [source]) as draft:
        start_ns, end_ns = window.bounds(recording)
        size = _payload_bytes(recording, patterns) * _share(recording, start_ns, end_ns)
        with progress("cutting", size) as advance:
            samples = edit.cut(
                recording, draft, patterns,
                start_ns=start_ns, end_ns=end_ns, packing=packing, progress=advance,
            )  # fmt: skip
    _conclude(target, {"samples": samples})


def merge(sources: Sequence[Path], target: Target) -> None:
    packing = target.packing
    with ExitStack() as opened, draft_of(target, sources) as draft:
        recordings = [opened.enter_context(Recording(source, packing.key)) for source in sources]
        with progress("merging", sum(_payload_bytes(r, ()) for r in recordings)) as advance:
            samples = edit.merge(recordings, draft, packing=packing, progress=advance)
    _conclude(target, {"samples": samples})


@contextmanager
def draft_of(target: Target, sources: Sequence[Path]) -> Iterator[Path]:
    with file_errors(target.path):
        out = target.path.resolve()
        for source in sources:
            if source.resolve() in (out, out.parent):
                raise InvalidError(f"{target.path} would change {source}; choose another place")
    refuse_to_overwrite(target.path, target.force)
    with drafted(target.path.parent, target.force) as scratch:
        yield scratch / target.path.name


def _payload_bytes(recording: Recording, patterns: Sequence[str]) -> int:
    wanted = as_patterns(patterns)
    return sum(s.payload_bytes for s in recording.summary() if matches(s.channel.name, wanted))


def _share(recording: Recording, start_ns: int | None, end_ns: int | None) -> float:
    first, last = recording.span() or (0, 0)
    start = first if start_ns is None else max(first, start_ns)
    end = last if end_ns is None else min(last, end_ns)
    return max(0, end - start) / (last - first) if last > first else 1


def _conclude(target: Target, fields: dict[str, Any]) -> None:
    size = size_of(target.path)
    if target.as_json:
        print_json({"path": str(target.path), "bytes": size} | fields)
    else:
        print(printable(f"{target.path}: {fields['samples']} samples, {size_text(size)}"))
