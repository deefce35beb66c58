"""`info` and `verify`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import sensorloop
from sensorloop.bus.gathering import at_hand
from sensorloop.errors import DamagedError, NotFoundError, UnavailableError, file_errors
from sensorloop.rec.describe import describe
from sensorloop.rec.keys import load_key
from sensorloop.rec.mapped import segment_paths
from sensorloop.rec.parts import missing_text
from sensorloop.rec.recording import Recording
from sensorloop.rec.verify import verify
from sensorloop.services import default_data_folder, recording_folder
from sensorloop_cli import recording_report
from sensorloop_cli.output import print_json, printable, progress, size_text


def find(rec: str, address: str | None, fresh: bool = False, incomplete: bool = False) -> Path:
    """A path as it stands; or else a name or path in the data folder of the bus, or the default.

    The parts of a recording of several hosts are gathered there, and with `fresh` all anew.
    Unless `incomplete`, it raises when one is missing.
    """
    with file_errors(rec):
        if Path(rec).exists():
            return Path(rec)
        data = default_data_folder()
        with ExitStack() as stack:
            loop = None
            with suppress(UnavailableError, KeyError):
                connected = stack.enter_context(sensorloop.connect(address))
                loop, data = connected, Path(connected.services()["bus"].data_folder)
            if loop and (whole := loop.recordings.gather(rec, fresh, incomplete, _gathering)):
                return whole
        for path in at_hand(data, rec, incomplete) or recording_folder(data, rec), data / rec:
            if path.exists():
                return path
    raise NotFoundError(f"{rec}: no such file, and no such recording in {data}")


def _gathering(host: str, size: int) -> AbstractContextManager[Callable[[int], None]]:
    return progress(f"fetching from {host}", size)


def size_of(path: Path) -> int:
    with file_errors(path):
        return sum(file.stat().st_size for file in segment_paths(path))


def info(path: Path, key_file: Path | None, as_json: bool) -> None:
    with Recording(path, load_key(key_file) if key_file else None) as recording:
        described = describe(recording)
        problems = described.problem, missing_text(recording.missing_parts)
        described.problem = "; ".join(filter(None, problems))
        recording_report.show(described, path, as_json, recording.parts)


def check(path: Path, as_json: bool) -> None:
    with progress("verifying", size_of(path)) as advance:
        report = verify(path, advance)
    if as_json:
        print_json({"ok": not report.problems} | asdict(report))
    elif not report.problems:
        seal = "the seal is right" if report.sealed else "it has no seal"
        seal += ", and was made after a crash" * (report.sealed and report.crashed)
        print(
            printable(
                f"{path}: {report.samples} samples, {size_text(report.size)}, all sound; {seal}"
            )
        )
    elif len(report.problems) > 1:
        print(*(printable(problem.message) for problem in report.problems), sep="\n")
    if report.problems:
        more = f" (and {len(report.problems) - 1} more)" if len(report.problems) > 1 else ""
        raise DamagedError(report.problems[0].message + more)
