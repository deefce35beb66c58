"""Two recordings, compared channel by channel. docs/diff.md has the rules."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sensorloop.batch import FLAGS, MISSED, SEQUENCE, TIME, Batch, Ints
from sensorloop.channel import as_patterns, matches
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.query.contents import ABSENT, Judge, Unequal
from sensorloop.query.fields import Mask, unknown
from sensorloop.query.pairing import Step, paired
from sensorloop.query.reading import timed
from sensorloop.query.sifting import all_the_same, other_bytes, other_stamps, other_values
from sensorloop.query.tolerances import Tolerances
from sensorloop.rec.recording import Recording
from sensorloop.sample import Flag, Sample, Unpacker

MAX_TIME_NS = 1 << 61


@dataclass(frozen=True)
class Divergence:
    channel: str
    time_ns: int
    """On the channel's clock in the first recording."""
    sequence: int
    field: str
    """Or `sample` where one of the two has none within the tolerance of that time."""
    a: Any
    b: Any

    def __str__(self) -> str:
        when = f"{self.channel} at {self.time_ns / 1e9:.6f} s (sequence {self.sequence})"
        return f"{when}: {self.field} is {self.a} in A and {self.b} in B"


@dataclass
class ChannelDiff:
    name: str
    paired: int = 0
    different: int = 0
    """Of the pairs."""
    only_a: int = 0
    only_b: int = 0
    most_apart_ns: int = 0
    """The greatest difference in time within a pair."""
    first: Divergence | None = None


@dataclass
class Diff:
    channels: list[ChannelDiff]
    first: Divergence | None
    """The earliest of all channels."""

    @property
    def same(self) -> bool:
        return self.first is None

    def as_dict(self) -> dict[str, Any]:
        return {"same": self.same, **asdict(self)}


def diff(
    a: Recording | str | os.PathLike[str],
    b: Recording | str | os.PathLike[str],
    channels: str | Iterable[str] = (),
    *,
    time_tolerance_ns: float = 0,
    tolerance: float | Mapping[str, float] = 0,
    relative_tolerance: float = 0,
    ignore: Iterable[str] = (),
    min_psnr: float | None = None,
    shift_ns: float | None = 0,
    common: bool = False,
    progress: Callable[[int], None] = lambda samples: None,
) -> Diff:
    """`tolerance` is one number, or one for each pattern of fields.

    `shift_ns` is how much later `b`'s times are meant to be; with None, the channels that both have
    begin together. With `common`, a channel that only one of them has is left out.
    """
    tolerances = Tolerances(tolerance, relative_tolerance, ignore, min_psnr)
    if not (0 <= time_tolerance_ns <= MAX_TIME_NS and abs(shift_ns or 0) <= MAX_TIME_NS):
        raise InvalidError(
            "the time's tolerance is at least 0, and it and the shift under 70 years"
        )
    first, second = (r if isinstance(r, Recording) else Recording(r) for r in (a, b))
    results = []
    names = _names(first, second, as_patterns([channels]), tolerances, common)
    shifts = _alignment(first, second, names) if shift_ns is None else {}
    for name in names:
        shift = shifts.get(name, round(shift_ns or 0))
        comparison = _Comparison(name, tolerances, shift)
        batches = _batches(first, name), _batches(second, name)
        for step in paired(*batches, round(time_tolerance_ns), shift):
            comparison.add(step)
            progress(sum(len(batch.rows) for batch in (step.a, step.b) if batch))
        results.append(comparison.result)

    def on_the_timeline(found: Divergence) -> int:
        clock = (second.channels | first.channels)[found.channel].clock
        return found.time_ns + (second.offsets | first.offsets).get(clock, 0)

    found = [result.first for result in results if result.first]
    return Diff(results, min(found, key=on_the_timeline, default=None))


def _names(
    a: Recording, b: Recording, patterns: list[str], tolerances: Tolerances, common: bool
) -> list[str]:
    either = a.channels | b.channels
    for pattern in patterns:
        if either and not any(matches(name, [pattern]) for name in either):
            raise unknown(f"{a.path}, like {b.path},", "channel", pattern, either)
    names = a.channels.keys() & b.channels.keys() if common else either
    chosen = sorted(n for n in names if matches(n, patterns) and not tolerances.ignores(n))
    if either and not chosen:
        raise NotFoundError("no channel is left to compare")
    return chosen


def _alignment(a: Recording, b: Recording, names: list[str]) -> dict[str, int]:
    """One shift for all channels of a clock, so that a delay among them still shows."""
    begun = [
        {s.channel.name: s.start_ns for s in r.summary(carried=False) if s.start_ns is not None}
        for r in (a, b)
    ]
    shared = [name for name in names if name in begun[0] and name in begun[1]]
    shifts: dict[str, int] = {}
    for clock in {a.channels[name].clock for name in shared}:
        own = [name for name in shared if a.channels[name].clock == clock]
        timely = [name for name in own if not a.channels[name].latched] or own
        first, second = (min(times[name] for name in timely) for times in begun)
        shifts |= dict.fromkeys(own, second - first)
    return shifts


