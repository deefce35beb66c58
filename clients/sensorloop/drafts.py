"""Output files: never overwritten unasked, and never left half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sensorloop.errors import ConflictError, file_errors


def refuse_to_overwrite(path: Path, force: bool) -> None:
    with file_errors(path):
        if path.exists() and (path.is_dir() or not force):
            cure = "it is a folder" if path.is_dir() else "--force overwrites it"
            raise ConflictError(f"{path} exists already; {cure}")


@contextmanager
def drafted(folder: Path, force: bool) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` if the block ends normally."""
    with file_errors(folder):
        home = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
        scratch = tempfile.TemporaryDirectory(prefix=".sensorloop-", dir=home)
    with scratch:
        yield Path(scratch.name)
        drafts = sorted(path for path in Path(scratch.name).iterdir() if path.is_file())
        for draft in drafts:
            refuse_to_overwrite(folder / draft.name, force)
        with file_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for draft in drafts:
                draft.replace(folder / draft.name)


@contextmanager
def drafted_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` if the block ends normally."""
    with file_errors(target):
        if target.exists():
            raise ConflictError(f"{target} exists already")
        with tempfile.TemporaryDirectory(prefix=".sensorloop-", dir=target.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            sync_folder(draft)
            sync_folder(draft.rename(target).parent)


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder survive a loss of power."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
