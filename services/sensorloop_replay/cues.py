"""Samples of all channels as one table, in the order in which they are played."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sensorloop import batch as column
from sensorloop.batch import Batch, Ints, new_rows
from sensorloop.channel import Channel

# Until a sample is sent, three of its columns mean something else.
POSITION = column.PUBLISH
"""Where it is on the recording's timeline."""
ELAPSED = column.DUE
"""When it is played, in recorded ns since the replay began, across laps, seeks and silences."""
RANK = column.ARRIVAL
"""Decides between samples that are played at the same time."""


@dataclass(slots=True)
class Cues:
    rows: Ints
    owners: NDArray[np.intp]
    """For each row, which of `sources` holds its payload."""
    sources: list[tuple[Channel, memoryview]]

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> Self:
        """A copy of the rows of one batch after another."""
        counts = [len(batch.rows) for batch in batches]
        return cls(
            np.concatenate([batch.rows for batch in batches]) if batches else new_rows(0),
            np.repeat(np.arange(len(batches)), counts),
            [(batch.channel, batch.data) for batch in batches],
        )

    @classmethod
    def merged(cls, parts: Sequence["Cues"], *keys: int) -> "Cues":
        """Sorted by the columns `keys`; ties keep their order. It lets go of unused payloads."""
        sources: list[tuple[Channel, memoryview]] = []
        owners = []
        for part in parts:
            used, renumbered = np.unique(part.owners, return_inverse=True)
            owners.append(renumbered + len(sources))
            sources += [part.sources[index] for index in used.tolist()]
        whole = cls(np.concatenate([part.rows for part in parts]), np.concatenate(owners), sources)
        return whole[np.lexsort([whole.rows[:, key] for key in reversed(keys)])]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Cues":
        return Cues(self.rows[which], self.owners[which], self.sources)

    def count_until(self, key: int, value: float, inclusive: bool = True) -> int:
        """How many rows there are up to `value` in the column `key`, by which they are sorted."""
        if not len(self) or value > self.rows.item(-1, key):
            return len(self)
        return int(self.rows[:, key].searchsorted(value, "right" if inclusive else "left"))

    def on(self, chosen: Sequence[bool]) -> NDArray[np.bool_]:
        """Which rows are of the sources that are `chosen`."""
        return np.array(chosen, bool)[self.owners]

    def batches(self) -> list[Batch]:
        """Channel after channel, each in its own order."""
        if len(self) <= 1:
            sources = [self.sources[owner] for owner in self.owners.tolist()]
            return [Batch(channel, self.rows, data) for channel, data in sources]
        numbers: dict[str, int] = {}
        channels = [numbers.setdefault(channel.name, len(numbers)) for channel, _ in self.sources]
        order = np.array(channels, np.uint16)[self.owners].argsort(kind="stable")
        rows, owners = self.rows[order], self.owners[order]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        return [
            Batch(channel, rows[start:stop], data)
            for start, stop in pairwise(cuts)
            for channel, data in [self.sources[owners.item(start)]]
        ]
