"""A recording that several hosts have made: a part each, read as one from one folder.

A part is an ordinary recording, whose tags say which host made it and which others there are.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sensorloop.batch import PUBLISH, TIME, Batch
from sensorloop.rec import annotations
from sensorloop.rec.clocks import Reading, first_readings
from sensorloop.rec.format import NO_CHANNEL, Type
from sensorloop.rec.index import Entries
from sensorloop.rec.segment import Segment

# The tags: what all parts share, this part's host, and for each host how far its clock is ahead.
ID_TAG, OWN_TAG, _HOST_TAG = "@parts", "@part", "@host:"
INTERNAL = "internal"
# Clocks whose first samples put them closer than this are one: the rest is the sensors' delay.
SAME_CLOCK_NS = 10**9


class Part(NamedTuple):
    host: str
    offset_ns: int
    """How far its host's time of day was ahead of the first host's."""
    present: bool = True
    shift_ns: int = 0
    """What is added to the times of its channels on the internal clock, each host's own."""


def tags_for(offsets: Mapping[str, int], host: str, identity: str) -> dict[str, str]:
    listed = {_HOST_TAG + name: str(offset_ns) for name, offset_ns in offsets.items()}
    return listed | {ID_TAG: identity, OWN_TAG: host}


def offsets_in(tags: Mapping[str, str]) -> dict[str, int]:
    """By host. Empty unless these are the tags of a part."""
    return {
        name.removeprefix(_HOST_TAG): int(value)
        for name, value in sorted(tags.items())
        if OWN_TAG in tags and name.startswith(_HOST_TAG) and re.fullmatch("-?[0-9]{1,18}", value)
    }


def is_own_tag(name: str) -> bool:
    return name in (ID_TAG, OWN_TAG) or name.startswith(_HOST_TAG)


def file_prefix(host: str) -> str:
    """What comes before the name of each of its segments, in a folder of all parts."""
    return re.sub("[^A-Za-z0-9_.-]", "_", host).lstrip(".") + "@"


def is_part_file(path: Path) -> bool:
    return bool(re.fullmatch(r".+_[0-9]+@[0-9]{6,}\.rec", path.name))


def missing_text(hosts: Sequence[str]) -> str:
    return "; ".join(f"the part of the host {host} is missing" for host in hosts)


class Moved(Segment):
    """A segment whose times are given as the first host would have had them."""

    part = Part("", 0)

    def __init__(self, part: Part, path: Path, *others: Any) -> None:
        super().__init__(path, *others)
        self.part = part
        self.summary, self.tail = self._moved(self.summary), self._moved(self.tail)
        self.clocks = {
            clock: (time_ns + part.shift_ns * (clock == INTERNAL), host_ns - part.offset_ns)
            for clock, (time_ns, host_ns) in self.clocks.items()
        }

    def batch(self, offset: int) -> Batch:
        batch = super().batch(offset)
        batch.rows[:, TIME] += self.part.shift_ns * (batch.channel.clock == INTERNAL)
        batch.rows[:, PUBLISH] -= self.part.offset_ns
        return batch

    def _index(self, offset: int) -> tuple[int, Entries]:
        previous, entries = super()._index(offset)
        return previous, self._moved(entries)

    def _moved(self, entries: Entries) -> Entries:
        moved, numbers = entries.copy(), entries["channel"]
        internal = [number for number, c in self.channels.items() if c.clock == INTERNAL]
        timed = (entries["type"] == Type.SAMPLES) | (entries["type"] == Type.GAP)
        for column in "min_time_ns", "max_time_ns":
            moved[column][timed & np.isin(numbers, internal)] += self.part.shift_ns
            moved[column][timed & (numbers == NO_CHANNEL)] -= self.part.offset_ns
        return moved


def by_recording(segments: Sequence[Segment]) -> list[list[Segment]]:
    runs: dict[bytes, list[Segment]] = {}
    for segment in segments:
        if segment.header:
            runs.setdefault(segment.header.recording_id, []).append(segment)
    return list(runs.values())


def tags_of(segments: Sequence[Segment]) -> dict[str, str]:
    notes = (note for segment in reversed(segments) for note in segment.notes(annotations.TAGS))
    return annotations.tags_in(notes)


def related(segments: Sequence[Segment]) -> list[tuple[Part, list[Segment]]]:
    """All hosts' parts, each with its segments. Empty if these are no parts of one recording."""
    runs = [(tags_of(run), run) for run in by_recording(segments)]
    if len({tags.get(ID_TAG) for tags, _ in runs}) != 1 or not all(offsets_in(t) for t, _ in runs):
        return []
    own: dict[str, list[Segment]] = {}
    for tags, run in runs:
        own.setdefault(tags[OWN_TAG], []).extend(run)
    offsets = dict.fromkeys(own, 0) | offsets_in(runs[0][0])
    # A part that is read alone keeps its own host's times.
    zero = offsets[next(iter(own))]
    offsets = {host: offset_ns - zero for host, offset_ns in offsets.items()}
    shifts = _shifts(own, offsets)
    return [
        (Part(host, offset_ns, host in own, shifts.get(host, 0)), own.get(host, []))
        for host, offset_ns in offsets.items()
    ]


def _shifts(parts: Mapping[str, list[Segment]], offsets: Mapping[str, int]) -> dict[str, int]:
    """What puts each part's internal clock onto that of the first part which has one."""
    channels = {h: [c for s in run for c in s.channels.values()] for h, run in parts.items()}
    homes = {channel.name: host for host, found in channels.items() for channel in found}
    readings: dict[str, Reading] = {}
    borrowed: dict[str, str] = {}
    for host, run in parts.items():
        sources = (c.source for c in channels[host] if c.source and c.clock == INTERNAL)
        # What a job derives keeps its source's times, and so the clock of the source's host.
        if home := next((homes[name] for name in sources if homes.get(name, host) != host), None):
            borrowed[host] = home
        elif reading := first_readings((s.clocks, s.latched_clocks) for s in run).get(INTERNAL):
            readings[host] = reading
    lags = {host: host_ns - time_ns for host, (time_ns, host_ns) in readings.items()}
    first, shifts = next(iter(lags), ""), {}
    for host, lag_ns in lags.items():
        ahead_ns = offsets[host] - offsets[first]
        if max(abs(lag_ns), abs(lags[first])) < SAME_CLOCK_NS:
            # Both stamp with their host's time of day.
            shifts[host] = -ahead_ns
        elif abs(apart_ns := lag_ns - lags[first] - ahead_ns) >= SAME_CLOCK_NS:
            shifts[host] = apart_ns
    return shifts | {host: shifts.get(home, 0) for host, home in borrowed.items()}
