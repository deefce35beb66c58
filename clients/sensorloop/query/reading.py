"""A recording's samples in chunks that are large enough for NumPy, and small enough for memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from sensorloop.batch import SIZE, Batch, Ints
from sensorloop.rec.merge import merge
from sensorloop.rec.recording import Recording

Timed = tuple[Batch, Ints]
"""A batch, and its samples' times on the timeline."""

CHUNK_BYTES = 1 << 20
ROW_BYTES = 80
# No instant is cut in two, unless it has more than this.
INSTANT_BYTES = 64 << 20


def timed_batches(
    recording: Recording, names: Iterable[str], start_ns: int | None, end_ns: int | None
) -> Iterator[list[Timed]]:
    """Each list is later than the last. They begin with what leads up to the start."""
    selection = recording.select(
        list(names), start_ns=start_ns, end_ns=end_ns, latched=True, clock=recording.timeline
    )
    for group in merge(selection.unread()):
        timed, at = [], 0
        for channel, rows, data in group.batches:
            batch = Batch(recording.described(channel), rows, data)
            timed.append((batch, group.times_ns[at : at + len(rows)]))
            at += len(rows)
        yield timed


def whole_instants(groups: Iterable[list[Timed]]) -> Iterator[list[Timed]]:
    """The same samples, with those of one time together."""
    waiting: list[Timed] = []
    for group in groups:
        if waiting:
            first = min(times[0] for _, times in group)
            ready, waiting = split(waiting, first)
            if sum(map(weight, waiting)) > INSTANT_BYTES:
                ready, waiting = ready + waiting, []
            if ready:
                yield ready
        waiting += group
    if waiting:
        yield waiting


def weight(timed: Timed) -> int:
    return int(timed[0].rows[:, SIZE].sum()) + ROW_BYTES * len(timed[1])


def split(batches: list[Timed], time_ns: int) -> tuple[list[Timed], list[Timed]]:
    """What is before that time, and the rest."""
    before, rest = [], []
    for batch, times in batches:
        count = int(np.searchsorted(times, time_ns))
        if count:
            before.append((batch.take(slice(count)), times[:count]))
        if count < len(times):
            rest.append((batch.take(slice(count, None)), times[count:]))
    return before, rest
