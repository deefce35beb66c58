"""An outcome as lines for a terminal."""

from sensorloop_cli.check.results import Outcome, Run, number_text

LOG_LINES = 20


def rows_of(outcome: Outcome) -> tuple[list[str], list[list[str]]]:
    """Headers, and a row for each assertion; or for each run, where the case varies."""
    if not any(run.parameters for run in outcome.runs):
        verdicts = [verdict for run in outcome.runs for verdict in run.verdicts]
        return ["", "assertion", "found"], [[word(v.passed), v.name, v.detail] for v in verdicts]
    measured = dict.fromkeys(
        v.name for r in outcome.runs for v in r.verdicts if v.value is not None
    )
    rows = []
    for run in outcome.sorted_runs:
        values = {v.name: number_text(v.value) for v in run.verdicts if v.value is not None}
        rows.append(
            [word(run.passed), run.title, *(values.get(n, "") for n in measured), run.cause]
        )
    return ["", "run", *(f">{name}" for name in measured), "first failure"], rows


def remarks(outcome: Outcome) -> list[str]:
    """What follows the table: notes, the log of a run that has broken off, and boundaries."""
    lines = list(dict.fromkeys(note for run in outcome.runs for note in run.notes))
    if broken := next((run for run in outcome.runs if _is_broken(run)), None):
        lines += ["the end of the algorithm's log:"]
        lines += [f"  {line}" for line in broken.log.expandtabs().splitlines()[-LOG_LINES:]]
    for each in outcome.boundaries:
        lines.append(f"{outcome.name}{each.setting} {each.detail}")
    return lines


def word(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _is_broken(run: Run) -> bool:
    return bool(run.log) and not run.verdicts[0].passed
