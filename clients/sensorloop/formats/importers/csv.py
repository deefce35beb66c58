"""CSV files, and tables with other separators."""

import csv
import io
import json
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.importers.csv_cells import Numbers
from sensorloop.formats.importers.csv_head import Head, find_head, rows_of
from sensorloop.formats.importers.csv_times import CsvTimes
from sensorloop.formats.importers.intake import Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.importers.table import Table
from sensorloop.formats.importers.table_times import NO_TIME
from sensorloop.formats.spreadsheet import unguarded

HEAD_LINES = 200
PIECE_CHARACTERS = 512 << 10
MAX_CELL_LINES = 1000
MAX_LINE_BYTES = 16 << 20


def read(source: Source, intake: Intake) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    try:
        with source.path.open(encoding="utf-8-sig", newline="") as file:
            pieces = _pieces(file)
            first = next(pieces, [])
            top = first[:HEAD_LINES]
            if not "".join(top).strip():
                intake.note("it is empty")
                return
            head = find_head(top, source.time_column)
            intake.skip("lines above the values, beside the header", _filled(top[: head.lines]) - 1)
            _Reader(source, intake, head).read(chain([first[head.lines :]], pieces), file)
    except UnicodeDecodeError:
        raise InvalidError(f"{source.path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (csv.Error, InvalidError) as error:
        raise InvalidError(f"{source.path}: {error}") from None


def _pieces(file: IO[str]) -> Iterator[list[str]]:
    """Some lines at a time. A quoted cell may have several."""
    while text := file.read(PIECE_CHARACTERS):
        parts, quotes = [text], text.count('"')
        while len(parts) == 1 or (quotes % 2 and len(parts) < MAX_CELL_LINES):
            parts.append(line := file.readline(MAX_LINE_BYTES))
            if len(line) == MAX_LINE_BYTES:
                raise InvalidError(f"it has a line of over {MAX_LINE_BYTES} characters")
            quotes += line.count('"')
        yield io.StringIO("".join(parts), newline="").readlines()


def _filled(lines: list[str]) -> int:
    return sum(bool(line.strip(",;|\t\r\n ")) for line in lines)


class _Reader:
    """The first piece decides each column's type."""

    def __init__(self, source: Source, intake: Intake, head: Head) -> None:
        self._source, self._intake, self._head = source, intake, head
        self._table, self._line = Table(source.stem, intake), head.lines
        self._numbers = Numbers(head.delimiter)
        self._times = CsvTimes(head, self._numbers, source.time_format)
        self._types: dict[int, type] | None = None
        self._strays: Inlet | None = None

    def read(self, pieces: Iterator[list[str]], file: Any) -> None:
        for piece in pieces:
            if not self._take_plain(piece):
                self._take(piece)
            self._line += len(piece)
            self._intake.reached(file.buffer.tell())
        if self._times.guessed:
            self._intake.note(
                f"its times, in {self._head.time_name}, are taken as {self._times.unit}"
            )

    def _take_plain(self, lines: list[str]) -> bool:
        """Takes them quickly if they are nothing but numbers as Python spells them."""
        head, types = self._head, self._types
        if not types or str in types.values() or self._times.are_dates or "," in self._numbers.mark:
            return False
        if types.keys() | {head.time} != set(range(len(head.names))):
            return False
        fields = [(f"f{n}", types.get(n, self._times.number_type)) for n in range(len(head.names))]
        delimiter = None if head.delimiter == " " else head.delimiter
        try:
            # NumPy before 2.3 only warns when it drops the decimals of an integer column.
            with warnings.catch_warnings(action="error"):
                rows = np.loadtxt(lines, np.dtype(fields), None, delimiter, ndmin=1)
            times = rows[f"f{head.time}"]
        except (ValueError, Warning):
            return False
        if times.dtype == float and np.abs(times).max(initial=0) > 1e6:
            return False
        columns = {head.names[n]: rows[f"f{n}"] for n in types}
        self._table.add(self._times.with_fraction(self._times.of_numbers(times), columns), columns)
        return True

    def _take(self, piece: list[str]) -> None:
        head, width = self._head, len(self._head.names)
        # An empty line gives an empty row, unless it is within quotes.
        *rows, unclosed = rows_of([*piece, ""], head.delimiter)
        if unclosed and (lines := len(unclosed[-1].splitlines())) > 1:
            place = self._line + len(piece) - lines + 1
            raise InvalidError(f"line {place} opens a quote that is not closed")
        short = rows and len(rows[-1]) < width and piece[-1][-1] not in "\r\n"
        if unclosed or (short and any(rows.pop())):
            self._intake.skip("rows that are cut off")
        numbers = [n for n, row in enumerate(rows) if any(map(str.strip, row))]
        columns = list(zip_longest(*(rows[n] for n in numbers), fillvalue=""))
        columns += [("",) * len(numbers)] * (width - len(columns))
        self._numbers.settle(columns)
        times = self._times.of_columns(columns)
        for number in np.array(numbers, int)[times != NO_TIME].tolist():
            if any(map(str.strip, rows[number][width:])):
                raise InvalidError(
                    f"line {self._line + number + 1} has {len(rows[number])} cells, and the header "
                    f"{width}; a cell that holds a {head.delimiter!r} needs quotes"
                )
        if not (timed := times != NO_TIME).all():
            first = int(timed.argmin())
            place, cell = self._line + numbers[first] + 1, columns[head.time][first]
            fault = f"line {place} has no time: {cell!r:.60}"
            if self._types is None and not timed.any():
                raise InvalidError(f"{fault}; --time-format says how to read it")
            if not self._intake.has_skipped("rows without a time"):
                self._intake.note(fault)
            self._intake.skip("rows without a time", int((~timed).sum()))
            times, columns = times[timed], [tuple(np.array(c, object)[timed]) for c in columns]
        self._add(times, columns[:width])

    def _add(self, times: Ints, columns: Sequence[Sequence[str]]) -> None:
        names, timing = self._head.names, (self._head.time, self._times.date_column)
        if self._types is None:
            self._types = {
                n: self._type_of(cells)
                for n, cells in enumerate(columns)
                if n not in timing
                # Spreadsheets add columns that have neither a name nor a value.
                and (names[n] != f"column{n}" or any(map(str.strip, cells)))
            }
        values, strays = {}, dict[int, dict[str, str]]()
        for n, cells in enumerate(columns):
            if (kind := self._types.get(n)) is str:
                values[names[n]] = np.array([unguarded(c.strip()) for c in cells], object)
                continue
            if kind:
                values[names[n]], text = self._numbers_of(cells, kind)
            else:
                unused = n not in timing
                text = [place for place, cell in enumerate(cells) if unused and cell.strip()]
            for place in text:
                strays.setdefault(place, {})[names[n]] = cells[place]
        self._table.add(times := self._times.with_fraction(times, values), values)
        for place in sorted(strays):
            self._add_stray(times.item(place), strays[place])

    def _type_of(self, cells: Sequence[str]) -> type:
        values, text = self._numbers.column(cells, float)
        if len(text) > np.count_nonzero(~np.isnan(values)) // 2:
            return str
        large = (np.abs(values) > 2**53).any() and (np.abs(values) < 2**63).all()
        return np.int64 if large and all(c.strip(" -").isdecimal() for c in cells) else float

    def _numbers_of(self, cells: Sequence[str], kind: type) -> tuple[NDArray[Any], list[int]]:
        if kind is float:
            return self._numbers.column(cells, float)
        values = self._numbers.column(cells, np.longdouble)[0]
        fits = (np.abs(values) < 2**63) & (values == np.rint(values))
        return np.where(fits, values, 0).astype(np.int64), np.flatnonzero(~fits).tolist()

    def _add_stray(self, time_ns: int, cells: dict[str, str]) -> None:
        if not self._strays:
            self._strays = self._intake.inlet(Channel(f"{self._source.stem}/text", "json"))
            self._intake.note(f"text among numbers is in {self._strays.channel.name}")
        self._intake.add(self._strays, time_ns, json.dumps(cells).encode())
