"""There is no peer: each row stands beside the five seconds that are promised."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.recovery import trial
from benchmarks.rows import Case, Row, against_best

PROMISED_SECONDS = 5.0


def kill(case: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        outcomes = trial.run(Path(folder))
    for victim, (seconds, missed) in outcomes.items():
        name = f"{case}-{victim} ({missed} samples in gaps)"
        yield against_best(name, "s", seconds, {"the limit": PROMISED_SECONDS})


CASES: dict[str, Case] = {"kill": kill}
