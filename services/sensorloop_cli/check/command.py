"""`check`."""

import json
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from sensorloop.errors import ConflictError, Error, file_errors
from sensorloop.services import default_data_folder
from sensorloop_cli.bridging import own_output
from sensorloop_cli.check import cases, junit, report, table
from sensorloop_cli.check.results import Outcome
from sensorloop_cli.output import print_json, print_table, printable, progress
from sensorloop_cli.private import PrivateServices

REPORT, JUNIT, RESULTS, RUNS = "report.html", "junit.xml", "results.json", "check-runs"


def check(
    paths: Sequence[Path], options: cases.Options, out: Path | None, force: bool, as_json: bool
) -> None:
    for name in (REPORT, JUNIT, RESULTS, RUNS) if out and not force else ():
        if out and (out / name).exists():
            raise ConflictError(f"{out / name} exists already; --force overwrites it")
    # These end it as Ctrl-C does, with nothing left behind.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    folder = out or _new_folder()
    with file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".sensorloop-", dir=folder)
    with scratch, own_output(), PrivateServices() as services, progress("runs", None) as advance:
        draft, outcomes = Path(scratch.name), []
        for place, path in enumerate(paths, 1):
            keep = Path(RUNS, f"{place}-{path.stem}" if len(paths) > 1 else "")
            outcome = cases.check(
                path, services, options, out and draft / keep, lambda _: advance(1)
            )
            for run in outcome.runs:
                run.folder = run.folder and str(folder / keep / run.folder)
            outcomes.append(outcome)
        results = _results(outcomes, folder)
        with file_errors(folder):
            (draft / REPORT).write_bytes(report.html(outcomes))
            (draft / JUNIT).write_bytes(junit.junit(outcomes))
            (draft / RESULTS).write_text(json.dumps(results, indent=2))
            if (folder / RUNS).exists():
                (folder / RUNS).rename(draft / "replaced")
            for name in REPORT, JUNIT, RESULTS, RUNS:
                if (draft / name).exists():
                    (draft / name).replace(folder / name)
    if as_json:
        print_json(results)
    elif any(outcome.runs for outcome in outcomes) or len(outcomes) > 1:
        _print(outcomes, folder)
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        more = f" (and {len(failed) - 1} more cases)" if len(failed) > 1 else ""
        raise Error((failed[0].error or f"{failed[0].name}: {failed[0].cause}") + more)


def _new_folder() -> Path:
    with file_errors(checks := default_data_folder() / "checks"):
        checks.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=checks))


def _results(outcomes: Sequence[Outcome], folder: Path) -> dict[str, object]:
    return {
        "passed": all(outcome.passed for outcome in outcomes),
        "report": str(folder / REPORT),
        "junit": str(folder / JUNIT),
        "versions": report.versions(),
        "cases": [outcome.as_dict() for outcome in outcomes],
    }


def _print(outcomes: Sequence[Outcome], folder: Path) -> None:
    for outcome in outcomes:
        print(printable(f"{table.word(outcome.passed)}: {outcome.name}"))
        if outcome.runs:
            print_table(*table.rows_of(outcome))
        for line in *table.remarks(outcome), *filter(None, [outcome.error]):
            print(printable(line))
        print()
    print(printable(f"report: {folder / REPORT}"))
