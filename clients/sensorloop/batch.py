"""Batches: many samples of one channel as columns, the form in which they travel and are stored."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel

Ints = NDArray[np.int64]

# The columns of `Batch.rows`. OFFSET and SIZE place each payload in `Batch.data`; ARRIVAL is a
# sample's place in its recording.
SEQUENCE, TIME, PUBLISH, EXPOSURE, FLAGS, MISSED, DUE, SIZE, OFFSET, ARRIVAL = range(10)
COLUMNS = 10
ROW = struct.Struct("=9q8x")


class Batch(NamedTuple):
    """Samples of one channel: a row of integers for each, and one buffer with their payloads."""

    channel: Channel
    rows: Ints
    data: memoryview

    @classmethod
    def packed(cls, channel: Channel, rows: Ints, data: memoryview) -> Self:
        """A batch whose payloads follow one another in `data`; fills in the offsets."""
        rows[:1, OFFSET] = 0
        if len(rows) > 1:
            np.add.accumulate(rows[:-1, SIZE], out=rows[1:, OFFSET])
        return cls(channel, rows, data)

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> "Batch":
        """One packed batch from several of the same channel."""
        data = memoryview(b"".join(batch.payloads() for batch in batches))
        return cls.packed(batches[0].channel, np.concatenate([b.rows for b in batches]), data)

    def take(self, which: slice | NDArray[np.intp] | NDArray[np.bool_]) -> "Batch":
        """Some of the samples. No payload is copied."""
        return Batch(self.channel, self.rows[which], self.data)

    def repacked(self) -> "Batch":
        """A packed batch of the same samples, with rows of its own."""
        return Batch.packed(self.channel, self.rows.copy("K"), self.payloads())

    def payloads(self) -> memoryview:
        """All payloads, one after the other; a copy only if they do not lie that way."""
        if len(self.rows) == 1:
            start = self.rows.item(OFFSET)
            return self.data[start : start + self.rows.item(SIZE)]
        if not len(self.rows):
            return self.data[:0]
        starts = self.rows[:, OFFSET]
        ends = starts + self.rows[:, SIZE]
        if np.array_equal(starts[1:], ends[:-1]):
            return self.data[starts[0] : ends[-1]]
        size = self.rows.item(0, SIZE)
        if size and (self.rows[:, SIZE] == size).all():
            return windows_of(self.data, size)[starts].view(np.uint8).data
        pieces = zip(starts.tolist(), ends.tolist(), strict=True)
        return memoryview(b"".join(self.data[start:end] for start, end in pieces))


def new_rows(count: int) -> Ints:
    """Zeros, with each column in one piece of memory."""
    return np.zeros((count, COLUMNS), np.int64, order="F")


def place_payloads(rows: Ints, payloads: Sequence[bytes | memoryview]) -> memoryview:
    """Joins them, and gives `rows` their sizes and offsets."""
    rows[:, SIZE] = list(map(len, payloads))
    rows[:, OFFSET] = np.cumsum(rows[:, SIZE]) - rows[:, SIZE]
    return memoryview(b"".join(payloads))


def windows_of(data: memoryview, size: int) -> NDArray[np.void]:
    """An item for each position in `data`: the `size` bytes from there. It gathers and scatters."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))


def interleave(batches: Sequence[Batch]) -> NDArray[np.intp]:
    """The order in which batches that travel together were sent, as indices into all their rows.

    Due times decide where there are any, and else the times of publication. Samples of one channel
    never change places, even when the host's clock was stepped back between them.
    """
    floors: dict[str, int] = {}
    keys = []
    column = DUE if all(batch.rows[:, DUE].all() for batch in batches) else PUBLISH
    for batch in batches:
        key = np.maximum.accumulate(batch.rows[:, column])
        if len(key):
            key = np.maximum(key, floors.get(batch.channel.name, key[0]))
            floors[batch.channel.name] = key[-1]
        keys.append(key)
    return np.argsort(np.concatenate(keys), kind="stable")
