"""The entry point of the command."""

import atexit
import gc
import os
import re
import sys
from typing import Annotated

import typer
from typer import Option

import sensorloop
from sensorloop_cli.commands import (
    batch,
    bridges,
    check,
    cluster,
    live,
    media,
    osi,
    preprocess,
    probe,
    queries,
    recorder,
    replay,
)

app = typer.Typer(
    help="Carries sensor data from driving simulators and test vehicles to algorithms.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
SERVING = cluster, live, bridges, recorder, replay
JUDGING = check, queries, probe
for group in *SERVING, *JUDGING, media, preprocess, osi, batch:
    app.add_typer(group.app)


def _summarise(group: typer.Typer) -> None:
    """A list of commands would cut each first sentence off at the end of the line."""
    for command in group.registered_commands:
        command.short_help = re.split(r"(?<=\.)\s", command.callback.__doc__ or "")[0]
    for inner in group.registered_groups:
        if inner.typer_instance:
            _summarise(inner.typer_instance)


_summarise(app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sensorloop {sensorloop.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Spares the collector's last pass over all modules, which takes 0.1 s with Numba's.
    atexit.register(gc.freeze)
    # gRPC's own log would come between the user and the one line that names the cause.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="sensorloop")
    except sensorloop.Error as error:
        from sensorloop_cli.output import printable

        sys.exit(f"error: {printable(str(error))}")
