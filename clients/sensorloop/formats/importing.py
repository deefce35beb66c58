"""Other people's files into a recording."""

import os
from collections.abc import Callable, Iterable

from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.folders import check_rate
from sensorloop.formats.importers import walk
from sensorloop.formats.importers.intake import Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.report import Report
from sensorloop.formats.topics import FROM_MCAP
from sensorloop.payload import as_time
from sensorloop.rec.mapped import as_path
from sensorloop.rec.writer import Writer

AnySource = Source | str | os.PathLike[str]


def import_files(
    sources: AnySource | Iterable[AnySource],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    compress: bool = False,
    seal: bool = True,
    progress: Callable[[float], None] = lambda _: None,
) -> Report:
    """Writes one recording from files and folders, whose formats follow from content or name.

    `progress` is told each number of the sources' bytes that is done. A failure leaves no output.
    """
    several = [sources] if isinstance(sources, Source | str | os.PathLike) else sources
    given = [each if isinstance(each, Source) else Source(as_path(each)) for each in several]
    out = as_path(out)
    if out.suffix.lower() != ".rec":
        raise InvalidError(f"{out}: import writes a .rec file, which `export` can turn into others")
    refuse_to_overwrite(out, overwrite)
    for source in given:
        as_time("an offset", source.offset_ns)
        check_rate(source.rate_hz)
        with file_errors(source.path):
            source.path.stat()
    with (
        drafted(out.parent, overwrite) as scratch,
        Writer(scratch / out.name, seal, compress=compress) as writer,
    ):
        intake = Intake(writer, scratch, progress)
        for source in given:
            walk.read(source, intake)
        if intake.from_mcap:
            names = (inlet.channel.name for inlet in intake.from_mcap)
            writer.note(FROM_MCAP, {"numbered": {name: intake.is_numbered(name) for name in names}})
    intake.report.files.append(str(out))
    return intake.report
