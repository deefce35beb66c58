"""NumPy tables: a structured or 2-D array, an .npz file, or an .npy file for each column."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import Error, InvalidError
from sensorloop.formats.importers.can_buses import Buses, can_frames
from sensorloop.formats.importers.intake import STEP_BYTES, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.importers.table import Table
from sensorloop.formats.importers.table_times import NO_TIME, Times, time_column, time_columns
from sensorloop.layouts import MAX_STANDARD_ID, CanFlag

MAX_COLUMNS = 10_000

# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_FAULTS = ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


class _Array:
    """An .npy file, read some rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        old = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        self.shape, self._by_column, self.dtype = header
        if self.dtype.hasobject:
            raise InvalidError("it holds Python objects, which cannot be read safely")
        self._file, self._start = file, file.tell()
        self.rows = self.shape[0] if self.shape else -1
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Fewer where the file is cut off."""
        count, size, rest = min(count, self.rows - start), self.dtype.itemsize, self.shape[1:]
        if not self._by_column:
            data = self._file.read(count * self.row_bytes)
            count = len(data) // self.row_bytes
            return np.frombuffer(data, self.dtype, count * math.prod(rest)).reshape(count, *rest)
        columns = []
        for column in range(math.prod(rest)):
            self._file.seek(self._start + (column * self.rows + start) * size)
            columns.append(self._file.read(count * size))
        count = len(columns[-1]) // size
        data = b"".join(column[: count * size] for column in columns)
        return np.frombuffer(data, self.dtype).reshape((count, *rest), order="F")


def read(source: Source, intake: Intake) -> None:
    """An .npy file that is one column of a table stands for all that lie beside it."""
    path = source.path
    if zipfile.is_zipfile(path):
        with _errors(path), zipfile.ZipFile(path) as archive, ExitStack() as files:
            members = {Path(name).stem: archive.open(name) for name in archive.namelist()}
            _read(
                {name: _Array(files.enter_context(f)) for name, f in members.items()},
                source,
                intake,
            )
        return
    with _errors(path), path.open("rb") as file:
        array = _Array(file)
    beside = sorted(f for f in path.parent.glob("[!.]*.npy") if _length(f) == array.rows)
    timed = time_columns(array.dtype.names or (), source.time_column)
    if timed or path not in beside or not times_among(beside, source.time_column):
        read_files(source, [path], intake)
        return
    intake.note(f"it is read with {', '.join(f.name for f in beside if f != path)}")
    read_files(replace(source, path=path.parent), beside, intake)


def times_among(files: Sequence[Path], given: str) -> Path | None:
    """The file that holds the others' times, if just one seems to."""
    found = [] if given.isdecimal() else time_columns([file.stem for file in files], given)
    return files[found[0]] if len(found) == 1 and len(files) > 1 else None


def read_files(source: Source, paths: Sequence[Path], intake: Intake) -> None:
    with _errors(source.path), ExitStack() as files:
        _read({p.stem: _Array(files.enter_context(p.open("rb"))) for p in paths}, source, intake)


def _length(path: Path) -> int | None:
    try:
        with _errors(path), path.open("rb") as file:
            return _Array(file).rows
    except (Error, OSError):
        return None


@contextmanager
def _errors(path: os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None
    except _FAULTS as error:
        raise InvalidError(f"{path} is no NumPy file, or is damaged: {error}") from None


def _read(arrays: dict[str, _Array], source: Source, intake: Intake) -> None:
    lengths = [array.rows for array in arrays.values() if array.rows >= 0]
    timed = time_columns(list(arrays), source.time_column)
    rows = list(arrays.values())[timed[0]].rows if timed else max(lengths, default=0)
    kept = {name: array for name, array in arrays.items() if array.rows == rows and array.row_bytes}
    intake.skip("arrays of another length than the times", len(arrays) - len(kept))
    if not kept:
        raise InvalidError("it holds no table")
    row_bytes = sum(array.row_bytes for array in kept.values())
    if row_bytes > MAX_PAYLOAD_BYTES:
        raise InvalidError(f"a row has {row_bytes} bytes; the limit is {MAX_PAYLOAD_BYTES}")
    step = STEP_BYTES // (row_bytes + 64) + 1
    table, buses = Table(source.stem, intake), Buses(source, intake)
    times = None
    for start in range(0, max(rows, 1), step):
        pieces = {name: array.read(start, step) for name, array in kept.items()}
        count = min(map(len, pieces.values()), default=0)
        columns, given = _columns(pieces, count, source.time_column)
        name = list(columns)[time_column(list(columns), given)]
        times = times or Times(name, source.time_format)
        times_ns = times.with_fraction(_times_ns(times, name, columns.pop(name)), columns)
        if not _add_as_can(columns, times_ns, buses):
            table.add(times_ns, columns)
        intake.reached((start + count) * row_bytes)
        if count < min(step, rows - start):
            intake.skip("rows that are cut off", rows - start - count)
            break
    if times and times.guessed and times.unit != "s":
        intake.note(f"its times are taken as {times.unit}")


def _columns(
    pieces: dict[str, NDArray[Any]], count: int, given: str
) -> tuple[dict[str, NDArray[Any]], str]:
    """By name, and what names the time column."""
    columns: dict[str, NDArray[Any]] = {}
    for name, piece in pieces.items():
        if members := piece.dtype.names:
            columns |= {f"{name}.{m}" if len(pieces) > 1 else m: piece[m][:count] for m in members}
        elif len(pieces) == 1 and piece.ndim == 2:
            if piece.shape[1] > MAX_COLUMNS:
                raise InvalidError(f"it has {piece.shape[1]} columns; the limit is {MAX_COLUMNS}")
            if not given and (np.diff(piece[:, 0].astype(float)) < 0).any():
                raise InvalidError("its first column is no time; choose one like --time-column 2")
            return {f"column{n}": column for n, column in enumerate(piece.T)}, given or "0"
        else:
            columns[name] = piece[:count]
    return columns, given


def _times_ns(times: Times, name: str, column: NDArray[Any]) -> Ints:
    if math.prod(column.shape[1:]) != 1 or column.dtype.kind not in "iufmMSU":
        raise InvalidError(f"{name} holds no times, but {column.dtype} of shape {column.shape[1:]}")
    if column.dtype.kind in "SU":
        return times.of_dates(column.ravel().astype(str).tolist())
    return times.of_numbers(column.ravel())


def _add_as_can(columns: dict[str, NDArray[Any]], times_ns: Ints, buses: Buses) -> bool:
    """openpilot's logs have the columns address, data and src. Data is padded to its full width."""
    data, ids = columns.get("data"), columns.get("address")
    if data is None or ids is None or set(columns) - {"address", "data", "src"}:
        return False
    if data.dtype not in ("S8", "S64") or ids.dtype.kind not in "iu" or NO_TIME in times_ns:
        return False
    table = np.ascontiguousarray(data).view(np.uint8).reshape(-1, data.itemsize)
    flags = (ids > MAX_STANDARD_ID) * CanFlag.EXTENDED
    bus = columns.get("src", np.zeros(len(ids), int))
    buses.add(bus, times_ns, can_frames(ids, data.itemsize, flags, table))
    return True
