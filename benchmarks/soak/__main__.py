import re
import shutil
import sys
import tempfile
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks.soak.gauges import ALLOWANCES
from benchmarks.soak.run import Outcome, settings_for, soak
from benchmarks.soak.vehicle import Load
from sensorloop import Error
from sensorloop.errors import file_errors
from sensorloop_cli.output import print_json, print_table, progress
from sensorloop_cli.signals import stop_signal
from sensorloop_runtime.config import Settings

UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
MOST_SECONDS = 72 * 3600
# Without a terminal, a line at every so many rounds.
NOTED_ROUNDS = 30


def main(
    length: Annotated[str, typer.Argument(help="Such as 90s, 30m or 72h.")] = "30m",
    cameras: Annotated[int, Option(min=1, max=32)] = Load.cameras,
    size: Annotated[str, Option(help="Of each camera.")] = f"{Load.width}x{Load.height}",
    fps: Annotated[int, Option(min=1, max=240)] = Load.fps,
    raw_cameras: Annotated[int, Option(min=0, help="Also recorded unencoded.")] = Load.raw_cameras,
    lidar_points: Annotated[int, Option(min=1, max=4_000_000)] = Load.lidar_points,
    can_hz: Annotated[int, Option(min=1, max=100_000)] = Load.can_hz,
    seed: Annotated[int, Option(min=0, help="Of the payloads and the visitors.")] = Load.seed,
    config: Annotated[Path | None, Option(help="Settings, and further jobs.")] = None,
    out: Annotated[Path | None, Option(help="A folder to work in, which is kept.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Runs a vehicle's load through private services. Exits 1 for a leak or a loss."""
    seconds = seconds_of(length)
    sides = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", size.lower())
    if not sides or int(sides[1]) < 160 or int(sides[2]) < 120:
        raise typer.BadParameter(f"the size is WIDTHxHEIGHT, at least 160x120, not {size!r}")
    load = Load(seed, cameras, int(sides[1]), int(sides[2]), fps, raw_cameras, lidar_points, can_hz)
    # /tmp is often in memory.
    folder = (out or Path(tempfile.mkdtemp(prefix="sensorloop-soak-", dir="/var/tmp"))).absolute()
    keep = bool(out)
    try:
        with file_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        if any((folder / name).exists() for name in ("rounds.jsonl", "data/recordings")):
            raise Error(f"{folder} holds an earlier run, or recordings; name another")
        outcome = _run(settings_for(folder / "data", config), load, seconds)
        keep |= bool(outcome.failures)
    except Error as error:
        sys.exit(f"error: {error}")
    finally:
        if not keep:
            shutil.rmtree(folder)
    if as_json:
        trends = [trend._asdict() for trend in outcome.trends]
        print_json(vars(outcome) | {"trends": trends, "load": asdict(load)})
    else:
        _print(outcome)
    if outcome.failures:
        sys.exit(f"error: {'; '.join(outcome.failures)} (the run's files are in {folder})")


def seconds_of(length: str) -> float:
    given = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smh]?)", length.strip().lower())
    if not (given and 0 < (seconds := float(given[1]) * UNITS[given[2]]) <= MOST_SECONDS):
        raise typer.BadParameter(f"the length is such as 90s or 30m, up to 72h, not {length!r}")
    return seconds


def _run(settings: Settings, load: Load, seconds: float) -> Outcome:
    shown = 0.0
    with progress("soak", seconds) as advance:

        def on_round(outcome: Outcome) -> None:
            nonlocal shown
            advance(outcome.seconds - shown)
            shown = outcome.seconds
            if not (sys.stderr.isatty() or outcome.rounds % NOTED_ROUNDS):
                print(f"{timedelta(seconds=round(shown))}: no loss so far", file=sys.stderr)

        return soak(settings, load, seconds, stop_signal(), on_round)


def _print(outcome: Outcome) -> None:
    if outcome.channels:
        print_table(
            ["channel", ">sent", ">witness", ">recorded", ">laggard lost", ">visitors lost"],
            [(name, *counts.values()) for name, counts in outcome.channels.items()],
        )
        print()
    if outcome.trends:
        kinds = list(ALLOWANCES)
        cells: dict[str, dict[str, str]] = {}
        for t in outcome.trends:
            change = f"{t.before:.0f} to {t.after:.0f}"
            cells.setdefault(t.owner, {})[t.what] = change + " (grows)" * t.grows
        print_table(
            ["", ">cores", *(f">{kind}" for kind in kinds)],
            [
                (owner, outcome.cores.get(owner, ""), *(row.get(kind, "") for kind in kinds))
                for owner, row in cells.items()
            ],
        )
        print(f"\nCPU: {sum(outcome.cores.values()):.2f} cores, without the visitors'")
        print(
            "disk: {written_mb:,.0f} MB at {mean_mb_s:.1f} MB/s, and {slowest_round_mb_s:.1f} in "
            "the slowest round; at most {most_unsealed_mb:.0f} MB unsealed".format(**outcome.disk)
        )
    fates = ", ".join(f"{count} {fate}" for fate, count in sorted(outcome.visitors.items()))
    print(f"visitors: {fates or 'none'}")
    verdict = "FAILED" if outcome.failures else "passed"
    print(f"{verdict} after {timedelta(seconds=round(outcome.seconds))}, {outcome.rounds} rounds")


if __name__ == "__main__":
    typer.run(main)
