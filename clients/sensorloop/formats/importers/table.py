"""A table's rows as samples: records where all columns are numbers, and else JSON objects."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.channel import FIELD_TYPES, Channel
from sensorloop.formats.importers.intake import Inlet, Intake
from sensorloop.formats.importers.table_times import NO_TIME

Columns = Mapping[str, NDArray[Any]]


class Table:
    """All its pieces have the same columns. A column may have further axes."""

    def __init__(self, name: str, intake: Intake, metadata: Mapping[str, str] = {}) -> None:
        self._name, self._intake, self._metadata = name, intake, dict(metadata)
        self._inlet: Inlet | None = None

    def add(self, times_ns: Ints, columns: Columns) -> None:
        if (untimed := times_ns == NO_TIME).any():
            self._intake.skip("rows without a time", int(untimed.sum()))
            times_ns, columns = times_ns[~untimed], {k: v[~untimed] for k, v in columns.items()}
        inlet = self._inlet = self._inlet or self._intake.inlet(self._channel(columns))
        if (dtype := inlet.channel.dtype) is not None:
            records = np.empty(len(times_ns), dtype)
            for name, column in columns.items():
                records[name] = column
            self._intake.add_records(inlet, times_ns, records)
            return
        for time_ns, *cells in zip(times_ns.tolist(), *map(_plain, columns.values()), strict=True):
            row = dict(zip(columns, cells, strict=True))
            self._intake.add(inlet, time_ns, json.dumps(row, default=str).encode())

    def _channel(self, columns: Columns) -> Channel:
        if not columns or any(column.dtype.name not in FIELD_TYPES for column in columns.values()):
            return Channel(self._name, "json", metadata=self._metadata)
        dtype = np.dtype([(name, c.dtype.name, c.shape[1:]) for name, c in columns.items()])
        kind = "gnss" if {"latitude", "longitude"} <= columns.keys() else "other"
        return Channel(self._name, "struct", kind=kind, dtype=dtype, metadata=self._metadata)


def _plain(column: NDArray[Any]) -> list[Any]:
    if column.dtype.kind == "S":
        column = np.strings.decode(column, "utf-8", "backslashreplace")
    elif column.dtype.kind == "f":
        # JSON has no NaN.
        column = np.where(np.isfinite(column), column.astype(float).astype(object), np.array(None))
    return list(column.tolist())
