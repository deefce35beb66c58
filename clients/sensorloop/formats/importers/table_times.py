"""A table's time column: which it is, and what its values are in nanoseconds."""

import calendar
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError

NO_TIME = np.iinfo(np.int64).min
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
UNITS["days"] = UNITS["excel"] = DAY_NS = 24 * UNITS["h"]
SERIAL_DAYS = 32874, 58441
"""The years 1990 to 2059, as spreadsheets count them."""

_SPELLINGS = {
    "ns": "nsec nsecs nanos nanosec nanoseconds",
    "us": "µs μs usec usecs micros microsec microseconds",
    "ms": "msec msecs millis millisec milliseconds",
    "s": "sec secs seconds",
    "min": "minutes",
    "h": "hours",
    "days": "",
}
_UNIT_WORDS = {word: unit for unit, words in _SPELLINGS.items() for word in (unit, *words.split())}
_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "stamp", "datetime", "utc", "epoch"}
_NAMES = {*_TIME_WORDS, "t", "ts", "zeit"}
_MONTHS = {name.lower(): number for number, name in enumerate(calendar.month_abbr) if name}
_MOMENT = re.compile(
    r"(?P<date>.*?)[\sT_,]*"
    r"(?:(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<part>\d{1,9})\d*)?)?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[-+])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?)?",
    re.I,
)
_ZONE = re.compile(r"(?:UTC|GMT) ?([-+])(\d\d?):?(\d\d)?", re.I)
_LONGEST_MOMENT = 80
# The serial number that spreadsheets give 1 January 1970.
_EXCEL_1970 = 25569
# From 1990 to 2100, in seconds since 1970.
_PLAUSIBLE = 631152000, 4102444800


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def unit_in(name: str) -> str:
    """As in `time_ms` or `Time [s]`; empty if there is none."""
    return next((_UNIT_WORDS[word] for word in reversed(words_of(name)) if word in _UNIT_WORDS), "")


def time_columns(names: Sequence[str], given: str = "") -> list[int]:
    """The columns that are most likely the time. Only the first of several plain names is."""
    if given:
        named = [n for n, name in enumerate(names) if name.casefold() == given.casefold()]
        return named[:1] or [n for n in range(len(names)) if str(n) == given]
    words = [_without_unit(name) for name in names]
    found = (
        [n for n, some in enumerate(words) if "".join(some) in _NAMES - {"t"}][:1]
        or [n for n, some in enumerate(words) if some == ["t"] and not re.search(r"\d", names[n])]
        or [n for n, some in enumerate(words) if _TIME_WORDS.intersection(some)]
        or [n for n, some in enumerate(words) if some == ["date"]]
        or [n for n, name in enumerate(names) if unit_in(name) and not words[n] and name[2:]]
    )
    return found[:1] if len(found) == 2 and _is_fraction(*(names[n] for n in found)) else found


def _without_unit(name: str) -> list[str]:
    return [word for word in words_of(name) if word not in _UNIT_WORDS]


def _is_fraction(seconds: str, other: str) -> bool:
    """Whether the two are named like `stamp.sec` and `stamp.nanosec`."""
    fit = unit_in(seconds) == "s" and unit_in(other) in ("ms", "us", "ns")
    return fit and _without_unit(seconds) == _without_unit(other)


def time_column(names: Sequence[str], given: str) -> int:
    found = time_columns(names, given)
    if len(found) != 1:
        among = ", ".join([names[n] for n in found] or names)
        fault = f"it has no column {given!r}" if given else "its time column is not clear"
        raise InvalidError(f"{fault}; choose with --time-column from: {among:.400}")
    return found[0]


