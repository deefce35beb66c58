"""An expression's values for samples as they come, from a recording or from the bus."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import TIME, Batch, Ints, new_rows
from sensorloop.channel import Channel
from sensorloop.query.evaluator import Evaluator, Rows
from sensorloop.query.fields import Chain, Field, Mask
from sensorloop.query.levels import ROWS, Level, Levels, TooManyItems
from sensorloop.query.messages import Sightings
from sensorloop.query.operations import Column, reals, truth
from sensorloop.query.reading import Timed, split
from sensorloop.query.sources import ChannelReader, Source, last_of
from sensorloop.query.syntax import Path, paths_in
from sensorloop.query.vocabulary import INTERVAL


class Values(NamedTuple):
    times_ns: Ints
    values: NDArray[Any]
    """Truth values or float64. Where one is missing, it is False or NaN."""
    known: Mask
    """False where a field that the value depends on is missing."""


class _Run(NamedTuple):
    """Samples of a source that follow one another."""

    field: Field
    rows: Ints
    times_ns: Ints
    numbers: Ints
    """Each one's place among its channel's samples in the chunk."""


class _Chunk:
    """Each source's new samples, after the one that it holds from earlier."""

    def __init__(
        self,
        sources: Mapping[Path, Source | None],
        runs: Mapping[Source, list[_Run]],
        intervals: Mapping[Source, float],
        times: Mapping[str, Ints],
    ) -> None:
        self.sources, self._runs, self._intervals = sources, runs, intervals
        self._fields = {
            s: r[0].field if len(r) == 1 else Chain([p.field for p in r]) for s, r in runs.items()
        }
        self.own_times = {s: _joined([run.times_ns for run in some]) for s, some in runs.items()}
        self._times = times

    def stretches(self) -> Iterator[Rows]:
        """The rows, cut where a source has its first sample."""
        if len(self._runs) == 1:
            ((source, own),) = self.own_times.items()
            first = int(source in self._intervals)
            yield self._rows(own[first:], {source: slice(first, None)})
            return
        times, held = self._merged(self._times)
        changes = [np.flatnonzero(np.diff(at < 0)) + 1 for at in held.values()]
        for start, end in pairwise(np.unique(np.concatenate([[0, len(times)], *changes]))):
            begun = {source: at[start:end] for source, at in held.items() if at[start] >= 0}
            yield self._rows(times[start:end], begun)
        if not len(times) or any(at[-1] < 0 for at in held.values()):
            # Without rows all of it is evaluated, which checks its names and gives its type.
            yield self._rows(times[:0], {source: at[:0] for source, at in held.items()})

    def _rows(self, times: Ints, held: Mapping[Source, Ints | slice]) -> Rows:
        sizes: dict[Any, int] = {source: field.size for source, field in self._fields.items()}
        sources = {path: s for path, s in self.sources.items() if s and s in held}
        absent = self.sources.keys() - sources.keys()
        return Rows(times, Levels(sizes | {ROWS: len(times)}, held), sources, absent)

    def _merged(self, times: Mapping[str, Ints]) -> tuple[Ints, dict[Source, Ints]]:
        """A row sees its own sample, and of other channels all that is not later; -1 for none."""
        numbers = {s: _joined([run.numbers for run in some]) for s, some in self._runs.items()}
        rows = {}
        for name, stamps in times.items():
            used = np.zeros(len(stamps) + 1, bool)
            for source in filter(lambda source: source.channel == name, numbers):
                used[numbers[source]] = True
            rows[name] = np.flatnonzero(used[:-1])
        row_times = np.concatenate([times[name][own] for name, own in rows.items()])
        # Live, a channel's times may step back, and what is held may be later than what comes.
        keys = {name: np.maximum.accumulate(stamps) for name, stamps in times.items()}
        row_keys = {name: keys[name][at] for name, at in rows.items()}
        order = np.argsort(np.concatenate(list(row_keys.values())), kind="stable")
        held = {}
        for source in self._runs:
            kept = int(source in self._intervals)
            own = keys[source.channel][numbers[source][kept:]]
            counts = [
                np.searchsorted(numbers[source], at, "right")
                if name == source.channel
                else np.searchsorted(own, row_keys[name], "right") + kept
                for name, at in rows.items()
            ]
            held[source] = np.concatenate(counts)[order] - 1
        return row_times[order], held

    def field(self, source: Source) -> Field:
        return self._fields[source]

    def stamps(self, source: Source, column: int, level: Level) -> Column:
        times = self.own_times[source]
        if column == INTERVAL:
            steps = np.concatenate([[self._intervals.get(source, np.nan)], np.diff(times)])
            return Column(steps[: len(times)], ~np.isnan(steps[: len(times)]), level=level)
        if column == TIME:
            return Column(times, level=level)
        return Column(_joined([run.rows[:, column] for run in self._runs[source]]), level=level)


