"""The named values of many samples, as columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]


class Table(NamedTuple):
    name: str
    """Of the CAN or GNSS message that the rows are. Empty for a channel's own fields."""
    samples: NDArray[np.intp]
    """For each row, its sample's index in the batch."""
    columns: Columns
    """A row each. Text and lists are objects, and what a row lacks is masked."""

    def flat(self) -> Columns:
        """With a column for each number of an array: accel[0], accel[1] and so on."""
        return {
            name + "".join(f"[{n}]" for n in index): column[:, *index]
            for name, column in self.columns.items()
            for index in np.ndindex(column.shape[1:])
        }


def objects(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def columns_from(rows: Sequence[Mapping[str, Any]], wanted: Callable[[str], bool]) -> Columns:
    """For samples that had to be decoded one by one."""
    names = filter(wanted, dict.fromkeys(name for row in rows for name in row))
    return {name: column_of([row.get(name) for row in rows]) for name in names}


def column_of(values: list[Any]) -> NDArray[Any]:
    kinds = set(map(type, values))
    if type(None) in kinds:
        absent = np.array([value is None for value in values])
        present = column_of([value for value in values if value is not None])
        column = np.ma.array(np.zeros(len(values), present.dtype), mask=True)
        column[~absent] = present
        return column
    if kinds in ({bool}, {float}, {int}, {int, float}):
        numbers = np.array(values)
        # NumPy turns integers into floats where no integer type holds them all.
        if kinds != {int} or numbers.dtype.kind != "f":
            return numbers
    return objects(values)