class Times:
    """Reads one column, piece by piece. The first piece settles what its name leaves open."""

    def __init__(self, name: str, given: str) -> None:
        """`given` is a unit or a pattern for `strptime`."""
        if given and given not in UNITS and "%" not in given:
            raise InvalidError(f"a time format is {', '.join(UNITS)}, or like %d/%m/%Y %H:%M:%S")
        self.pattern = given if "%" in given else ""
        self.unit = given if given in UNITS else unit_in(name)
        self.guessed = False
        """Whether the size of the numbers has decided the unit."""
        self._name = name
        self._zone = zone.groups("") if (zone := _ZONE.search(name)) else ("", "", "")
        self._fraction: str | None = None
        self._last_of_day = NO_TIME
        self._midnights = 0
        self._day_first: bool | None = None
        self._days: dict[str, int] = {}

    def of_numbers(self, values: NDArray[Any]) -> Ints:
        """NO_TIME for NaN."""
        if values.dtype.kind in "mM":
            seconds = values[~np.isnat(values)].astype(f"{values.dtype.kind}8[s]").view(np.int64)
            if np.abs(seconds).max(initial=0) >= (1 << 63) // 10**9:
                raise InvalidError(f"{self._name} has a time that 64 bits of ns cannot hold")
            return values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
        if self.unit == "excel":
            # Spreadsheets keep milliseconds; the rest is the rounding of a fraction of a day.
            millis = np.rint((values.astype(float) - _EXCEL_1970) * (DAY_NS // 10**6))
            return Times(self._name, "ms").of_numbers(millis)
        known = np.isfinite(values)
        largest = float(np.abs(values[known]).max(initial=0))
        if not self.unit and known.any():
            self.unit, self.guessed = self._unit_by_size(largest), True
        scale = UNITS.get(self.unit, 1)
        if largest * scale >= 2.0**63:
            raise InvalidError(f"{largest:g} is too large for a time in {self.unit}")
        if values.dtype.kind in "iu":
            return values.astype(np.int64) * scale
        # Scaled as a whole, a double would lose the nanoseconds that it has.
        parts, wholes = np.modf(np.where(known, values, 0).astype(np.result_type(values, float)))
        times = wholes.astype(np.int64) * scale + np.rint(parts.astype(float) * scale).astype(
            np.int64
        )
        return np.where(known, times, NO_TIME)

    def with_fraction(self, times_ns: Ints, columns: Mapping[str, NDArray[Any]]) -> Ints:
        """Adds the column, if there is one, that has what whole seconds leave out."""
        if self._fraction is None:
            fitting = (
                name
                for name, column in columns.items()
                if _is_fraction(self._name, name)
                and column.dtype.kind in "iuf"
                and column.ndim == 1
                and not (column >= 10**9 // UNITS[unit_in(name)]).any()
            )
            whole = not (times_ns[times_ns != NO_TIME] % 10**9).any()
            self._fraction = next(fitting, "") if whole else ""
        if not self._fraction:
            return times_ns
        parts = Times(self._fraction, "").of_numbers(np.nan_to_num(columns[self._fraction]))
        return np.where(times_ns == NO_TIME, NO_TIME, times_ns + parts)

    def of_dates(self, cells: Sequence[str]) -> Ints:
        """Without a zone they are UTC, and without a date they start on 1970-01-01."""
        if self.pattern:
            return np.array([self._by_pattern(cell.strip()) for cell in cells], np.int64)
        moments = [_MOMENT.fullmatch(cell.strip()[:_LONGEST_MOMENT]) for cell in cells]
        dates = dict.fromkeys(moment["date"] for moment in moments if moment)
        self._settle_order(list(dates))
        self._days = {date: self._day(date) for date in dates}
        return np.array([self._of(m) if m and m[0] else NO_TIME for m in moments], np.int64)

    def _unit_by_size(self, largest: float) -> str:
        """Seconds, or the unit in which it is a date since 1970."""
        if largest < _PLAUSIBLE[1]:
            return "s"
        for unit in "ms", "us", "ns":
            if _PLAUSIBLE[0] <= largest * UNITS[unit] / 1e9 < _PLAUSIBLE[1]:
                return unit
        raise InvalidError(
            f"the unit of {self._name} is not clear from {largest:.0f}; "
            "give --time-format ms, us or ns, or a pattern like %Y%m%d%H%M%S"
        )

    def _by_pattern(self, cell: str) -> int:
        try:
            moment = datetime.strptime(cell, self.pattern)
        except (ValueError, re.error):
            return NO_TIME
        moment = moment.replace(tzinfo=moment.tzinfo or UTC)
        time_ns = int(moment.replace(microsecond=0).timestamp()) * 10**9 + moment.microsecond * 1000
        return time_ns if abs(time_ns) < 1 << 63 else NO_TIME

    def _settle_order(self, dates: list[str]) -> None:
        found = [m for date in dates if (m := re.fullmatch(r"(\d\d?)[-/](\d\d?)[-/]\d{2,4}", date))]
        if self._day_first is None and (open_ := [m for m in found if int(m[1]) != int(m[2])]):
            orders = {int(m[1]) > 12 for m in open_ if max(int(m[1]), int(m[2])) > 12}
            if len(orders) != 1:
                raise InvalidError(
                    f"the date {open_[0][0]} may have its day or its month first; "
                    "say which, like --time-format '%d/%m/%Y %H:%M:%S'"
                )
            self._day_first = orders.pop()

    def _day(self, date: str) -> int:
        if not date:
            return 0
        numbers = re.findall(r"\d+", date)
        named = [_MONTHS[word[:3]] for word in words_of(date) if word[:3] in _MONTHS]
        if date.isdecimal() and SERIAL_DAYS[0] <= int(date) < SERIAL_DAYS[1]:
            return (int(date) - _EXCEL_1970) * DAY_NS
        if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", date):
            year, month, day = map(int, compact.groups())
        elif named and len(numbers) == 2:
            (day, year), month = map(int, numbers[:: -1 if len(numbers[0]) == 4 else 1]), named[0]
        elif len(numbers) != 3 or words_of(date):
            return NO_TIME
        elif len(numbers[0]) == 4:
            year, month, day = map(int, numbers)
        else:
            day, month, year = map(int, numbers)
            day, month = (day, month) if "." in date or self._day_first else (month, day)
        year += (year < 100) * (2000 if year < 70 else 1900)
        try:
            seconds = int(datetime(year, month, day, tzinfo=UTC).timestamp())
        except (ValueError, OverflowError):
            return NO_TIME
        return seconds * 10**9 if 1700 < year < 2262 else NO_TIME

    def _of(self, moment: re.Match[str]) -> int:
        date, hours, minutes, seconds, part, half, *zone = moment.groups("")
        if (day_ns := self._days[date]) == NO_TIME or not hours:
            return day_ns
        if minutes > "59" or seconds > "60":
            return NO_TIME
        hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
        sign, zone_hours, zone_minutes = zone if zone[0] else self._zone
        ahead = int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
        of_day = (hour * 60 + int(minutes) - ahead) * 60 * 10**9 + int(seconds + part.ljust(9, "0"))
        if not date:
            self._midnights += of_day < self._last_of_day - DAY_NS // 2
            self._last_of_day, day_ns = of_day, self._midnights * DAY_NS
        return day_ns + of_day
