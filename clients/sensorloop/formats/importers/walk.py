"""From a source to the importers: through folders, and through compression."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import yaml

from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.formats.folders import PICTURE_SUFFIXES, RAW_SUFFIXES, naturally
from sensorloop.formats.importers import compression
from sensorloop.formats.importers import numpy as arrays
from sensorloop.formats.importers.detect import HEAD_BYTES, KNOWN, ONE_CHANNEL, format_of, importer
from sensorloop.formats.importers.intake import CUT_OFF, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.messages.dbc import MAX_DBC_BYTES, read_dbc
from sensorloop.yaml_limits import bounded

BAG_METADATA = "metadata.yaml"
# Less than the header of any format that has one.
_LEAST_BYTES = 16


def size_of(path: Path) -> int:
    with file_errors(path):
        if not path.is_dir():
            return path.stat().st_size
        files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        return sum(file.stat().st_size for file in files if file.is_file())


def read(source: Source, intake: Intake) -> None:
    path = source.path
    with file_errors(path):
        if path.name == BAG_METADATA and _bag_metadata(path.parent):
            source = replace(source, path=path.parent)
        if source.path.is_dir():
            if not _read_folder(source, "", intake):
                raise InvalidError(f"{path} holds nothing that import reads, which is {KNOWN}")
        elif path.exists() and not path.is_file():
            raise InvalidError(f"{path} is a pipe or a device; a source has to be a file")
        elif not _read_file(source, "", intake, asked=True):
            raise InvalidError(f"{path} is in no format that import reads, which are {KNOWN}")


def _read_folder(source: Source, within: str, intake: Intake) -> bool:
    """`within` is its path from the source's folder. Returns whether anything was read."""
    if bag := _bag_metadata(source.path):
        _read_bag(source, bag, intake)
        return True
    entries = sorted((p for p in source.path.iterdir() if p.name[0] != "."), key=naturally)
    files = [path for path in entries if path.is_file()]
    whole = replace(source, name=source.named(within)) if within else source
    frames = [path for path in files if path.suffix.lower() in (*PICTURE_SUFFIXES, *RAW_SUFFIXES)]
    if frames:
        from sensorloop.formats.importers import pictures

        with intake.reading(whole, sum(path.stat().st_size for path in frames)):
            pictures.read_files(whole, frames, intake)
    columns = [path for path in files if path.suffix.lower() == ".npy"]
    if columns := columns if arrays.times_among(columns, source.time_column) else []:
        with intake.reading(whole, sum(path.stat().st_size for path in columns)):
            arrays.read_files(whole, columns, intake)
    taken = {*frames, *columns}
    found, unknown = bool(taken), []
    for path in (path for path in entries if path not in taken):
        inner = replace(source, path=path)
        if path.is_dir() and not path.is_symlink():
            found |= _read_folder(inner, f"{within}/{path.name}".lstrip("/"), intake)
        elif path.is_file() and _read_file(inner, f"{within}/{path.stem}".lstrip("/"), intake):
            found = True
        elif not path.with_suffix(".pcap").exists():
            unknown.append(path.name)
    if unknown:
        with intake.reading(source, 0):
            intake.skip("files in no known format, or links", len(unknown))
            intake.note(f"it leaves out {', '.join(unknown[:5])}{', ...' * (len(unknown) > 5)}")
    return found


def _read_file(source: Source, label: str, intake: Intake, asked: bool = False) -> bool:
    """A `label` names the channel of a file within a folder."""
    with intake.reading(source, source.path.stat().st_size), _plain(source, intake) as path:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if head.startswith(b"ADAS-REC") and asked:
            raise InvalidError(f"{source.path} is a recording already; `merge` joins recordings")
        name = format_of(path, head)
        if asked and not name and path.suffix.lower() in (".txt", ".dat", ".log"):
            name = "csv"
        if name in ONE_CHANNEL and label:
            source = replace(source, name=source.named(label))
        if name == "attachment":
            with path.open("rb") as file:
                content = file.read(MAX_DBC_BYTES + 1)
            if not read_dbc(str(source.path), content):
                intake.note("it describes no message")
            intake.attach(f"{Path(source.stem).name}.dbc", content)
        elif name and not head:
            intake.note("it is empty")
        elif name in ("mcap", "ros1", "ros2", "pcap", "blf") and len(head) < _LEAST_BYTES:
            intake.skip(CUT_OFF, len(head))
        elif name:
            importer(name)(replace(source, path=path), intake)
    return bool(name)


@contextmanager
def _plain(source: Source, intake: Intake) -> Iterator[Path]:
    """The file itself, or a temporary one with what it holds compressed."""
    path = source.path
    with path.open("rb") as file:
        head = file.read(8)
        method = next((m for magic, m in compression.MAGICS.items() if head.startswith(magic)), "")
        if not method or path.suffix.lower() in RAW_SUFFIXES:
            yield path
            return
        file.seek(0)
        with tempfile.TemporaryDirectory(dir=intake.scratch) as folder:
            packed = path.suffix.lower() in (".gz", ".xz", ".zst", ".zstd", ".lz4", ".bz2")
            plain, pieces = (
                Path(folder, path.stem if packed else path.name),
                compression.pieces(method, file),
            )
            with plain.open("wb") as out:
                while piece := _next(pieces, intake):
                    out.write(piece)
            try:
                yield plain
            except InvalidError as error:
                raise InvalidError(str(error).replace(str(plain), str(path))) from None


def _next(pieces: Iterator[bytes], intake: Intake) -> bytes:
    try:
        return next(pieces, b"")
    except compression.FAULTS:
        intake.note("its compression is cut off or damaged, and the rest is lost")
        return b""


def _bag_metadata(folder: Path) -> dict[str, object]:
    """Empty unless it is a ROS 2 bag's folder. One without metadata is read file by file."""
    with suppress(FileNotFoundError, yaml.YAMLError, KeyError, TypeError, ValueError):
        text = bounded((folder / BAG_METADATA).read_bytes(), yaml.CSafeLoader)
        return dict(yaml.load(text, yaml.CSafeLoader)["rosbag2_bagfile_information"])
    return {}


def _read_bag(source: Source, metadata: dict[str, object], intake: Intake) -> None:
    listed = metadata.get("relative_file_paths")
    # Old versions put the folder's name in front.
    paths = (
        [source.path / Path(str(name)).name for name in listed if name]
        if isinstance(listed, list)
        else []
    )
    if not any(path.is_file() for path in paths):
        raise NotFoundError(f"{source.path} has none of the files that its {BAG_METADATA} lists")
    intake.zstd_payloads = str(metadata.get("compression_mode")).lower() == "message"
    for path in paths:
        if not (path.is_file() and _read_file(replace(source, path=path), "", intake)):
            intake.report.skip(str(path), "files of the bag that are missing or damaged")
    intake.zstd_payloads = False
