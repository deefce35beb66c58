"""Putting the parts of a recording together: their files in one folder, and their descriptions."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sensorloop.bus.recordings import OwnRecordings
from sensorloop.errors import Error, file_errors
from sensorloop.rec import parts
from sensorloop.rec.mapped import map_file, read_header, rec_files, segment_paths
from sensorloop.v1.recorder_pb2 import RecordingInfo

_SUMS = ("size", "segments", "samples", "missed", "interruptions", "mark_count")
_OF_ALL, _OF_ANY = ("closed", "sealed"), ("active", "crashed", "compressed", "encrypted")


def copy_part(
    name: str, host: str, folder: Path, progress: Callable[[int], None], source: OwnRecordings
) -> None:
    with file_errors(folder), tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        _move_in(source.download(name, Path(scratch, "part"), progress), host, folder)


def link_part(own: Path, host: str, folder: Path) -> bool:
    """Whether the part on this disk could be had without a copy."""
    with suppress(OSError), tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        for path in segment_paths(own):
            Path(scratch, path.name).hardlink_to(path)
        _move_in(Path(scratch), host, folder)
        return True
    return False


def is_copied(info: RecordingInfo, host: str, folder: Path) -> bool:
    with suppress(Error):
        headers = [read_header(path, map_file(path)) for path in _files_of(host, folder)]
        return info.sealed and [h and h.seal.hex() for h in headers] == list(info.seals)
    return False


def merged_infos(infos: Sequence[RecordingInfo], missing: Sequence[str]) -> RecordingInfo:
    """Times stay those of each part's host; only the files together relate their clocks."""
    whole = RecordingInfo()
    for info in reversed(infos):
        whole.MergeFrom(info)
    for name in _SUMS:
        setattr(whole, name, sum(getattr(info, name) for info in infos))
    for name in _OF_ALL + _OF_ANY:
        setattr(whole, name, (all if name in _OF_ALL else any)(getattr(i, name) for i in infos))
    whole.start_time_ns = min(info.start_time_ns for info in infos)
    whole.end_time_ns = max(info.end_time_ns for info in infos)
    whole.seconds = max(info.seconds for info in infos)
    whole.interruptions += len(missing)
    problems = [f"{info.tags[parts.OWN_TAG]}: {info.problem}" for info in infos if info.problem]
    whole.problem = "; ".join(filter(None, [*problems, parts.missing_text(missing)]))
    for name in list(filter(parts.is_own_tag, whole.tags)):
        del whole.tags[name]
    return whole


def _files_of(host: str, folder: Path) -> list[Path]:
    return [path for path in rec_files(folder) if path.name.startswith(parts.file_prefix(host))]


def _move_in(source: Path, host: str, folder: Path) -> None:
    prefix = parts.file_prefix(host)
    new = {path.replace(folder / (prefix + path.name)) for path in rec_files(source)}
    for stale in set(_files_of(host, folder)) - new:
        stale.unlink(missing_ok=True)
