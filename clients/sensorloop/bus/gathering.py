"""Putting the parts of a recording together: their files in one folder, and their descriptions."""

import fcntl
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorloop.bus.recordings import OwnRecordings
from sensorloop.errors import Error, NotFoundError, file_errors
from sensorloop.rec import parts
from sensorloop.rec.mapped import map_file, read_header, rec_files, segment_paths
from sensorloop.rec.verify import parts_missing_in
from sensorloop.services import gathered_folder, recording_folder
from sensorloop.v1.recorder_pb2 import RecordingInfo

_SUMS = ("size", "segments", "samples", "missed", "interruptions", "mark_count")
_OF_ALL, _OF_ANY = ("closed", "sealed"), ("active", "crashed", "compressed", "encrypted")


@contextmanager
def gathering_in(folder: Path, identity: str) -> Iterator[None]:
    """One program at a time. It starts without the drafts of one that was killed."""
    with file_errors(folder):
        # Another recording has had this name.
        if not (label := folder / f"parts-{identity.encode().hex()}").exists():
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        lock = label.open("a")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for draft in list(folder.glob(".*")):
            shutil.rmtree(draft, ignore_errors=True)
        yield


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
    return info.sealed and sealed_copy(host, folder) == list(info.seals)


def sealed_copy(host: str, folder: Path) -> list[str]:
    """The seals of the copy of a host's part. Empty for one that was still being written."""
    with suppress(Error):
        headers = [read_header(path, map_file(path)) for path in _files_of(host, folder)]
        seals = [header.seal.hex() for header in headers if header and any(header.seal)]
        return seals if len(seals) == len(headers) else []
    return []


def refuse_without(hosts: Sequence[str], folder: Path) -> None:
    """A name stands for the whole. Whoever can do with less says so, by naming the folder."""
    if hosts:
        raise NotFoundError(f"{parts.missing_text(hosts)}; {folder} has the rest")


def at_hand(data_folder: Path, name: str, incomplete: bool = False) -> Path | None:
    """For when no recorder answers: the parts as they were gathered, where this host has one."""
    own, gathered = recording_folder(data_folder, name), gathered_folder(data_folder, name)
    if "/" in name or not (missing := parts_missing_in(own)):
        return None
    if all(sealed_copy(host, gathered) for host in missing):
        return gathered
    if not incomplete:
        refuse_without(missing, own)
    return own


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
