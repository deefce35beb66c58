"""`batch`: from the options to the table."""

import csv
import fcntl
import json
import os
import signal
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import ConflictError, Error, file_errors
from sensorloop.formats.spreadsheet import guarded
from sensorloop_cli.batch.inputs import inputs_of
from sensorloop_cli.batch.pipeline import read_pipeline
from sensorloop_cli.batch.stamps import files_in
from sensorloop_cli.batch.task import LOCK, Row, Task
from sensorloop_cli.output import print_json, print_table, progress

JSON, CSV = "results.json", "results.csv"


def batch(
    pipeline: Path,
    words: Sequence[str],
    out: Path,
    workers: int | None,
    scheduler: str,
    force: bool,
    as_json: bool,
) -> None:
    stages, out = read_pipeline(pipeline), out.resolve()
    inputs = inputs_of(words, out, [JSON, CSV, LOCK])
    # As Ctrl-C does, which ends the workers in good order.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _locked(out, force) as run:
        tasks = [Task(name, source, stages, out, run, force) for name, source in inputs.items()]
        rows = _rows(tasks, workers, scheduler)
        failed = [row for row in rows if row.failures]
        inputs_too = {"inputs": [{"ok": not row.failures} | asdict(row) for row in rows]}
        result = {"ok": not failed, "failed": len(failed)} | inputs_too
        headers, cells = _table(rows, [stage.name for stage in stages])
        _save(out, result, headers, cells)
    if as_json:
        print_json(result)
    else:
        aligned = [*headers[:2], *(f">{header}" for header in headers[2:-1]), headers[-1]]
        print_table(aligned, ([_shown(cell) for cell in line] for line in cells))
        print(f"{len(rows) - len(failed)} of {len(rows)} passed; the results are in {out}")
    if failed:
        raise Error(f"{len(failed)} of {len(rows)} failed; {failed[0].name}: {_causes(failed[0])}")


@contextmanager
def _locked(out: Path, force: bool) -> Iterator[str]:
    """Gives the run's id. Workers find it in the lock, which shows that they share the folder."""
    with file_errors(out):
        if not (out / LOCK).exists():
            for name in JSON, CSV:
                refuse_to_overwrite(out / name, force)
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / LOCK).open("a")
    with lock:
        with file_errors(out):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(f"another batch is at work in {out}") from None
            lock.truncate(0)
            print(run := uuid.uuid4().hex, end="", file=lock, flush=True)
            os.fsync(lock.fileno())
            # Or a run that is killed would leave the last one's table as its own.
            for name in JSON, CSV:
                (out / name).unlink(missing_ok=True)
        yield run


def _rows(tasks: Sequence[Task], workers: int | None, scheduler: str) -> list[Row]:
    with progress(f"{len(tasks)} inputs", len(tasks)) as advance:
        rows = {task.name: task.survey("it was not reached") for task in tasks}
        # The largest go first, so that no long one is left to run alone at the end.
        left = sorted((t for t in tasks if rows[t.name].failures), key=_size, reverse=True)
        advance(len(tasks) - len(left))
        if left:
            from sensorloop_cli.batch.cluster import perform

            for row in perform(left, workers, scheduler):
                rows[row.name] = row
                advance(1)
    return list(rows.values())


def _size(task: Task) -> int:
    with suppress(OSError):
        return sum(file.stat().st_size for file in files_in(task.source))
    return 0


def _table(rows: Sequence[Row], steps: Sequence[str]) -> tuple[list[str], list[list[Any]]]:
    columns = dict.fromkeys(
        (s, key) for s in steps for row in rows for key in row.values.get(s, ())
    )
    titles = (f"{step}.{key}" if key else step for step, key in columns)
    cells = [
        [
            *(row.name, "failed" if row.failures else "passed", round(row.seconds, 2)),
            *(row.values.get(step, {}).get(key) for step, key in columns),
            _causes(row),
        ]
        for row in rows
    ]
    return ["input", "result", "seconds", *titles, "cause"], cells


def _causes(row: Row) -> str:
    return "; ".join(f"{step}: {cause}" for step, cause in row.failures.items())


def _shown(cell: object) -> object:
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else cell


def _save(out: Path, result: object, headers: list[str], cells: Iterable[list[Any]]) -> None:
    with drafted(out, True) as scratch, file_errors(out):
        (scratch / JSON).write_text(json.dumps(result, indent=2))
        with (scratch / CSV).open("w", encoding="utf-8", errors="replace", newline="") as file:
            lines = (
                [guarded(c) if isinstance(c, str) else c for c in line]
                for line in (headers, *cells)
            )
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(lines)
