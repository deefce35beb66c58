"""Cutting, merging and rewriting recordings, into a new file."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from sensorloop.batch import TIME, Batch
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.rec import annotations
from sensorloop.rec.copied import AS_THE_SOURCES, Copy, Packing
from sensorloop.rec.format import BlockFlag, Type
from sensorloop.rec.mapped import as_path
from sensorloop.rec.parts import is_own_tag
from sensorloop.rec.recording import ChannelSummary, Recording
from sensorloop.rec.segment import Segment
from sensorloop.rec.selection import Selection, as_bound

# Told each number of payload bytes that is done.
Progress = Callable[[int], None]


def cut(
    source: Recording,
    out: str | os.PathLike[str],
    patterns: Iterable[str] = (),
    *,
    start_ns: int | None = None,
    end_ns: int | None = None,
    packing: Packing = AS_THE_SOURCES,
    progress: Progress = lambda _: None,
) -> int:
    """Copies channels from `start_ns` until before `end_ns` on the recording's timeline.

    A latched channel begins with the sample that was in force, and video with its keyframe.
    Returns the number of samples.
    """
    start_ns, end_ns = as_bound("start_ns", start_ns), as_bound("end_ns", end_ns)
    window = -math.inf if start_ns is None else start_ns, math.inf if end_ns is None else end_ns
    if window[0] >= window[1]:
        raise InvalidError(f"the start, {start_ns} ns, is not before the end, {end_ns} ns")
    patterns = list(patterns)
    selection = source.select(
        patterns, start_ns=start_ns, end_ns=end_ns, latched=True, clock=source.timeline
    )
    if not selection.spans:
        raise NotFoundError(f"{source.path} has no channel that matches {' or '.join(patterns)}")
    with Copy(as_path(out), source.headers, packing, "cut") as copy:
        _describe(copy, [(source, selection)])
        _copy_samples(copy, selection, [], progress)
        _copy_annotations(copy, [source], window)
        only_latched = all(channel.latched for channel in selection.spans)
        if not copy.samples or (copy.samples == copy.carried and not only_latched):
            raise NotFoundError(f"{source.path} has no such samples in that span of time")
    return copy.samples


def merge(
    sources: Sequence[Recording],
    out: str | os.PathLike[str],
    *,
    packing: Packing = AS_THE_SOURCES,
    progress: Progress = lambda _: None,
) -> int:
    """Copies whole recordings into one. Returns the number of samples.

    A channel may be in several, at times that do not overlap. Each clock keeps the offset that it
    has in the earliest recording.
    """
    sources = sorted(sources, key=_beginning)
    _refuse_overlaps(sources)
    parts = [(source, source.select()) for source in sources]
    headers = [header for source in sources for header in source.headers]
    with Copy(as_path(out), headers, packing, "merge") as copy:
        _describe(copy, parts)
        copied: list[ChannelSummary] = []
        for source, selection in parts:
            _copy_samples(copy, selection, copied, progress)
            copied += [summary for summary in source.summary() if summary.count]
        _copy_annotations(copy, sources, (-math.inf, math.inf))
    return copy.samples


def rewrite(
    source: Recording,
    out: str | os.PathLike[str],
    change: Callable[[Batch], Iterable[Batch]],
    how: str,
) -> int:
    """Copies all, with what `change` makes of each block, in the order in which they were written.

    The copy notes `how` it was made. Returns the number of samples.
    """
    selection = source.select()
    with Copy(as_path(out), source.headers, AS_THE_SOURCES, how) as copy:
        for clock, reading in source.readings.items():
            copy.relate_clock(clock, reading)
        for segment in selection.segments:
            copy.next_source()
            blocks = segment.entries(selection.filter(segment))
            for offset, flags in blocks[["offset", "flags"]].tolist():
                for batch in change(segment.batch(offset)):
                    copy.add(batch, carried=bool(flags & BlockFlag.CARRIED))
            _copy_gaps(copy, segment, selection)
        for total in source.summary():
            if not total.count:
                copy.declare(total.channel)
        _copy_annotations(copy, [source], (-math.inf, math.inf))
    return copy.samples


def _beginning(source: Recording) -> tuple[int, int]:
    started = min((header.start_time_ns for header in source.headers), default=0)
    return started, (source.span() or (0, 0))[0] + source.offsets.get(source.timeline or "", 0)


def _refuse_overlaps(sources: Sequence[Recording]) -> None:
    """The same samples would be there twice, or two sensors under one name."""
    spans = sorted(
        (s.channel.name, s.start_ns, s.end_ns, str(source.path))
        for source in sources
        for s in source.summary(carried=False)
        if s.start_ns is not None and s.end_ns is not None and not s.channel.latched
    )
    for (name, _, end_ns, first), (other, start_ns, _, second) in pairwise(spans):
        if name == other and start_ns <= end_ns:
            raise InvalidError(
                f"{first} and {second} both have {name} at {start_ns} ns; "
                "cut that channel or that time out of one of them first"
            )


def _describe(copy: Copy, parts: Sequence[tuple[Recording, Selection]]) -> None:
    channels = [channel for _, selection in parts for channel in selection.spans]
    for name in dict.fromkeys(channel.name for channel in channels):
        copy.declare(next(channel for channel in channels if channel.name == name))
    for source, _ in parts:
        for clock, reading in source.readings.items():
            copy.relate_clock(clock, reading)


def _copy_samples(
    copy: Copy, selection: Selection, copied: Sequence[ChannelSummary], progress: Progress
) -> None:
    """What only leads up to the selection is left out where it has been `copied` already."""
    for segment in selection.segments:
        copy.next_source()
        for offset, flags in segment.entries(selection.filter(segment))[
            ["offset", "flags"]
        ].tolist():
            batch = segment.batch(offset)
            progress(len(batch.data))
            span = selection.spans[batch.channel]
            batch = span.clip(batch)
            times = batch.rows[:, TIME]
            leading = (times < span.start) | bool(flags & BlockFlag.CARRIED)
            new = leading.copy()
            for there in copied if leading.any() else ():
                if there.channel.name == batch.channel.name:
                    new &= (times < (there.start_ns or 0)) | (times > (there.end_ns or 0))
            copy.add(batch.take(new), carried=True)
            copy.add(batch.take(~leading) if leading.any() else batch)
        _copy_gaps(copy, segment, selection)


def _copy_gaps(copy: Copy, segment: Segment, selection: Selection) -> None:
    gaps = segment.entries(selection.filter(segment, Type.GAP))
    for number, count, time_ns in gaps[["channel", "count", "min_time_ns"]].tolist():
        if time_ns >= selection.spans[channel := segment.channels[number]].start:
            copy.gap(channel, count, time_ns)


def _copy_annotations(
    copy: Copy, sources: Sequence[Recording], window: tuple[float, float]
) -> None:
    tags: dict[str, str] = {}
    # Parts of one recording have the same marks and attachments.
    marked: set[tuple[str, int]] = set()
    attached: set[bytes] = set()
    for source in sources:
        # The copy is no part of a recording of several hosts, whatever it is made of.
        tags |= {name: value for name, value in source.tags.items() if not is_own_tag(name)}
        clock, (start, end) = source.timeline, window
        for name, host_ns, time_ns, details in source.marks:
            if start <= time_ns < end and (name, host_ns) not in marked:
                body = annotations.mark_body(name, details, (clock, time_ns) if clock else None)
                copy.annotation(Type.MARK, host_ns, body)
        marked |= {mark[:2] for mark in source.marks}
        for name, media_type, host_ns, content in source.attachments:
            if (body := annotations.attachment_body(name, media_type, content)) not in attached:
                attached.add(body)
                copy.annotation(Type.ATTACHMENT, host_ns, body)
        offset = source.offsets.get(clock or "", 0)
        for host_ns in source.interruptions():
            if start <= host_ns - offset < end:
                copy.gap(None, 0, host_ns)
        _copy_notes(copy, source, end + offset)
    if tags:
        copy.note({"type": annotations.TAGS, "tags": tags})


def _copy_notes(copy: Copy, source: Recording, end_ns: float) -> None:
    """Those until the end, and the first report on the clocks after it, which covers the rest."""
    for segment in source.segments:
        for note in reversed(list(segment.notes())):
            if note["type"] != annotations.TAGS:
                copy.note(note)
            if note["type"] == annotations.CLOCK_HEALTH and note["host_time_ns"] >= end_ns:
                return
