"""CSV: a file for each channel, a row for each record or message, and a column for each value."""

import re
import tempfile
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.exporters.values import keep_values, tables_of
from sensorloop.formats.spreadsheet import guarded
from sensorloop.layouts import holds_frames
from sensorloop.messages.plain import json_of, plain
from sensorloop.messages.tables import Table

TIME = "time_ns"

# Spreadsheets in some countries split at semicolons, and would find a formula after one.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$')
_STEP_ROWS = 4096
# In the draft, in place of a row's line end and of the cells that later columns add.
_END = "\0"


def write(outflow: Outflow, path: Path) -> None:
    keep_values(outflow)
    for name, own in outflow.files(path, path.suffix):
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as draft:
            sheet = _Sheet(draft)
            for group in outflow.groups(name):
                for batch in group.batches:
                    for start in range(0, len(batch.rows), _STEP_ROWS):
                        some = batch.take(slice(start, start + _STEP_ROWS))
                        for times_ns, tables in tables_of(outflow, some):
                            sheet.add(times_ns, _joined(tables, holds_frames(batch.channel)))
            sheet.save(own)


def _joined(tables: list[Table], frames: bool) -> list[Table]:
    """A CAN frame's signals go into the frame's row, and a GNSS message gets its name."""
    if not frames:
        return [_named(table) if table.name else table for table in tables]
    raw, *signals = tables
    data = zip(raw.columns["data"], raw.columns["length"].tolist(), strict=True)
    hexadecimal = np.array(
        [f"0x{row[:n].tobytes().hex().upper()}" * (n > 0) for row, n in data], object
    )
    raw = raw._replace(columns=raw.columns | {"data": hexadecimal})
    if not np.array_equal(raw.samples, np.arange(len(raw.samples))):
        return [raw, *signals]
    rest = np.setdiff1d(raw.samples, np.concatenate([[-1], *(t.samples for t in signals)]))
    return [
        table._replace(
            columns={k: v[table.samples] for k, v in raw.columns.items()} | table.columns
        )
        for table in (Table("", rest, {}), *signals)
    ]


def _named(table: Table) -> Table:
    names = np.full(len(table.samples), table.name, object)
    return table._replace(columns={"message": names, **table.columns})


class _Sheet:
    """Columns may appear at any time, so the header is written last."""

    def __init__(self, draft: IO[str]) -> None:
        self._draft = draft
        self._places: dict[str, int] = {}
        # By the number of columns that there were: how many characters were written meanwhile.
        self._sizes: dict[int, int] = {}

    def add(self, times_ns: Ints, tables: list[Table]) -> None:
        flat = [table.flat() for table in tables]
        for name in (name for columns in flat for name in columns):
            self._places.setdefault(name, len(self._places))
        lines: list[str] = []
        for table, columns in zip(tables, flat, strict=True):
            if not len(table.samples):
                continue
            cells: list[Iterable[str]] = [_numerals(times_ns[table.samples])]
            last = -1
            for place, name in sorted((self._places[name], name) for name in columns):
                cells += [repeat("," * (place - last - 2))] * (place - last > 1)
                cells.append(_cells(columns[name]))
                last = place
            if (after := len(self._places) - last - 1) > 0:
                cells.append(repeat("," * (after - 1)))
            lines += map(",".join, zip(*cells, strict=False))
        if len(tables) > 1:
            order = np.argsort(np.concatenate([table.samples for table in tables]), kind="stable")
            lines = [lines[n] for n in order.tolist()]
        size = self._draft.write(_END.join([*lines, ""]))
        self._sizes[len(self._places)] = self._sizes.get(len(self._places), 0) + size

    def save(self, path: Path) -> None:
        names = [f"sensor_{name}" if name == TIME else name for name in self._places]
        self._draft.seek(0)
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(",".join(map(_text, [TIME, *names])) + "\r\n")
            for count, size in self._sizes.items():
                end = "," * (len(names) - count) + "\r\n"
                for done in range(0, size, 1 << 20):
                    file.write(self._draft.read(min(size - done, 1 << 20)).replace(_END, end))


def _cells(column: NDArray[Any]) -> list[str]:
    values, absent = np.ma.getdata(column), np.ma.getmaskarray(column)
    if values.dtype.kind in "biu":
        cells = _numerals(values * 1)
    elif values.dtype.kind == "f":
        cells, absent = _numerals(values), absent | np.isnan(values)
        for place in np.flatnonzero(np.isinf(values)).tolist():
            cells[place] = str(values[place])
    else:
        cells = list(map(_cell, values.tolist()))
    for place in np.flatnonzero(absent).tolist():
        cells[place] = ""
    return cells


def _numerals(numbers: NDArray[Any]) -> list[str]:
    """The shortest that give the same numbers back, at their own precision."""
    native = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))
    return orjson.dumps(native, option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:-1].split(",")


def _cell(value: Any) -> str:
    if value is None or type(value) in (int, float):
        return "" if value is None else repr(value)
    value = value if isinstance(value, str | list | dict) else plain(value)
    return _text(value if isinstance(value, str) else json_of(value).decode())


def _text(text: str) -> str:
    text = guarded(text.replace(_END, "\ufffd").encode(errors="replace").decode())
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text