def _batches(recording: Recording, name: str) -> Iterator[Batch]:
    for group in recording.groups(name):
        yield from (batch for batch, _ in timed(recording, group))


class _Comparison:
    def __init__(self, name: str, tolerances: Tolerances, shift_ns: int) -> None:
        self.result = ChannelDiff(name)
        self._judge, self._shift_ns = Judge(name, tolerances), shift_ns
        self._tolerances = tolerances
        self._unpackers = Unpacker(), Unpacker()
        self._in_step = True
        """Whether both videos have had the same packets since a keyframe."""

    def add(self, step: Step) -> None:
        result = self.result
        result.only_a += self._unpaired(step.a, step.in_a, 0, "present", ABSENT)
        result.only_b += self._unpaired(step.b, step.in_b, self._shift_ns, ABSENT, "present")
        video = any(batch and batch.channel.encoding in VIDEO for batch in step[:2])
        # A video's decoder has to see every packet, also those without a partner.
        frames = [
            list(u.samples(s)) if video and s and len(s.rows) else []
            for u, s in zip(self._unpackers, step[:2], strict=True)
        ]
        if not (step.a and step.b and len((a := step.a.take(step.in_a)).rows)):
            self._in_step = False
            return
        b = step.b.take(step.in_b)
        result.paired += len(a.rows)
        apart = b.rows[:, TIME] - a.rows[:, TIME]
        extremes = (abs(int(each) - self._shift_ns) for each in (apart.min(), apart.max()))
        result.most_apart_ns = max(result.most_apart_ns, *extremes)
        if video:
            different = self._frames(step, frames, a, b)
        else:
            different = np.zeros(len(a.rows), bool) if all_the_same(a, b) else self._contents(a, b)
        for where, unequal in other_stamps(a, b, self._tolerances):
            different = different | where
            self._note(a, int(where.argmax()), unequal)
        result.different += int(np.count_nonzero(different))

    def _unpaired(
        self, batch: Batch | None, pairs: Ints | slice, shift_ns: int, *sides: str
    ) -> int:
        if batch is None or isinstance(pairs, slice) or len(pairs) == len(batch.rows):
            return 0
        alone = np.delete(np.arange(len(batch.rows)), pairs)
        self._note(batch, alone[0], Unequal("sample", *sides), shift_ns)
        return len(alone)

    def _contents(self, a: Batch, b: Batch) -> Mask:
        different, suspects = other_values(a, b, self._tolerances)
        # Only the first is described.
        if different.any() and a.rows.item(row := different.argmax(), TIME) < self._first_ns:
            suspects[row] = True
        if len(rows := np.flatnonzero(suspects)):
            pairs = (u.samples(s.take(rows)) for u, s in zip(self._unpackers, (a, b), strict=True))
            for row, x, y in zip(rows.tolist(), *pairs, strict=True):
                different[row] = self._differ(a, row, x, y)
        return different

    def _frames(self, step: Step, frames: list[list[Sample]], a: Batch, b: Batch) -> Mask:
        """The same packet gives the same picture only if those before it were the same."""
        in_a, in_b = (np.arange(len(f))[at] for f, at in zip(frames, step[2:], strict=True))
        skipped = (np.diff(in_a, prepend=-1) > 1) | (np.diff(in_b, prepend=-1) > 1)
        skipped |= (a.rows[:, MISSED] > 0) != (b.rows[:, MISSED] > 0)
        keyframes = a.rows[:, FLAGS] & b.rows[:, FLAGS] & Flag.KEYFRAME != 0
        suspects, different = other_bytes(a, b), np.zeros(len(a.rows), bool)
        for row, (x, y) in enumerate(zip(in_a, in_b, strict=True)):
            self._in_step = not suspects[row] and (
                keyframes[row] or (self._in_step and not skipped[row])
            )
            if not self._in_step:
                different[row] = self._differ(a, row, frames[0][x], frames[1][y])
        self._in_step &= (in_a[-1] + 1, in_b[-1] + 1) == tuple(map(len, frames))
        return different

    def _differ(self, batch: Batch, row: int, a: Sample, b: Sample) -> bool:
        if unequal := self._judge.samples(a, b):
            self._note(batch, row, unequal)
        return unequal is not None

    @property
    def _first_ns(self) -> float:
        return self.result.first.time_ns if self.result.first else math.inf

    def _note(self, batch: Batch, row: int, unequal: Unequal, shift_ns: int = 0) -> None:
        if (time_ns := batch.rows.item(row, TIME) - shift_ns) < self._first_ns:
            sequence = batch.rows.item(row, SEQUENCE)
            self.result.first = Divergence(self.result.name, time_ns, sequence, *unequal)
