"""A recording into other people's files."""

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

from sensorloop.channel import as_patterns
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.encodings import PICTURES
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.folders import check_rate
from sensorloop.formats.report import Report
from sensorloop.rec.mapped import as_path
from sensorloop.rec.recording import Recording

# The endings of each format's files, and its exporter.
FORMATS = {
    "mcap": ((".mcap",), "mcap.write"),
    "ros2": ((".db3",), "ros2.write"),
    "pcap": ((".pcap",), "pcap.write"),
    "candump": ((".log",), "can_logs.write_candump"),
    "asc": ((".asc",), "can_logs.write_asc"),
    "blf": ((".blf",), "can_logs.write_blf"),
    "mdf": ((".mf4",), "mdf.write"),
    "osi": ((".osi", ".osi.xz", ".osi.gz"), "osi.write"),
    "csv": ((".csv",), "csv.write"),
    "mp4": ((".mp4",), "mp4.write"),
    "png": ((".png",), "pictures.write"),
}
_FOLDERS = ("ros2", "png")


def export(
    recording: Recording | str | os.PathLike[str],
    out: str | os.PathLike[str],
    channels: str | Iterable[str] = (),
    *,
    format: str = "",
    overwrite: bool = False,
    rate_hz: float | None = None,
    extra_topics: bool | None = None,
    overlay: str | Iterable[str] = (),
    progress: Callable[[float], None] = lambda _: None,
) -> Report:
    """Writes the channels that match, or all, in the format that `out` ends in.

    `rate_hz` is the tick of an MP4, and `overlay` the channels to draw over its frames.
    `extra_topics` are those with decoded content for viewers, in MCAP and ROS 2. `progress` is told
    each number of payload bytes that is done. A failure leaves no output.
    """
    if not isinstance(recording, Recording):
        recording = Recording(recording)
    out, patterns = as_path(out), as_patterns([channels])
    check_rate(rate_hz)
    drawn = as_patterns([overlay]) if overlay else []
    outflow = Outflow(recording, patterns, progress, rate_hz, extra_topics, drawn)
    for pattern in patterns:
        if pattern != "*" and not recording.select(pattern).spans:
            has = ", ".join(recording.channels)
            raise NotFoundError(f"{recording.path} has no channel {pattern}; it has {has:.400}")
    format, is_folder = _format(out, format.lower(), outflow)
    if drawn and format != "mp4":
        raise InvalidError(f"an overlay is for MP4, not {format}")
    if not is_folder and format != "png":
        refuse_to_overwrite(out, overwrite)
    module, function = FORMATS[format][1].split(".")
    write = getattr(import_module(f"sensorloop.formats.exporters.{module}"), function)
    folder, name = (
        (out, out.resolve().name.replace(".", "_")) if is_folder else (out.parent, out.name)
    )
    with drafted(folder, overwrite) as scratch, file_errors(out):
        write(outflow, scratch / name)
        files = sorted(path.name for path in scratch.iterdir() if path.is_file())
    outflow.report.files += [str(folder / name) for name in files]
    outflow.report.channels.update(dict.fromkeys(outflow.totals, 0))
    return outflow.report


def _format(out: Path, given: str, outflow: Outflow) -> tuple[str, bool]:
    """Its name, and whether `out` is a folder."""
    if given and given not in FORMATS:
        raise InvalidError(f"unknown format {given!r}; choose from {', '.join(FORMATS)}")
    named = [name for name, (ends, _) in FORMATS.items() if out.name.lower().endswith(ends)]
    if given:
        return given, given in _FOLDERS and (out.is_dir() or given not in named)
    if named and not out.is_dir():
        return named[0], False
    if out.suffix and not out.is_dir():
        endings = ", ".join(ends[0] for ends, _ in FORMATS.values())
        raise InvalidError(f"{out}: export writes {endings}, or a folder")
    encodings = {channel.encoding for channel in outflow.channels}
    is_bag = encodings & {"cdr", "ros1"} and not encodings & set(PICTURES)
    return "ros2" if is_bag else "png", True
