"""`info` and `verify`."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import sensorloop
from sensorloop.errors import DamagedError, NotFoundError, UnavailableError, file_errors
from sensorloop.rec.mapped import segment_paths
from sensorloop.rec.recording import Recording
from sensorloop.rec.verify import verify
from sensorloop.services import default_data_folder, recording_folder
from sensorloop_cli.output import (
    describe,
    encoding_text,
    print_json,
    print_table,
    printable,
    progress,
    size_text,
)


def find(rec: str, address: str | None) -> Path:
    """A path as it stands; or else a name or path in the data folder of the bus, or the default."""
    with file_errors(rec):
        if Path(rec).exists():
            return Path(rec)
        data = default_data_folder()
        with suppress(UnavailableError, KeyError), sensorloop.connect(address) as loop:
            data = Path(loop.services()["bus"].data_folder)
        for path in recording_folder(data, rec), data / rec:
            if path.exists():
                return path
    raise NotFoundError(f"{rec}: no such file, and no such recording in {data}")


def info(path: Path, as_json: bool) -> None:
    with Recording(path) as recording:
        channels, segments = recording.summary(), recording.segments
        interruptions = len(recording.interruptions())
    headers = [segment.header for segment in segments if segment.header]
    since_1970 = timedelta(microseconds=headers[0].start_time_ns // 1000) if headers else None
    started = since_1970 and (datetime.fromtimestamp(0, UTC) + since_1970).isoformat(
        timespec="seconds"
    )
    samples, size = sum(c.count for c in channels), sum(segment.size for segment in segments)
    closed = all(segment.closed for segment in segments)
    sealed = closed and all(any(header.seal) for header in headers)
    if as_json:
        counts = ("count", "payload_bytes", "missed", "start_ns", "end_ns")
        print_json(
            {
                "path": str(path),
                "started": started,
                "bytes": size,
                "segments": len(segments),
                "closed": closed,
                "interruptions": interruptions,
                "seals": [header.seal.hex() for header in headers] if sealed else None,
                "samples": samples,
                "channels": [
                    describe(c.channel) | {n: getattr(c, n) for n in counts} for c in channels
                ],
            }
        )
        return
    state = "sealed" if sealed else "closed" if closed else "not closed"
    files = f" in {len(segments)} segments" if len(segments) > 1 else ""
    print(
        printable(
            f"{path}: {samples} samples, {size_text(size)}{files}, {state}, started {started}"
        )
    )
    if interruptions:
        print(f"interruptions: {interruptions}; what was lost in them is not counted as missed")
    rows = []
    for c in sorted(channels, key=lambda c: c.channel.name):
        seconds = ((c.end_ns or 0) - (c.start_ns or 0)) / 1e9
        rate = f"{(c.count - 1) / seconds:.1f}" if seconds else ""
        names = c.channel.name, encoding_text(c.channel), c.channel.clock
        rows.append((*names, c.count, c.missed, f"{seconds:.2f}", rate, size_text(c.payload_bytes)))
    print_table(
        ["channel", "encoding", "clock", ">samples", ">missed", ">seconds", ">Hz", ">payload"], rows
    )


def check(path: Path, as_json: bool) -> None:
    with file_errors(path):
        size = sum(file.stat().st_size for file in segment_paths(path))
    with progress("verifying", size) as advance:
        report = verify(path, advance)
    if as_json:
        print_json({"ok": not report.problems} | asdict(report))
    elif not report.problems:
        seal = "the seal is right" if report.sealed else "it has no seal"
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
