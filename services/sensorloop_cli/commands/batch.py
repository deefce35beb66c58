"""The command that runs a pipeline over many recordings."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Json

app = typer.Typer()


@app.command()
def batch(
    pipeline: Annotated[Path, Argument(metavar="PIPELINE.yaml", help="The steps.")],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT", help="Files, folders, or patterns like '**/*.bag'.")
    ],
    out: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For all results.")],
    workers: Annotated[
        int | None, Option(min=1, max=1024, help="Local processes. Default: one a core.")
    ] = None,
    scheduler: Annotated[
        str, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers see the same files.")
    ] = "",
    force: Annotated[
        bool, Option("--force", help="Do all again, and replace what is in the way.")
    ] = False,
    json: Json = False,
) -> None:
    """Run a pipeline over many recordings, or resume it. Exits 1 if any fails."""
    from sensorloop_cli.batch.command import batch

    if workers and scheduler:
        raise typer.BadParameter("a scheduler has its own workers")
    batch(pipeline, inputs, out, workers, scheduler, force, json)
