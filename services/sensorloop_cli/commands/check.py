"""The command that tests an algorithm against a drive."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Force, Json, KeyFile

app = typer.Typer()


@app.command()
def check(
    cases: Annotated[list[Path], Argument(metavar="CASE.yaml", help="One case or several.")],
    settings: Annotated[
        list[str] | None, Option("--set", metavar="PATH=VALUE", help="Changes a field of the case.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="PATH=VALUES", help="Runs each of A,B,C or FROM:TO:STEP. Can be repeated."),
    ] = None,
    search: Annotated[
        str | None,
        Option(metavar="PATH=FROM:TO[:STEP]", help="Finds the value from which it fails."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="For the reports, and each run's recording."),
    ] = None,
    key_file: KeyFile = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Test an algorithm against a recording or a simulator. Exits 1 on a failure."""
    from sensorloop_cli.check import command
    from sensorloop_cli.check.cases import Options

    searched = _assignments("--search", [search] if search else [])
    if not all(":" in text for text in searched.values()):
        raise typer.BadParameter("--search takes PATH=FROM:TO or PATH=FROM:TO:STEP")
    options = Options(
        {path: _value(text) for path, text in _assignments("--set", settings).items()},
        {path: _values(text) for path, text in _assignments("--sweep", sweep).items()},
        {path: _range(text) for path, text in searched.items()},
    )
    command.check(cases, options, output, force, json)


def _assignments(option: str, given: list[str] | None) -> dict[str, str]:
    parts = [word.partition("=") for word in given or ()]
    if not all(path and sign for path, sign, _ in parts):
        raise typer.BadParameter(f"{option} takes a path, = and a value: faults.0.delay_us=50000")
    return {path.strip(): text for path, _, text in parts}


def _value(text: str) -> Any:
    from sensorloop.errors import InvalidError
    from sensorloop_runtime.config import yaml_value

    try:
        return yaml_value(os.fsencode(text), f"{text!r:.200} is no YAML value")
    except InvalidError as error:
        raise typer.BadParameter(str(error)) from None


def _values(text: str) -> Any:
    return _range(text) if ":" in text and not {*text} & {*",{"} else _value(f"[{text}]")


def _range(text: str) -> dict[str, str]:
    return dict(zip(("from", "to", "step"), text.split(":", 2), strict=False))
