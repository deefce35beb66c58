"""Commands that make recordings and look after them."""

from typing import Annotated

import typer
from typer import Option

from sensorloop_cli.commands.options import (
    Address,
    Detach,
    Json,
    Patterns,
    Rec,
)

app = typer.Typer()


@app.command()
def record(
    name: Annotated[str, Option(help="The recording's name.")],
    patterns: Patterns = None,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long.")] = None,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Record channels, until Ctrl-C."""
    if detach and seconds is not None:
        raise typer.BadParameter("--seconds and --detach exclude each other")
    from sensorloop_cli import job_commands

    job_commands.record(address, name, patterns or [], seconds, detach, json)


@app.command()
def info(rec: Rec, address: Address = None, json: Json = False) -> None:
    """Describe a recording."""
    from sensorloop_cli import recordings

    recordings.info(recordings.find(rec, address), json)


@app.command()
def verify(rec: Rec, address: Address = None, json: Json = False) -> None:
    """Check every byte of a recording. Exits 1 if one is wrong or missing."""
    from sensorloop_cli import recordings

    recordings.check(recordings.find(rec, address), json)
