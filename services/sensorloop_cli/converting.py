"""`import` and `export`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from sensorloop.channel import as_patterns, matches
from sensorloop.errors import InvalidError
from sensorloop.formats.report import Report
from sensorloop_cli.output import print_json, print_table, printable, progress

MOST_FILES_SHOWN = 3

# By option: the field of a source that it sets, and what reads its value.
_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "offset": ("offset_ns", lambda text: round(Decimal(text).scaleb(9))),
    "name": ("name", str),
    "fps": ("rate_hz", float),
    "time-column": ("time_column", str),
    "time-format": ("time_format", str),
    "raw-layout": ("raw_layout", str),
}


def import_(
    paths: Sequence[Path],
    out: Path,
    settings: Mapping[str, Sequence[str] | None],
    as_json: bool,
    **options: bool,
) -> None:
    """Each of the `settings` is VALUE for all sources, or SRC=VALUE for one."""
    from sensorloop.formats.importers.source import Source
    from sensorloop.formats.importers.walk import size_of
    from sensorloop.formats.importing import import_files

    sources = [Source(path) for path in paths]
    for option, texts in settings.items():
        field, parse = _SETTINGS[option]
        for text in sorted(texts or (), key=lambda text: "=" in text):
            whose, _, value = text.rpartition("=")
            own = [not whose or Path(whose) in (path, Path(path.name)) for path in paths]
            if not any(own):
                raise InvalidError(f"--{option} {text}: {whose} is not among the sources")
            try:
                change = {field: parse(value)}
            except (ValueError, ArithmeticError):
                raise InvalidError(f"--{option} takes a number, not {value!r}") from None
            sources = [replace(s, **change) if o else s for s, o in zip(sources, own, strict=True)]
    with progress("importing", sum(map(size_of, paths))) as advance:
        report = import_files(sources, out, progress=advance, **options)
    _show(report, as_json)


def export(rec: Path, out: Path, patterns: Sequence[str], as_json: bool, **options: Any) -> None:
    from sensorloop.formats.exporting import export
    from sensorloop.rec.recording import Recording

    with Recording(rec) as recording:
        wanted = as_patterns(patterns)
        size = sum(s.payload_bytes for s in recording.summary() if matches(s.channel.name, wanted))
        with progress("exporting", size) as advance:
            report = export(recording, out, patterns, progress=advance, **options)
    _show(report, as_json)


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report.as_dict())
        return
    files = report.files
    if len(files) > MOST_FILES_SHOWN:
        files = [f"{len(files)} files from {files[0]} to {files[-1]}"]
    print(printable(f"{', '.join(files)}: {report.samples} samples"))
    if report.channels:
        print_table(["channel", ">samples"], report.channels.items())
    for (source, what), count in report.skipped.items():
        print(printable(f"skipped{f' in {source}' * bool(source)}: {what}: {count}"))
    for note in report.notes:
        print(printable(f"note: {note}"))
