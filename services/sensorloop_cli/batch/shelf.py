"""One input's folder of results, with a folder for each step that has ended.

A step works in a hidden draft. Its receipt goes in last, all is synced, and one rename then shows
the files together with the proof that they are complete. Nothing else counts as done.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sensorloop.errors import ConflictError, file_errors
from sensorloop_cli.batch.stamps import files_in

RECEIPT = ".receipt.json"
_DRAFT = ".draft-"


class Receipt(NamedTuple):
    source: str
    fingerprint: str
    """Of the step's definition and of all that it has read."""
    run: str
    seconds: float
    values: dict[str, Any]
    product: str
    failure: str
    files: dict[str, list[int]]
    """The size of each, and when it was written."""


def listing(folder: Path) -> dict[str, list[int]]:
    found = ((str(file.relative_to(folder)), file.lstat()) for file in files_in(folder))
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in found if name != RECEIPT}


class Shelf(NamedTuple):
    folder: Path

    def receipt(self, step: str) -> Receipt | None:
        try:
            return Receipt(**json.loads((self.folder / step / RECEIPT).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def is_intact(self, step: str, receipt: Receipt) -> bool:
        """Whether the files that the step made are as it left them."""
        present = self._listing(step)
        return all(present.get(name) == stamp for name, stamp in receipt.files.items())

    def refuse_to_replace(self, step: str, source: Path) -> None:
        """What is ours to replace is what this step has made of this source."""
        folder, receipt = self.folder / step, self.receipt(step)
        if receipt and receipt.source != str(source):
            raise ConflictError(f"{folder} was made of {receipt.source}; --force replaces it")
        if foreign := self._listing(step).keys() - (receipt.files if receipt else ()):
            raise ConflictError(f"{folder / min(foreign)} is in the way; --force removes it")

    def clear_drafts(self) -> None:
        for draft in list(self.folder.glob(f"{_DRAFT}*")):
            self._remove(draft)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        draft = self._hidden()
        with file_errors(self.folder):
            draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def commit(self, draft: Path, step: str, receipt: Receipt) -> None:
        with file_errors(self.folder / step):
            (draft / RECEIPT).write_text(json.dumps(receipt._asdict(), indent=2))
            for file in filter(Path.is_file, files_in(draft)):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            if (self.folder / step).exists():
                self._remove(self.folder / step)
            draft.rename(self.folder / step)

    def _listing(self, step: str) -> dict[str, list[int]]:
        with file_errors(folder := self.folder / step):
            return listing(folder) if folder.exists() else {}

    def _hidden(self) -> Path:
        return self.folder / f"{_DRAFT}{uuid.uuid4().hex}"

    def _remove(self, folder: Path) -> None:
        """Renamed first: no half of it is ever seen, and no worker that was lost can commit it."""
        with file_errors(folder):
            shutil.rmtree(folder.rename(self._hidden()), ignore_errors=True)
