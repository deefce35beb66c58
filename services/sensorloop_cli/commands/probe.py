"""The command that says whether timing can be trusted."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Channels, Force, Json, KeyFile

LIVE_SECONDS = 10.0

app = typer.Typer()


@app.command()
def probe(
    rec: Annotated[
        str | None, Argument(metavar="REC", help="A file, a folder or a name. Default: the bus.")
    ] = None,
    channels: Channels = None,
    seconds: Annotated[
        float | None, Option(min=0, max=86_400, help=f"On the bus. Default: {LIVE_SECONDS:g}.")
    ] = None,
    timeline: Annotated[Path | None, Option(metavar="FILE.png", help="Draw it.")] = None,
    ignore: Annotated[list[str] | None, Option(metavar="KIND", help="Can be repeated.")] = None,
    max_latency_ms: Annotated[
        float, Option(min=0, max=1e9, help="Beside other channels, beyond the exposure.")
    ] = 100,
    max_drift_ppm: Annotated[float, Option(min=0, help="Beside other channels, or the host.")] = 10,
    need_exposure: Annotated[bool, Option("--need-exposure", help="Of every camera.")] = False,
    decode: Annotated[bool, Option(help="Without it, frozen video and tears do not show.")] = True,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Say whether the timing of sensors can be trusted. Exits 1 on a finding."""
    from sensorloop.probe import KINDS, Limits
    from sensorloop_cli import probe, recordings

    ignored = [kind.strip().lower() for word in ignore or () for kind in word.split(",")]
    if unknown := set(ignored).difference(KINDS):
        raise typer.BadParameter(f"there is no kind {min(unknown)!r}; there are {', '.join(KINDS)}")
    if rec and seconds is not None:
        raise typer.BadParameter("--seconds is for live channels")
    if not (max_latency_ms >= 0 and max_drift_ppm >= 0):
        raise typer.BadParameter("a limit is a number")
    probe.check_timeline(timeline, force)
    patterns = channels or []
    if rec:
        traces = probe.recorded(recordings.find(rec, address), patterns, decode)
    else:
        traces = probe.live(address, patterns, LIVE_SECONDS if seconds is None else seconds, decode)
    limits = Limits(round(max_latency_ms * 1e6), max_drift_ppm, need_exposure)
    probe.conclude(traces, patterns, limits, ignored, timeline, force, json)
