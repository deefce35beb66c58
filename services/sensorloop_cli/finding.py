"""`find`: an expression's events, as a list, as marks or as clips."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError, LimitError
from sensorloop.query import Event, Expression, Values
from sensorloop.query.spans import spans
from sensorloop.rec import edit
from sensorloop.rec.annotations import MAX_NAME_LENGTH, Mark, checked_text
from sensorloop.rec.copied import Packing
from sensorloop.rec.keys import load_key
from sensorloop.rec.recording import Recording
from sensorloop_cli import rewriting
from sensorloop_cli.output import print_json, printable, progress

MAX_MARKS = 100_000
MAX_CLIPS = 10_000
MAX_SECONDS = 1e9


class Search(NamedTuple):
    expression: str
    window: rewriting.Window
    merge: float
    min_duration: float
    limit: int | None


class Keeping(NamedTuple):
    """What becomes of the events, beside being listed."""

    mark: str | None
    out: Path | None
    clips: Path | None
    before: float
    after: float
    channels: Sequence[str]
    force: bool


def find(
    path: Path, search: Search, keeping: Keeping, key_file: Path | None, as_json: bool
) -> None:
    expression, key = Expression(search.expression), load_key(key_file) if key_file else None
    if keeping.mark is not None:
        checked_text("a mark's name", keeping.mark)
        if keeping.out:
            refuse_to_overwrite(keeping.out, keeping.force)
        elif not (keeping.clips or path.is_dir()):
            raise InvalidError(f"{path} is one file, which never changes; -o OUT.rec marks a copy")
    with Recording(path, key) as recording:
        first_ns, last_ns = recording.span() or (0, 0)
        chunks = expression.over(recording, *search.window.bounds(recording))
        with progress("searching", last_ns - first_ns) as advance:
            found = spans(
                _told(chunks, first_ns, advance), _ns(search.merge), _ns(search.min_duration)
            )
            events = list(islice(found, search.limit))
        written = _keep(recording, key, expression, events, keeping)
    if as_json:
        listed = [{"start_ns": s, "end_ns": e, "samples": n} for s, e, n in events]
        print_json(
            {
                "expression": expression.text,
                "count": len(events),
                "events": listed,
                "files": written,
            }
        )
        return
    # Rich would take a minute to lay out what a careless bound finds.
    lines = [f"{'start s':>12}  {'seconds':>10}  {'samples':>8}  {'start ns':>19}"] * bool(events)
    lines += [
        f"{(start - first_ns) / 1e9:12.3f}  {(end - start) / 1e9:10.3f}  {samples:8}  {start:19}"
        for start, end, samples in events
    ]
    count = f"{len(events) or 'no'} event{'s' * (len(events) != 1)}"
    print("\n".join([*lines, count, *map(printable, written)]))


def _ns(seconds: float) -> int:
    if not 0 <= seconds <= MAX_SECONDS:
        raise InvalidError(f"a duration is from 0 to {MAX_SECONDS:g} seconds, not {seconds:g}")
    return round(seconds * 1e9)


def _told(
    chunks: Iterable[Values], at_ns: int, advance: Callable[[float], None]
) -> Iterator[Values]:
    for chunk in chunks:
        advance(-at_ns + (at_ns := chunk.times_ns.item(-1)))
        yield chunk


def _keep(
    recording: Recording,
    key: bytes | None,
    expression: Expression,
    events: list[Event],
    keeping: Keeping,
) -> list[str]:
    """Returns the files that it has written."""
    if keeping.mark is None and not keeping.clips:
        return []
    if len(events) > MAX_MARKS:
        raise LimitError(
            f"{len(events)} events are more than the {MAX_MARKS} that can be kept; "
            "see --merge, --min-duration and --limit"
        )
    name = keeping.mark or " ".join(expression.text.split())[:MAX_NAME_LENGTH]
    offset = recording.offsets.get(recording.timeline or "", 0)
    there = {(mark.name, mark.time_ns) for mark in recording.marks}
    marks = [
        Mark(name, event.start_ns + offset, event.start_ns, _details(expression, event))
        for event in events
        if (name, event.start_ns) not in there
    ]
    if not (keeping.out or keeping.clips):
        from sensorloop_recorder.annotating import add_marks

        return [str(add_marks(recording.path, marks, key))] if marks else []
    # What is cut from it takes these along.
    recording.marks = [*recording.marks, *marks]
    written = _clips(recording, key, events, keeping) if keeping.clips else []
    if keeping.out:
        written.append(keeping.out)
        target = rewriting.Target(keeping.out, keeping.force, None, None, None, False)
        size = sum(summary.payload_bytes for summary in recording.summary())
        with (
            rewriting.draft_of(target, [recording.path]) as draft,
            progress("copying", size) as advance,
        ):
            edit.cut(recording, draft, keeping.channels, packing=Packing(key=key), progress=advance)
    return list(map(str, written))


def _details(expression: Expression, event: Event) -> dict[str, Any]:
    seconds = (event.end_ns - event.start_ns) / 1e9
    return {"expression": expression.text, "seconds": seconds, "samples": event.samples}


def _clips(
    recording: Recording, key: bytes | None, events: list[Event], keeping: Keeping
) -> list[Path]:
    """Events whose clips would overlap share one."""
    windows: list[list[int]] = []
    for event in events:
        start, end = event.start_ns - _ns(keeping.before), event.end_ns + _ns(keeping.after) + 1
        if windows and start < windows[-1][1]:
            windows[-1][1] = end
        else:
            windows.append([start, end])
    if len(windows) > MAX_CLIPS:
        raise LimitError(f"{len(windows)} clips are over the limit of {MAX_CLIPS}; see --limit")
    assert keeping.clips
    stem = recording.path.resolve().name.removesuffix(".rec")
    paths = [keeping.clips / f"{stem}-{number + 1:04}.rec" for number in range(len(windows))]
    if keeping.clips.resolve() == recording.path.resolve():
        raise InvalidError(f"{keeping.clips} would change the recording; choose another place")
    for path in paths:
        refuse_to_overwrite(path, keeping.force)
    with (
        drafted(keeping.clips, keeping.force) as scratch,
        progress("cutting", len(paths)) as advance,
    ):
        for path, (start, end) in zip(paths, windows, strict=True):
            edit.cut(
                recording, scratch / path.name, keeping.channels,
                start_ns=start, end_ns=end, packing=Packing(key=key),
            )  # fmt: skip
            advance(1)
    return paths
