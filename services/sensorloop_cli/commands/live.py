"""Commands that show live channels, and that capture sensors."""

from typing import Annotated

import typer
from typer import Option

from sensorloop_cli.commands.options import Address, Json, Patterns

app = typer.Typer()


@app.command()
def echo(
    patterns: Patterns = None,
    count: Annotated[int | None, Option("--count", "-n", min=1, help="Stop after so many.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Print the newest samples. It never holds a publisher back."""
    from sensorloop_cli import echo

    echo.echo(address, patterns or [], count, json)
