"""The options and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from sensorloop.services import ADDRESS_VARIABLE, BUS_PORT

Address = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT", help=f"The bus. Default: ${ADDRESS_VARIABLE}, or localhost:{BUS_PORT}."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A YAML file of settings and jobs.")]
Port = Annotated[int | None, Option(help=f"The bus's port. Default: {BUS_PORT}.")]
Data = Annotated[Path | None, Option(metavar="DIR", help="The folder for recordings and jobs.")]
Patterns = Annotated[
    list[str] | None, Argument(metavar="[PATTERN]...", help="Channels. Default: all.")
]
Rec = Annotated[
    str, Argument(metavar="REC", help="A file, a folder of segments, or a recording's name.")
]
Force = Annotated[bool, Option("--force", help="Overwrite files that exist.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and leave the job running.")]
AllHosts = Annotated[bool, Option("--all-hosts", help="Of every host that shares the Redis.")]


def is_meant_itself(group: Context) -> bool:
    """False when one of its commands follows, which would never see the group's options."""
    if group.invoked_subcommand and any(group.params.values()):
        raise BadParameter(f"put the options after `{group.invoked_subcommand}`")
    return not group.invoked_subcommand
