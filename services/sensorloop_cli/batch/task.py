"""One input's way through the pipeline, which is one task of Dask's."""

import json
import os
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sensorloop.errors import Error, NotFoundError, WaitError, file_errors
from sensorloop_cli.batch.pipeline import Stage
from sensorloop_cli.batch.shelf import Receipt, Shelf, listing
from sensorloop_cli.batch.sources import forget_changed
from sensorloop_cli.batch.stamps import digest, stamp_of
from sensorloop_cli.batch.step import SOURCE, Work
from sensorloop_cli.batch.watchdog import limited

LOCK = ".lock"
"""In the folder of results. It holds the id of the run that has locked it."""
_RECORDING = re.compile(r"[^/]*\.rec")
TRACEBACK, _TIMED_OUT = "traceback.txt", ".timed-out"


@dataclass
class Row:
    name: str
    input: str
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By step, as are the failures."""
    failures: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    resumed: int = 0
    """How many of its steps an earlier run had done."""


class Task(NamedTuple):
    name: str
    source: Path
    stages: Sequence[Stage]
    out: Path
    run: str
    force: bool

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.out / self.name)

    def perform(self) -> Row:
        """On a worker. It does the steps that are not done, and stops at one that raises."""
        lock = self.out / LOCK
        with suppress(OSError):
            if lock.read_text() == self.run:
                return self._walk("")
        cause = f"the worker on {os.uname().nodename} does not see this run's {self.out}"
        return Row(self.name, str(self.source), failures={SOURCE: cause})

    def survey(self, excuse: str) -> Row:
        """Does nothing. The first step that is not done fails with the `excuse`."""
        return self._walk(excuse)

    def _walk(self, excuse: str) -> Row:
        row, name = Row(self.name, str(self.source)), SOURCE
        products, current = {SOURCE: self.source}, SOURCE
        try:
            stamps = {SOURCE: self._source_stamp()}
            if not excuse:
                self.shelf.clear_drafts()
                with file_errors(self.shelf.folder):
                    (self.shelf.folder / TRACEBACK).unlink(missing_ok=True)
            for stage in self.stages:
                name, used = stage.name, [stage.step.input or current, *stage.step.references()]
                if missing := set(used) - products.keys():
                    raise NotFoundError(f"the step {min(missing)} has made nothing to go on with")
                fingerprint = digest(stage.definition, [stamps[each] for each in used])
                if not (receipt := self._done(name, fingerprint)):
                    self._refuse(name, excuse)
                    receipt = self._do(stage, fingerprint, products[used[0]], products)
                _enter(row, name, receipt, self.run)
                if receipt.product:
                    products[name] = self.shelf.folder / name / receipt.product
                    stamps[name] = digest(fingerprint, receipt.files)
                    current = name if _RECORDING.fullmatch(receipt.product) else current
        except Error as error:
            row.failures[name] = str(error)
        return row

    def _source_stamp(self) -> str:
        # `import` reads an Ouster's metadata from beside a capture.
        beside = self.source.with_suffix(".json")
        return digest(stamp_of(self.source), os.path.isfile(beside) and stamp_of(beside))  # noqa: PTH113

    def _done(self, name: str, fingerprint: str) -> Receipt | None:
        """A step that has failed is tried once in each run."""
        receipt = self.shelf.receipt(name)
        if not receipt or receipt.fingerprint != fingerprint:
            return None
        holds = receipt.run == self.run or not (self.force or receipt.failure)
        return receipt if holds and self.shelf.is_intact(name, receipt) else None

    def _refuse(self, name: str, excuse: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            run, _, cause = (self.shelf.folder / _TIMED_OUT).read_text().partition(" ")
            if run == self.run:
                raise WaitError(cause)
        if excuse:
            raise Error(excuse)
        if not self.force:
            self.shelf.refuse_to_replace(name, self.source)

    def _do(self, stage: Stage, fingerprint: str, path: Path, products: dict[str, Path]) -> Receipt:
        from sensorloop.messages.plain import plain

        started, home = time.monotonic(), self.shelf.folder / stage.name
        with self.shelf.draft() as draft, self._blamed(draft, home):
            forget_changed(stage.files)
            work = Work(path, draft, Path(self.name).stem, products, stage.definition)
            # The next worker to try finds the note.
            note = f"{self.run} it took over {stage.step.timeout_s or 0:g} s"
            with limited(stage.step.timeout_s, self.shelf.folder / _TIMED_OUT, note):
                outcome = stage.step.run(work)
            if outcome.report is not None:
                (draft / "report.json").write_text(json.dumps(plain(outcome.report), indent=2))
            receipt = Receipt(
                source=str(self.source),
                fingerprint=fingerprint,
                run=self.run,
                seconds=time.monotonic() - started,
                values=plain(dict(outcome.values)),
                product=str(outcome.product.relative_to(draft)) if outcome.product else "",
                failure=outcome.failure.replace(str(draft), str(home)),
                files=listing(draft),
            )
            self.shelf.commit(draft, stage.name, receipt)
        return receipt

    @contextmanager
    def _blamed(self, draft: Path, home: Path) -> Iterator[None]:
        """Whatever a step raises is this input's failure alone."""
        try:
            yield
        except Error as error:
            raise Error(str(error).replace(str(draft), str(home))) from None
        except BaseException as error:
            with suppress(OSError):
                (self.shelf.folder / TRACEBACK).write_text(traceback.format_exc(), errors="replace")
            raise Error(f"{type(error).__name__}: {error} (see {TRACEBACK})") from None


def _enter(row: Row, name: str, receipt: Receipt, run: str) -> None:
    row.values[name] = receipt.values
    row.seconds += receipt.seconds
    row.resumed += receipt.run != run
    if receipt.failure:
        row.failures[name] = receipt.failure
