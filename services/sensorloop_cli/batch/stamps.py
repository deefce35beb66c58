"""Telling whether files are still what they were."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from sensorloop.errors import file_errors

MAX_HASHED_BYTES = 64 << 20


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def files_in(path: Path) -> Iterator[Path]:
    """The file itself, or all that a folder holds, less what Python leaves there."""
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (Path(folder, name) for name in sorted(names))


def stamp_of(path: Path) -> str:
    """Without reading it. Unlike the time of the last write, ctime is not kept by any copy."""
    with file_errors(path):
        found = ((str(file), file.stat()) for file in files_in(path))
        return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found])


def identity_of(path: Path) -> str:
    """By content unless that is large, since a checkout or a build gives equal files new times."""
    found = []
    for file in files_in(path):
        with file_errors(file):
            is_small = file.is_file() and file.stat().st_size <= MAX_HASHED_BYTES
            content = hashlib.sha256(file.read_bytes()).hexdigest() if is_small else stamp_of(file)
        found.append((str(file), content))
    return digest(found)