def _joined(parts: Sequence[Ints]) -> Ints:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _together(parts: Sequence[Values]) -> Values:
    return Values._make(map(_joined, zip(*parts, strict=True)))


def _values(times_ns: Ints, result: Column, logical: bool) -> Values:
    values = truth(result.values) if logical else reals(result.values)
    if result.known is None:
        return Values(times_ns, values, np.ones(len(values), bool))
    missing = False if logical else np.nan
    return Values(times_ns, np.where(result.known, values, missing), result.known)


class Stream:
    """Holds each source's last sample. One thread uses it."""

    def __init__(self, tree: ast.expr, channels: Mapping[str, Channel]) -> None:
        """Raises if it does not fit `channels`. One that it names and they lack has no sample."""
        self._tree, paths = tree, list(paths_in(tree))
        self.sightings = Sightings()
        self._evaluator = Evaluator(self.sightings)
        self._readers = {
            name: ChannelReader(channel, [p for p in paths if p.channel == name], self.sightings)
            for name, channel in channels.items()
        }
        self._sources = {p: s for r in self._readers.values() for p, s in r.sources.items()}
        self._paths = {path: self._sources.get(path) for path in paths}
        self._empty = {name: Batch(c, new_rows(0), memoryview(b"")) for name, c in channels.items()}
        self._held: dict[Source, _Run] = {}
        self._intervals: dict[Source, float] = {}
        self.add([])

    @property
    def remembers(self) -> bool:
        return any(reader.remembers for reader in self._readers.values())

    @property
    def holds_all(self) -> bool:
        return self._held.keys() >= set(self._sources.values())

    def add(self, batches: Sequence[Timed]) -> Values:
        """Each channel's samples come in their order."""
        try:
            return self._evaluate(batches)
        except TooManyItems:
            times = np.unique(np.concatenate([times for _, times in batches]))
            if len(times) < 2:
                raise
        return _together(list(map(self.add, split(batches, times[len(times) // 2]))))

    def _evaluate(self, batches: Sequence[Timed]) -> Values:
        runs = {s: [self._held[s]] if s in self._held else [] for s in self._sources.values()}
        times = {}
        for name in self._readers:
            own = [timed for timed in batches if timed[0].channel.name == name]
            own = own or [(self._empty[name], np.zeros(0, np.int64))]
            for source, run in self._runs(name, own):
                if run.field.size or not runs[source]:
                    runs[source].append(run)
            times[name] = _joined([stamps for _, stamps in own])
        chunk = _Chunk(self._paths, runs, dict(self._intervals), times)
        parts = [
            (r.times_ns, self._evaluator.column(self._tree, chunk, r)) for r in chunk.stretches()
        ]
        for source, (*_, last) in runs.items():
            if last.field.size and last is not self._held.get(source):
                stamps = chunk.own_times[source]
                self._intervals[source] = stamps[-1] - stamps[-2] if len(stamps) > 1 else np.nan
                self._held[source] = _Run(
                    last_of(last.field), last.rows[-1:], stamps[-1:], np.array([-1])
                )
        logical = parts[-1][1].values.dtype == bool
        return _together([_values(*part, logical) for part in parts])

    def _runs(self, name: str, batches: Sequence[Timed]) -> Iterator[tuple[Source, _Run]]:
        before = 0
        for batch, times in batches:
            numbers = np.arange(before, before + len(times))
            for source, (field, at) in self._readers[name].read(batch):
                yield source, _Run(field, batch.rows[at], times[at], numbers[at])
            before += len(times)
