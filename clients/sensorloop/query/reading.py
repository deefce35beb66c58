"""A recording's samples in chunks that are large enough for NumPy, and small enough for memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from sensorloop.batch import SIZE, Batch, Ints
from sensorloop.rec.merge import Group, merge
from sensorloop.rec.recording import Recording
from sensorloop.sender import ROW_BYTES, cost

Timed = tuple[Batch, Ints]
"""A batch, and its samples' times on the timeline."""

SMALL_BYTES = 1 << 17
# No instant is cut in two, unless it has more than this.
INSTANT_BYTES = 64 << 20


def timed_batches(
    recording: Recording,
    names: Iterable[str],
    start_ns: int | None,
    end_ns: int | None,
    led_in: bool,
) -> Iterator[list[Timed]]:
    """Each list is later than the last. With `led_in`, latched samples from earlier come first."""
    selection = recording.select(
        list(names), start_ns=start_ns, end_ns=end_ns, latched=led_in, clock=recording.timeline
    )
    for group in merge(selection.unread()):
        batches = timed(recording, group)
        # Video comes from its keyframe on.
        if batches := batches if led_in or start_ns is None else split(batches, start_ns)[1]:
            yield batches


def timed(recording: Recording, group: Group) -> list[Timed]:
    batches, at = [], 0
    for channel, rows, data in group.batches:
        batch = Batch(recording.described(channel), rows, data)
        batches.append((batch, group.times_ns[at : at + len(rows)]))
        at += len(rows)
    return coalesced(batches)


def coalesced(batches: Iterable[Timed]) -> list[Timed]:
    """With each channel's small batches joined: a batch costs as much as copying SMALL_BYTES."""
    runs: dict[str, list[list[Timed]]] = {}
    for batch, times in batches:
        own = runs.setdefault(batch.channel.name, [])
        last = own[-1][-1][0] if own else None
        if last and last.channel is batch.channel and max(cost(last), cost(batch)) < SMALL_BYTES:
            own[-1].append((batch, times))
        else:
            own.append([(batch, times)])
    return [run[0] if len(run) == 1 else _joined(run) for own in runs.values() for run in own]


def _joined(run: list[Timed]) -> Timed:
    batches, times = zip(*run, strict=True)
    return Batch.concatenate(batches), np.concatenate(times)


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


def weight(each: Timed) -> int:
    return int(each[0].rows[:, SIZE].sum()) + ROW_BYTES * len(each[1])


def split(batches: Iterable[Timed], time_ns: int) -> tuple[list[Timed], list[Timed]]:
    """What is before that time, and the rest."""
    before, rest = [], []
    for batch, times in batches:
        count = int(np.searchsorted(times, time_ns))
        if count:
            before.append((batch.take(slice(count)), times[:count]))
        if count < len(times):
            rest.append((batch.take(slice(count, None)), times[count:]))
    return before, rest
