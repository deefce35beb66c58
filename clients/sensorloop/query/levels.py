"""What the numbers of a column stand for: samples, or the items of lists in them.

Each part of an expression is computed on the least that it depends on. So `min(lidar.x)` is
computed once a cloud, however many IMU samples it is then compared with.
"""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError, LimitError

MAX_ITEMS = 1 << 22
ROWS = "rows"
"""The source that stands for all sources together, with each one's last sample in each row."""

_serials = itertools.count()


class TooManyItems(LimitError):
    """Fewer samples at a time may do."""


@dataclass(eq=False)
class Axis:
    """The items of one list. `counts` says how many each entry of `holder` has."""

    holder: "Level"
    counts: Ints
    name: str
    looped: bool
    """Whether a `for` goes through it. If not, the nearest reduction does."""
    serial: int = field(default_factory=_serials.__next__)


def starts_of(counts: Ints) -> Ints:
    return np.cumsum(counts) - counts


def offsets_within(counts: Ints) -> Ints:
    """0, 1, 2, 0, 1 for lists of three and two."""
    return np.arange(counts.sum()) - np.repeat(starts_of(counts), counts)


class Level:
    """An entry for each sample of `source` and each item along each of `axes`, the last fastest."""

    def __init__(self, levels: "Levels", source: Hashable, axes: tuple[Axis, ...]) -> None:
        self.levels, self.source, self.axes = levels, source, axes
        if not axes:
            self.size = levels.sizes[source]
            return
        self.owner = levels.level(source, axes[:-1])
        self.counts: Ints = axes[-1].counts[self.owner.positions_in(axes[-1].holder)]
        self.size = int(self.counts.sum())
        if self.size > MAX_ITEMS and self.size > axes[-1].counts.sum():
            raise TooManyItems(
                f"the lists give {self.size} combinations in a sample; the limit is {MAX_ITEMS}"
            )

    def positions_in(self, other: "Level") -> Ints | slice:
        """For each entry, the one that it belongs to in a level that this one includes."""
        if other is self:
            return slice(None)
        if not self.axes:
            return self.levels.held[other.source]
        if not other.axes or other.axes[-1] is not self.axes[-1]:
            return self._owners if other is self.owner else self._through_owner(other)
        firsts = starts_of(other.counts)[self.owner.positions_in(other.owner)]
        return np.repeat(firsts, self.counts) + offsets_within(self.counts)

    def _through_owner(self, other: "Level") -> Ints:
        return np.repeat(self.owner.positions_in(other), self.counts)  # type: ignore[arg-type]

    @cached_property
    def _owners(self) -> Ints:
        return np.repeat(np.arange(self.owner.size), self.counts)

    def along(self, axis: Axis) -> "Level":
        return self.levels.level(self.source, (*self.axes, axis))

    def joined(self, other: "Level") -> "Level":
        """The least level that includes both."""
        if other is self:
            return self
        axes = sorted({*self.axes, *other.axes}, key=lambda axis: (not axis.looped, axis.serial))
        for outer, inner in itertools.pairwise(axis for axis in axes if not axis.looped):
            if outer not in inner.holder.axes:
                raise InvalidError(
                    f"{outer.name} and {inner.name} are different lists; "
                    "reduce one of them, or give each a `for`"
                )
        return self.levels.level(self.source if self.source == other.source else ROWS, tuple(axes))


class Levels:
    """Those of one chunk. `held` has each source's sample for each row."""

    def __init__(self, sizes: Mapping[Hashable, int], held: Mapping[Any, Ints | slice]) -> None:
        self.sizes, self.held = sizes, held
        self._made: dict[tuple[Hashable, tuple[Axis, ...]], Level] = {}

    def level(self, source: Hashable, axes: tuple[Axis, ...] = ()) -> Level:
        if (source, axes) not in self._made:
            self._made[source, axes] = Level(self, source, axes)
        return self._made[source, axes]

    def clear(self) -> None:
        """Frees the levels at once, which refer back to this."""
        self._made.clear()
