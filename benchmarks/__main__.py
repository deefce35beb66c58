import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.rows import Case
from sensorloop_cli.output import print_table

NAMES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/cases.py"))
# Too long to run unless they are named.
ON_REQUEST = ("memory", "large-")


def main(
    name: Annotated[str, typer.Argument(help=", ".join(NAMES))],
    case: Annotated[list[str] | None, typer.Option(help="Only this case.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Runs ours and each peer in turn. A ratio above 1 means that ours is better."""
    if name not in NAMES:
        raise typer.BadParameter(f"choose from {', '.join(NAMES)}")
    cases: dict[str, Case] = import_module(f"benchmarks.{name}.cases").CASES
    if unknown := set(case or ()) - set(cases):
        raise typer.BadParameter(f"no case {min(unknown)}; choose from {', '.join(cases)}")
    usual = [key for key in cases if not key.startswith(ON_REQUEST)]
    rows = [row for key in case or usual for row in cases[key](key)]
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    print_table(
        ["case", "unit", ">ours", ">peer", "peer", ">ratio"],
        [(r.case, r.unit, f"{r.ours:,g}", f"{r.peer:,g}", r.peer_name, r.ratio) for r in rows],
    )


if __name__ == "__main__":
    typer.run(main)
