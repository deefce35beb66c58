"""Opening ADAS-REC files: the mapping, and the header's checks."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from sensorloop.errors import DamagedError, InvalidError, NotFoundError, file_errors
from sensorloop.rec import format as rec
from sensorloop.rec.format import Header

_NUMBERED = re.compile(r"[0-9]{6,}\.rec")


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidError(f"a recording needs a path, not {path!r:.200}")
    return Path(path)


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.rec"


def numbered_segments(folder: Path) -> list[Path]:
    """The files in `folder` that are named as a writer names its segments, in order."""
    with file_errors(folder):
        return sorted((p for p in folder.iterdir() if _NUMBERED.fullmatch(p.name)), key=_order)


def rec_files(folder: Path) -> list[Path]:
    """All that readers take for segments, in order. macOS leaves a hidden ._ file beside each."""
    with file_errors(folder):
        return sorted((p for p in folder.iterdir() if p.match("[!.]*.rec")), key=_order)


def segment_paths(path: Path) -> list[Path]:
    """The file itself, or the segments in a folder. One that is still empty is none yet."""
    with file_errors(path):
        if not path.is_dir():
            return [path]
        paths = list(filter(_size, rec_files(path)))
    if not paths:
        raise NotFoundError(f"{path} holds no .rec file")
    return paths


def _order(path: Path) -> str:
    return path.name.zfill(32) if path.stem.isdecimal() else path.name


def _size(path: Path) -> int:
    # A ring may drop its oldest segment at any moment.
    with suppress(FileNotFoundError):
        return path.stat().st_size if path.is_file() else 0
    return 0


def map_file(path: Path) -> mmap.mmap:
    with file_errors(path):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not (size := os.fstat(fd).st_size):
                raise InvalidError(f"{path} is empty")
            return mmap.mmap(fd, size, access=mmap.ACCESS_READ)
        finally:
            os.close(fd)


def read_header(path: Path, file: mmap.mmap) -> Header | None:
    """The checked header, or None for a file that was cut off before its first block."""
    start = file[: rec.HEADER_BYTES]
    if not rec.MAGIC.startswith(start[: len(rec.MAGIC)]):
        # What it does start with is not quoted: it may be the key's file.
        raise InvalidError(f"{path} is not an ADAS-REC file: it does not start with that name")
    if len(start) < rec.HEADER_BYTES:
        return None
    header = Header._make(rec.HEADER.unpack_from(start))
    if rec.CRC.unpack_from(start, rec.HEADER.size) != (Header.crc_of(start),):
        raise _damaged(path, "the header", 0, rec.HEADER_BYTES)
    if header.version != rec.VERSION:
        raise InvalidError(f"{path} is ADAS-REC version {header.version}; this reads {rec.VERSION}")
    if unknown := header.features & ~sum(rec.Feature):
        raise InvalidError(
            f"{path} uses the features {unknown:#x}, which this version of sensorloop cannot read"
        )
    if len(file) < header.blocks_start:
        return None
    if rec.crc32c(file[rec.HEADER_BYTES : header.blocks_start]) != header.descriptors_crc:
        raise _damaged(path, "the descriptors", rec.HEADER_BYTES, header.blocks_start)
    return header


def _damaged(path: Path, part: str, start: int, end: int) -> DamagedError:
    return DamagedError(f"{path}: bytes {start} to {end}, {part}, are damaged", start, end)
