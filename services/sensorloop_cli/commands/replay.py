"""Commands that play recordings."""

from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import (
    Address,
    Detach,
    Json,
    Patterns,
)

app = typer.Typer()


@app.command()
def play(
    rec: Annotated[str, Argument(metavar="REC", help="A name, or a path under the data folder.")],
    patterns: Patterns = None,
    rate: Annotated[float, Option(help="From 0.1 to 10.")] = 1.0,
    wait_for_subscribers: Annotated[
        int, Option(min=0, metavar="N", help="Start with N of them.")
    ] = 0,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish a recording again, on time."""
    from sensorloop_cli import job_commands

    job_commands.play(address, rec, patterns or [], rate, wait_for_subscribers, detach, json)
