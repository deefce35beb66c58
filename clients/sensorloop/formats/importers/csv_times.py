"""The times of a CSV file, which may be in two columns, or in a spreadsheet's serial days."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError
from sensorloop.formats.importers.csv_cells import Numbers
from sensorloop.formats.importers.csv_head import Head
from sensorloop.formats.importers.table_times import DAY_NS, SERIAL_DAYS, Times, words_of

Columns = Sequence[Sequence[str]]

_DATE_WORDS = {"date", "datetime", "datum", "days", "excel", "serial"}
_DAY = re.compile(r"\s*(\d{5}|\d{8}|\d+[-/. ]\w+[-/. ]+\d+)\s*")


class CsvTimes(Times):
    """The first row settles how they are written."""

    def __init__(self, head: Head, numbers: Numbers, given: str) -> None:
        super().__init__(head.time_name, given)
        self._head, self._numbers, self._given, self._settled = head, numbers, given, False
        self.are_dates = bool(self.pattern)
        self.date_column: int | None = None
        """Where the day is, if that is a column of its own."""
        self.number_type: type = np.longdouble
        """The quickest that is exact. A double would round a time since 1970."""

    def of_columns(self, columns: Columns) -> Ints:
        cells = columns[self._head.time]
        if cells and not self._settled:
            self._settle(columns)
        days = None if self.date_column is None else columns[self.date_column]
        if self.are_dates:
            whole_dates = list(map(" ".join, zip(days, cells, strict=True))) if days else cells
            return self.of_dates(whole_dates)
        values = self._values(cells) + (self._values(days) if days else 0)
        small = np.abs(values).max(initial=0) < 1e5
        whole = all(map(str.isdecimal, cells))
        self.number_type = np.int64 if whole else float if small else np.longdouble
        return self.of_numbers(values)

    def _values(self, cells: Sequence[str]) -> NDArray[Any]:
        return self._numbers.column(cells, np.longdouble)[0]

    def _settle(self, columns: Columns) -> None:
        head, cells, self._settled = self._head, columns[self._head.time], True
        dated = bool(_DATE_WORDS.intersection(words_of(head.time_name)))
        named = (n for n, name in enumerate(head.names) if words_of(name) in (["date"], ["datum"]))
        beside = next((n for n in named if n != head.time), None)
        compact = dated and not self.unit and re.fullmatch(r"\s*\d{8}\s*", cells[0])
        self.are_dates = bool(self.pattern or compact) or self._numbers.plain(cells[0]) is None
        if self.are_dates:
            self.date_column = beside if re.match(r"\s*\d\d?:", cells[0]) else None
            return
        if self.unit not in ("", "days", "excel") or self._given == "days":
            return
        values = self._values(cells)
        if beside is not None and _DAY.fullmatch(day := columns[beside][0]):
            if not (_are_serial(self._values([day])) and not (values >= 1).any()):
                raise InvalidError(
                    f"it is not clear what time of {day.strip()} is meant by {cells[0].strip()}; "
                    "write it like 12:00:00, or leave the date aside with --time-format s"
                )
            self.date_column, self.unit = beside, "excel"
        elif not self._given and _are_serial(values := values[np.isfinite(values)]):
            if dated:
                self.unit = "excel"
            elif _may_be_days(values):
                raise InvalidError(
                    f"the time {cells[0].strip()} may be seconds or a spreadsheet's date; "
                    "say which with --time-format s or --time-format excel"
                )


def _are_serial(values: NDArray[Any]) -> bool:
    return bool(len(values) and SERIAL_DAYS[0] <= values.min() <= values.max() < SERIAL_DAYS[1])


def _may_be_days(values: NDArray[Any]) -> bool:
    """As seconds they would last under one, or they are round only as days, or as both alike."""
    as_days = _are_whole(values * DAY_NS / 1e9) or _are_whole(values * DAY_NS / 1e6)
    # Eighths are the only hours of a day that are whole milliseconds when read as seconds.
    as_seconds = _are_whole(values * 1e3, 1e-6) and not _are_whole(values * 8, 1e-6)
    return (as_days and not as_seconds) or bool(np.ptp(values) < 1)


def _are_whole(values: NDArray[Any], within: float = 0.05) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < within)
