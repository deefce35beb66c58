"""The commands that search and compare recordings."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Bound, Channels, Force, Json, KeyFile, Rec

app = typer.Typer()


# An expression may well begin with a minus.
@app.command(context_settings={"ignore_unknown_options": True})
def find(
    rec: Rec,
    expression: Annotated[str, Argument(metavar="EXPR", help="Such as 'imu.accel.x < -4'.")],
    start: Bound = None,
    end: Bound = None,
    merge: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Join events that are less far apart.")
    ] = 0,
    min_duration: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Leave out shorter events.")
    ] = 0,
    limit: Annotated[
        int | None, Option(min=1, max=10**12, help="Stop after so many events.")
    ] = None,
    mark: Annotated[str | None, Option(metavar="NAME", help="Set a mark at each event.")] = None,
    out: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.rec", help="A copy that gets the marks.")
    ] = None,
    clips: Annotated[Path | None, Option(metavar="DIR", help="Cut a clip around each.")] = None,
    before: Annotated[float, Option(min=0, metavar="SECONDS", help="Of a clip.")] = 5,
    after: Annotated[float, Option(min=0, metavar="SECONDS", help="Of a clip.")] = 2,
    channels: Annotated[
        list[str] | None,
        Option("--channel", metavar="PATTERN", help="Of the clips or the copy. Default: all."),
    ] = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """List the spans of time in which an expression is true, mark them, or cut them out."""
    if out and mark is None:
        raise typer.BadParameter("-o goes with --mark")
    if channels and not (out or clips):
        raise typer.BadParameter("--channel goes with --clips or -o")
    from sensorloop_cli import finding, recordings, rewriting

    window = rewriting.Window(start, end, None, None, None)
    search = finding.Search(expression, window, merge, min_duration, limit)
    keeping = finding.Keeping(mark, out, clips, before, after, channels or [], force)
    finding.find(recordings.find(rec, address), search, keeping, key_file, json)


@app.command()
def diff(
    a: Annotated[str, Argument(metavar="A", help="A file, a folder or a name: the reference.")],
    b: Annotated[str, Argument(metavar="B", help="What is compared with it.")],
    channels: Channels = None,
    common: Annotated[bool, Option("--common", help="Only channels that both have.")] = False,
    time_tolerance_ms: Annotated[
        float, Option(min=0, help="How far apart two samples of a pair may be.")
    ] = 0,
    shift_ms: Annotated[float, Option(help="How much later B's times are meant to be.")] = 0,
    align: Annotated[bool, Option("--align", help="Shift B so that both begin together.")] = False,
    tolerance: Annotated[
        list[str] | None,
        Option(metavar="[FIELD=]NUMBER", help="How far values may differ. Can be repeated."),
    ] = None,
    relative_tolerance: Annotated[float, Option(min=0, help="And by this part of A's.")] = 0,
    min_psnr: Annotated[
        float | None, Option(min=0, metavar="DB", help="For pictures, in place of each pixel.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Channels or fields. Can be repeated.")
    ] = None,
    key_file: KeyFile = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Compare two recordings, and name the first divergence. Exits 1 on a difference."""
    if align and shift_ms:
        raise typer.BadParameter("--align and --shift-ms exclude each other")
    from sensorloop_cli import comparing, recordings

    options = {
        "channels": channels or (),
        "common": common,
        "time_tolerance_ns": time_tolerance_ms * 1e6,
        "shift_ns": None if align else shift_ms * 1e6,
        "tolerance": comparing.tolerances_in(tolerance or ()),
        "relative_tolerance": relative_tolerance,
        "min_psnr": min_psnr,
        "ignore": ignore or (),
    }
    paths = [recordings.find(rec, address) for rec in (a, b)]
    if not comparing.compare(paths, options, key_file, json):
        raise typer.Exit(1)
