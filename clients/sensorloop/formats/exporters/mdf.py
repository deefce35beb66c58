"""MDF 4.10: a group of signals for each table of values, and CAN as bus logging with its DBCs."""

import json
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.channel import Channel
from sensorloop.errors import LimitError
from sensorloop.extras import extra
from sensorloop.formats.can_bits import BITS, EVENTS, LENGTHS
from sensorloop.formats.exporters.can_frames import Frames, bus_numbers, frames_in
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.exporters.values import keep_values, tables_of
from sensorloop.layouts import CanFlag, holds_frames
from sensorloop.messages.tables import Table

with extra("mdf", "an MDF file"):
    from asammdf import MDF, Signal, Source

MAX_GROUPS = 10_000

_CAN = Source("CAN", "CAN", "", Source.SOURCE_BUS, Source.BUS_TYPE_CAN)


def write(outflow: Outflow, path: Path) -> None:
    keep_values(outflow)
    outflow.avoid_negative_times()
    buses = list(dict.fromkeys(c.name for c in outflow.channels if holds_frames(c)))
    with MDF(version="4.10", temporary_folder=path.parent) as mdf:
        # Its times are doubles, from a start that is best near. A simulation's zero stays zero.
        zero = seconds if (seconds := outflow.start_ns // 10**9) > 10**6 else 0
        mdf.header.start_time = datetime.fromtimestamp(zero, UTC)
        groups = _Groups(mdf, zero * 10**9)
        for name, media_type, _, content in outflow.recording.attachments:
            mdf.attach(content, Path(name).name, mime=media_type)
        for step in outflow.groups(*buses) if buses else ():
            frames = frames_in(outflow, step.batches, buses, step.order)
            _add_frames(groups, frames, np.array(bus_numbers(buses)) + 1)
        others = [name for name in outflow.totals if name not in buses]
        for step in outflow.groups(*others) if others else ():
            for batch in step.batches:
                units = _units(batch.channel)
                for times_ns, tables in tables_of(outflow, batch):
                    for table in tables:
                        _add_table(groups, outflow, batch.channel.name, times_ns, table, units)
        # It would choose the name's ending itself.
        mdf.save(path.with_name("draft.mf4"), overwrite=True).rename(path)


def _units(channel: Channel) -> dict[str, str]:
    """As `import` stores them. Anybody else may have put anything there."""
    with suppress(KeyError, ValueError, AttributeError):
        return {name: str(unit) for name, unit in json.loads(channel.metadata["units"]).items()}
    return {}


class _Groups:
    def __init__(self, mdf: Any, zero_ns: int) -> None:
        self._mdf, self._zero_ns = mdf, zero_ns
        self._numbers: dict[Hashable, int] = {}

    def add(
        self,
        name: str,
        times_ns: Ints,
        columns: dict[str, NDArray[Any]],
        units: dict[str, str],
        source: Source | None = None,
    ) -> None:
        """Rows with other columns than before go into a further group of that name."""
        seconds = (times_ns - self._zero_ns) / 1e9
        key = name, *((n, c.dtype.kind == "S" or c.dtype) for n, c in columns.items())
        if key in self._numbers:
            self._mdf.extend(self._numbers[key], [(c, None) for c in (seconds, *columns.values())])
            return
        if len(self._numbers) >= MAX_GROUPS:
            raise LimitError(f"{name} has values of over {MAX_GROUPS} layouts; export it as CSV")
        signals = [
            Signal(column, seconds, units.get(n, ""), n, source=source, encoding="utf-8")
            for n, column in columns.items()
        ]
        self._mdf.append(signals, acq_name=name, acq_source=source, common_timebase=True)
        self._numbers[key] = len(self._mdf.groups) - 1


def _add_table(
    groups: _Groups,
    outflow: Outflow,
    channel: str,
    times_ns: Ints,
    table: Table,
    units: dict[str, str],
) -> None:
    columns = {}
    for name, column in table.flat().items():
        if column.dtype.kind in "biuf" and np.ma.is_masked(column):
            columns[name] = np.ma.filled(column.astype(float), np.nan)
        elif column.dtype.kind in "biuf":
            plain = {"bool": "u1", "float16": "<f4"}.get(column.dtype.name, column.dtype.name)
            columns[name] = np.asarray(column, plain)
        elif set(map(type, texts := column.tolist())) <= {str, type(None)}:
            columns[name] = np.array([(text or "").encode(errors="replace") for text in texts], "S")
        else:
            outflow.report.skip(channel, "lists of varying length", len(column))
    if not columns:
        outflow.skip(channel, "samples that hold nothing but such lists", len(table.samples))
    elif len(table.samples):
        name = f"{channel}/{table.name}" if table.name else channel
        groups.add(name, times_ns[table.samples], columns, units)


def _add_frames(groups: _Groups, frames: Frames, numbers: Ints) -> None:
    errors = frames.flags & CanFlag.ERROR
    kinds = np.where(errors, errors, frames.flags & CanFlag.REMOTE)
    for event, kind in EVENTS.items():
        if not (chosen := kinds == kind).any():
            continue
        buses, times_ns, ids, lengths, flags, data = (column[chosen] for column in frames)
        parts = {
            "BusChannel": numbers[buses].astype("u1"),
            "ID": ids.astype("<u4"),
            "DLC": np.searchsorted(LENGTHS, lengths).astype("u1"),
            "DataLength": lengths.astype("u1"),
            "DataBytes": data,
            **{name: (flags & flag != 0).astype("u1") for name, flag in BITS.items()},
        }
        records = np.rec.fromarrays(
            list(parts.values()), [(f"{event}.{n}", c.dtype, c.shape[1:]) for n, c in parts.items()]
        )
        groups.add(event, times_ns, {event: records.view(np.ndarray)}, {}, _CAN)
