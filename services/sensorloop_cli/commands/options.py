"""The options and arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from sensorloop.services import ADDRESS_VARIABLE, BUS_PORT


def _use_key(command: Context, path: Path | None) -> Path | None:
    """Each recording that the command opens looks for its key there."""
    if path:
        from sensorloop.rec.keys import KEY_FILE_VARIABLE

        before = os.environ.get(KEY_FILE_VARIABLE, "")
        command.call_on_close(lambda: os.environ.update({KEY_FILE_VARIABLE: before}))
        os.environ[KEY_FILE_VARIABLE] = str(path)
    return path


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
Patterns = Annotated[list[str] | None, Argument(metavar="PATTERN", help="Channels. Default: all.")]
Channels = Annotated[
    list[str] | None, Option("--channel", metavar="PATTERN", help="Can be repeated. Default: all.")
]
Bound = Annotated[float | None, Option(metavar="SECONDS", help="From the first sample.")]
Rec = Annotated[
    str, Argument(metavar="REC", help="A file, a folder of segments, or a recording's name.")
]
KeyFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        callback=_use_key,
        help="For an encrypted recording. Default: $SENSORLOOP_KEY_FILE, or $SENSORLOOP_KEY.",
    ),
]
Force = Annotated[bool, Option("--force", help="Overwrite files that exist.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and leave the job running.")]
AllHosts = Annotated[bool, Option("--all-hosts", help="Of every host that shares the Redis.")]


def is_meant_itself(group: Context) -> bool:
    """False when one of its commands follows, which would never see the group's options."""
    if group.invoked_subcommand and any(group.params.values()):
        raise BadParameter(f"put the options after `{group.invoked_subcommand}`")
    return not group.invoked_subcommand


def pairs(words: list[str] | None, form: str) -> dict[str, str]:
    """`form` is like KEY=VALUE. The word is not quoted, since it may hold a password."""
    if any("=" not in word for word in words or ()):
        raise BadParameter(f"write each as {form}")
    return dict(word.split("=", 1) for word in words or ())
