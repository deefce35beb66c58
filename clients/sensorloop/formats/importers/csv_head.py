"""The top of a CSV file: its separator, and its header among titles, comments and units."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sensorloop.errors import InvalidError
from sensorloop.formats.importers.table_times import time_column, time_columns, unit_in
from sensorloop.formats.names import distinct

DELIMITERS = ",;\t| "

_VALUE = re.compile(r"\s*['\u2212+-]?[.,]?\d|\W*[A-Za-z]{3,9}\W+\d\d?\W.*\d\d")


class Head(NamedTuple):
    delimiter: str
    names: list[str]
    time: int
    """The time column's place."""
    time_name: str
    """With its unit, if a row below the header gives that."""
    lines: int
    """How many come before the first row of values."""


def rows_of(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.strip().lstrip("#%").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def find_head(lines: list[str], given: str) -> Head:
    """`given` names the time column, if anything does."""
    tables = {delimiter: _numbered(lines, delimiter) for delimiter in DELIMITERS}
    widths = {
        delimiter: Counter(len(row) for _, row in rows if any(map(_VALUE.match, row))).most_common(
            1
        )
        for delimiter, rows in tables.items()
    }
    found = []
    for delimiter, rows in tables.items():
        ((width, _),) = widths[delimiter] or [(0, 0)]
        for place, (_, row) in enumerate(rows):
            if any(map(_VALUE.match, row[:1])) and width:
                continue
            if columns := time_columns(_names(row), given):
                below = rows[place + 1 :]
                first = next(
                    (n for n, (_, r) in enumerate(below) if _is_value(r, columns[0])), None
                )
                if first is not None or (not below and len(row) > 1):
                    fits = len(row) == width or first is None
                    rank = delimiter != " " and len(row) > 1, fits, len(row), -(first or 0), -place
                    found.append((rank, delimiter, row, below[:first], below[first or 0 :][:1]))
    if found:
        _, delimiter, row, between, first_row = max(found, key=lambda candidate: candidate[0])
        time = time_column(names := _names(row), given)
        units = [r[time] for _, r in between if len(r) > time and not unit_in(names[time])]
        start = first_row[0][0] if first_row else len(lines)
        return Head(delimiter, distinct(names), time, " ".join([names[time], *units[:1]]), start)
    return _without_time_name(tables, widths, given)


def _without_time_name(
    tables: dict[str, list[tuple[int, list[str]]]],
    widths: dict[str, list[tuple[int, int]]],
    given: str,
) -> Head:
    """A table of bare numbers starts with its time. With a header, that has to name it."""
    delimiter = next((d for d in ";\t|, " if widths[d] and widths[d][0][0] > 1), None)
    if not delimiter:
        raise InvalidError("it is no table: it has no header with a time, and no rows of values")
    width, rows = widths[delimiter][0][0], tables[delimiter]
    start, first = next(
        (n, row) for n, row in rows if len(row) == width and any(map(_VALUE.match, row))
    )
    above = [row for number, row in rows if number < start and len(row) == width]
    names = distinct(_names(above[-1]) if above else [""] * width)
    time = time_column(names, given or ("" if above else "0"))
    if not _is_value(first, time):
        raise InvalidError(f"its time column, {names[time]}, starts with {first[time]!r:.60}")
    return Head(delimiter, names, time, names[time], start)


def _numbered(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each after the number of lines above it."""
    rows, taken = [], [0]

    def counted() -> Iterator[str]:
        for taken[0], line in enumerate(lines, 1):
            yield line

    above = 0
    for row in rows_of(counted(), delimiter):
        if any(map(str.strip, row)):
            rows.append((above, row))
        above = taken[0]
    return rows


def _names(row: list[str]) -> list[str]:
    return [" ".join(cell.split()).lstrip("#%' ") for cell in row]


def _is_value(row: list[str], column: int) -> bool:
    return len(row) > column and bool(_VALUE.match(row[column]))
