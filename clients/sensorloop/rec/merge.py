"""Blocks of any channels, in any order, merged into the order of time and then of arrival."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import ARRIVAL, SIZE, TIME, Batch, Ints
from sensorloop.rec.scratch import Holder
from sensorloop.sender import cost

# How much is read, and roughly how many samples are given out, at a time.
STEP_BYTES = 1 << 20
STEP_SAMPLES = 16384
# Each may keep a segment of its own mapped.
STEP_BLOCKS = 128
LEAST_SHARE = 16
# Payloads up to this size are copied, where that spares making a batch for each.
COPIED_BYTES = 1024

Key = tuple[int, int]


class Group(NamedTuple):
    """Batches that are next in time."""

    batches: list[Batch]
    times_ns: Ints
    """For the rows of all batches, one after the other: the time on the merged timeline."""
    order: NDArray[np.intp] | None
    """The indices that sort those rows; None when they are sorted."""


class Run(NamedTuple):
    """The sorted rest of a block, and what moves its clock onto the merged timeline."""

    batch: Batch
    shift_ns: int

    @classmethod
    def sorted(cls, batch: Batch, shift_ns: int) -> "Run":
        times = batch.rows[:, TIME]
        if len(times) > 1 and (times[1:] < times[:-1]).any():
            batch = batch.take(np.argsort(times, kind="stable"))
        return cls(batch, shift_ns)

    def key(self, index: int) -> Key:
        rows = self.batch.rows
        return rows.item(index, TIME) + self.shift_ns, rows.item(index, ARRIVAL)

    def count_before(self, key: Key) -> int:
        count = len(self.batch.rows)
        return count if self.key(-1) < key else bisect.bisect_left(range(count), key, key=self.key)


class Unread(NamedTuple):
    """A block, none of whose samples is before `key`."""

    key: Key
    load: Callable[[], Run]


def merge(blocks: Iterator[Unread]) -> Iterator[Group]:
    """`blocks` come in the order of their keys.

    Only blocks that overlap in time are held at once, and beyond a limit in a scratch file.
    """
    # By each run's next key, so that a round touches only the runs that it takes samples from.
    heap: list[tuple[Key, int, Run]] = []
    held, numbers = Holder(), itertools.count()
    unread = next(blocks, None)
    while heap or unread:
        size = STEP_BYTES if heap and unread and heap[0][0] < unread.key else 0
        while unread and size < STEP_BYTES:
            run = unread.load()
            size += max(cost(run.batch), STEP_BYTES // STEP_BLOCKS)
            if len(run.batch.rows):
                run = run._replace(batch=held.take(number := next(numbers), run.batch))
                heapq.heappush(heap, (run.key(0), number, run))
            unread = next(blocks, None)
        horizon = unread.key if unread else None
        active = []
        while heap and (horizon is None or heap[0][0] < horizon):
            _, number, run = heapq.heappop(heap)
            active.append((number, run))
            # Ever fewer from each further run, which bounds a round however many overlap.
            if len(run.batch.rows) > (most := max(LEAST_SHARE, STEP_SAMPLES // len(active))):
                # One further in arrival, so that even equal keys in a malformed file make progress.
                time_ns, arrival = run.key(most)
                horizon = min((time_ns, arrival + 1), horizon or (time_ns, arrival + 1))
        ready = []
        for number, run in active:
            count = len(run.batch.rows) if horizon is None else run.count_before(horizon)
            if count:
                ready.append(Run(run.batch.take(slice(count)), run.shift_ns))
            if count < len(run.batch.rows):
                rest = Run(run.batch.take(slice(count, None)), run.shift_ns)
                heapq.heappush(heap, (rest.key(0), number, rest))
            else:
                held.release(number)
        if ready:
            yield _group(ready)


def _group(runs: list[Run]) -> Group:
    times = np.concatenate([run.batch.rows[:, TIME] + run.shift_ns for run in runs])
    batches = [run.batch for run in runs]
    if all(a.key(-1) < b.key(0) for a, b in pairwise(runs)):
        return Group(batches, times, None)
    order = np.lexsort((np.concatenate([batch.rows[:, ARRIVAL] for batch in batches]), times))
    return _by_channel(batches, times, order)


def _by_channel(batches: list[Batch], times: Ints, order: NDArray[np.intp]) -> Group:
    """Regroups so that batch after batch, each channel's samples come in their final order."""
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    ends = np.cumsum([len(batch.rows) for batch in batches]).tolist()
    members: dict[str, list[tuple[Batch, NDArray[np.intp]]]] = {}
    for batch, end in zip(batches, ends, strict=True):
        members.setdefault(batch.channel.name, []).append(
            (batch, ranks[end - len(batch.rows) : end])
        )
    pieces = [piece for blocks in members.values() for piece in _in_rank_order(blocks)]
    ranks = np.concatenate([piece_ranks for _, piece_ranks in pieces])
    return Group([batch for batch, _ in pieces], times[order][ranks], np.argsort(ranks))


def _in_rank_order(
    blocks: list[tuple[Batch, NDArray[np.intp]]],
) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
    """Cuts one channel's blocks wherever another of them comes between."""
    if len(blocks) == 1:
        yield blocks[0]
        return
    order = np.argsort(all_ranks := np.concatenate([ranks for _, ranks in blocks]))
    owners = np.repeat(np.arange(len(blocks)), [len(ranks) for _, ranks in blocks])[order]
    cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
    batches = [batch for batch, _ in blocks]
    if len(cuts) > 2 * len(blocks) and all(
        b.channel is batches[0].channel and b.rows[:, SIZE].max() <= COPIED_BYTES for b in batches
    ):
        yield Batch.concatenate(batches).take(order), all_ranks[order]
        return
    taken = [0] * len(blocks)
    for start, stop in pairwise(cuts):
        owner = owners[start]
        batch, ranks = blocks[owner]
        part = slice(taken[owner], taken[owner] + stop - start)
        taken[owner] = part.stop
        yield batch.take(part), ranks[part]
