"""ASAM MDF: a channel for each group of signals, in physical values, and for each CAN bus."""

import gc
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.errors import Error, InvalidError
from sensorloop.extras import extra
from sensorloop.formats.can_bits import BITS, EVENTS, LENGTHS
from sensorloop.formats.importers.can_buses import Buses, can_frames
from sensorloop.formats.importers.intake import STEP_BYTES, Intake
from sensorloop.formats.importers.source import Source, as_name
from sensorloop.formats.importers.table import Table
from sensorloop.formats.importers.table_times import NO_TIME, Times
from sensorloop.formats.names import distinct
from sensorloop.layouts import CanFlag

with extra("mdf", "an MDF file"):
    from asammdf import MDF
    from asammdf.blocks.utils import MdfException
    from asammdf.blocks.v4_constants import (
        FLAG_CN_ALL_INVALID,
        FLAG_CN_INVALIDATION_PRESENT,
        SYNC_TYPE_TIME,
    )

# asammdf's cost for each call grows with the number of signals.
LEAST_STEP_RECORDS = 4096

# What is left to do in an unfinalised file: the counts of records, and the last block's length.
_FLAGS_AT, _COUNT_ANEW = 60, b"\5"
_EMPTY_BLOCK_BYTES = 24


def read(source: Source, intake: Intake) -> None:
    buses, size = Buses(source, intake), source.path.stat().st_size
    with _opened(source.path, intake) as mdf:
        zero_ns = round(mdf.header.start_time.timestamp() * 1e6) * 1000
        total, done = sum(group.channel_group.cycles_nr for group in mdf.groups), 0
        for number, group in enumerate(mdf.groups):
            records, master = group.channel_group.cycles_nr, mdf.masters_db.get(number)
            if master is None or getattr(group.channels[master], "sync_type", 1) != SYNC_TYPE_TIME:
                intake.skip("records that have no time", records * bool(group.channels))
                continue
            step = max(
                LEAST_STEP_RECORDS, 4 * STEP_BYTES // (group.channel_group.samples_byte_nr + 64)
            )
            event = next((c.name for c in group.channels if c.name in EVENTS), None)
            table = None if event else _table(source, intake, number, group, master)
            for start in range(0, records, step):
                times_ns, columns = _piece(mdf, number, start, step, raw=bool(event))
                times_ns[times_ns != NO_TIME] += zero_ns
                if table:
                    table.add(times_ns, columns)
                elif event:
                    _add_frames(event, times_ns, columns, buses)
                intake.reached(size * (done := done + len(times_ns)) // total)
        for number, attachment in enumerate(mdf.attachments if mdf.version > "4" else ()):
            # One that is not embedded names a file, which may be any on this host.
            if attachment.flags & 1:
                name = attachment.file_name.replace("\\", "/").rpartition("/")[2]
                intake.attach(name or f"attachment{number}", attachment.extract(), attachment.mime)
            else:
                intake.skip("attachments that are not embedded")
        intake.skip("events", len(mdf.events) if mdf.version > "4" else 0)


@contextmanager
def _opened(path: Path, intake: Intake) -> Iterator[Any]:
    """asammdf logs a traceback for each fault, raises anything, and fails again in `__del__`."""
    logger, hook = logging.getLogger("asammdf"), sys.unraisablehook
    disabled, logger.disabled, sys.unraisablehook = logger.disabled, True, lambda _: None
    cause, notes = "", len(intake.report.notes)
    try:
        with path.open("rb") as file, _mdf(path, file, intake) as mdf:
            yield mdf
    except Error:
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
    else:
        return
    finally:
        if cause or len(intake.report.notes) > notes:
            gc.collect()
        logger.disabled, sys.unraisablehook = disabled, hook
    raise InvalidError(f"{path} is no MDF file, or is damaged or cut off: {cause}")


def _mdf(path: Path, file: BufferedReader, intake: Intake) -> MDF:
    options: dict[str, Any] = {"process_bus_logging": False}
    # By name it maps the whole file, but only so does it finalise a logger's, in a copy.
    unfinalised = any(file.read(_FLAGS_AT + 4)[_FLAGS_AT:])
    try:
        return MDF(path if unfinalised else file, **options)
    except MdfException as error:
        found = re.search(r"Incomplete block at (0x\w+)", str(error))
        if not found or os.pread(file.fileno(), 4, at := int(found[1], 16)) != b"##DT":
            raise
    # Where only records are missing, it can count them anew, as it would for a logger.
    with tempfile.NamedTemporaryFile(suffix=".mf4", dir=intake.scratch) as copy:
        shutil.copyfile(path, copy.name)
        os.pwrite(copy.fileno(), _COUNT_ANEW, _FLAGS_AT)
        os.pwrite(copy.fileno(), _EMPTY_BLOCK_BYTES.to_bytes(8, "little"), at + 8)
        intake.note("it is cut off")
        return MDF(copy.name, **options)


def _table(source: Source, intake: Intake, number: int, group: Any, master: int) -> Table:
    name = getattr(group.channel_group, "acq_name", "") or f"group{number}"
    units = {
        c.name: unit
        for place, c in enumerate(group.channels)
        if place != master and (unit := c.unit or getattr(c.conversion, "unit", ""))
    }
    metadata = {"units": json.dumps(units, ensure_ascii=False)} if units else {}
    return Table(source.named(as_name(name)), intake, metadata)


def _piece(
    mdf: Any, number: int, start: int, count: int, raw: bool
) -> tuple[Ints, dict[str, NDArray[Any]]]:
    """A value that is marked invalid becomes NaN. Enumerations keep their numbers."""
    wanted = mdf.included_channels(number)[number].get(number, [])
    signals = mdf.select(
        [(None, number, index) for index in wanted],
        record_offset=start, record_count=count,
        raw=raw, copy_master=False, ignore_value2text_conversions=True,
    )  # fmt: skip
    master = signals[0].timestamps if signals else mdf.get_master(number, None, start, count)
    names, columns = [], []
    for index, signal in zip(wanted, signals, strict=True):
        # A piece without an invalid value comes without bits, but needs the same type as others.
        flags = getattr(mdf.groups[number].channels[index], "flags", 0)
        marked = flags & (FLAG_CN_INVALIDATION_PRESENT | FLAG_CN_ALL_INVALID) and not raw
        for name, column in _members(signal.name, signal.samples):
            if marked and column.dtype.kind in "biuf":
                column = column.astype(np.result_type(column, np.float32))
                if signal.invalidation_bits is not None:
                    column[np.asarray(signal.invalidation_bits)] = np.nan
            names.append(name)
            columns.append(column)
    return Times("", "s").of_numbers(master), dict(zip(distinct(names), columns, strict=True))


def _members(name: str, samples: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    if not samples.dtype.names:
        yield name, samples
    for member in samples.dtype.names or ():
        own = member if member.startswith(name) else f"{name}.{member}"
        yield from _members(own, samples[member])


def _add_frames(event: str, times_ns: Ints, columns: dict[str, NDArray[Any]], buses: Buses) -> None:
    parts = {name.rpartition(".")[2]: column for name, column in columns.items()}
    zeros = np.zeros(len(times_ns), np.int64)
    ids, flags = parts.get("ID", zeros).astype(np.int64), zeros + EVENTS[event]
    for name, flag in BITS.items():
        flags |= (parts.get(name, zeros) != 0) * flag
    # Older loggers have the identifier's top bit in place of IDE.
    flags |= (ids >> 31 & 1) * CanFlag.EXTENDED
    by_dlc = np.minimum(LENGTHS[parts.get("DLC", zeros) & 15], np.where(flags & CanFlag.FD, 64, 8))
    remote = event == "CAN_RemoteFrame"
    lengths = np.minimum(by_dlc if remote else parts.get("DataLength", by_dlc), 64)
    data = np.ascontiguousarray(parts.get("DataBytes", zeros)).view(np.uint8).reshape(len(ids), -1)
    data = data[:, : max(8, lengths.max())]
    data = data * (np.arange(data.shape[1]) < lengths[:, None])
    frames = can_frames(ids & 0x1FFFFFFF, lengths, flags, data)
    # Buses count from 1 there. python-can writes 0 for its first, which keeps a name of its own.
    numbers = parts.get("BusChannel", zeros + 1).astype(np.int64)
    buses.add(np.where(numbers, (numbers - 1).astype(str), "can"), times_ns, frames)
