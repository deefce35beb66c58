"""What cases, runs and assertions have come to."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

_UNITS = {"us": (1e-3, "ms"), "ms": (1, "ms"), "s": (1, "s"), "hz": (1, "Hz"), "ppm": (1, "ppm")}
MAX_VALUE_CHARACTERS = 120


class Curve(NamedTuple):
    """Each point is a stretch of time: its middle in s, and its least and greatest value."""

    title: str
    points: list[tuple[float, float, float]]
    bounds: list[float]


class Frame(NamedTuple):
    channel: str
    second: float
    jpeg: bytes


@dataclass
class Verdict:
    name: str
    passed: bool
    detail: str
    second: float | None = None
    """Of the first failure."""
    value: float | None = None
    """A count, a score, or the longest time to a reaction."""
    curves: list[Curve] = field(default_factory=list)


@dataclass
class Run:
    parameters: dict[str, Any]
    verdicts: list[Verdict] = field(default_factory=list)
    drive: dict[str, Any] = field(default_factory=dict)
    faults: list[dict[str, Any]] = field(default_factory=list)
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    log: str = ""
    folder: str | None = None
    steps: int = 0
    seconds: float = 0.0
    frames: list[Frame] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if not verdict.passed]

    @property
    def title(self) -> str:
        return setting_text(self.parameters)

    @property
    def cause(self) -> str:
        """Of its first failure."""
        return next((f"{verdict.name}: {verdict.detail}" for verdict in self.failures), "")

    def as_dict(self) -> dict[str, Any]:
        return {"passed": self.passed} | asdict(self, dict_factory=_without_pictures)


@dataclass
class Boundary:
    """Where a search has ended. With no `fails`, it passes throughout."""

    path: str
    parameters: dict[str, Any]
    """The sweep's."""
    required: float
    passes: Run | None
    fails: Run | None
    passed: bool = False

    @property
    def setting(self) -> str:
        return f" with {setting_text(self.parameters)}" if self.parameters else ""

    @property
    def name(self) -> str:
        return f"has to pass as far as {setting_text({self.path: self.required})}{self.setting}"

    @property
    def detail(self) -> str:
        good, bad = (
            run and value_text(self.path, run.parameters[self.path])
            for run in (self.passes, self.fails)
        )
        if not self.fails:
            return f"passes at both ends, as far as {self.path} = {good}"
        if not self.passes:
            return f"fails at {self.path} = {bad} already ({self.fails.cause})"
        return f"fails from {self.path} = {bad}, and passes at {good} ({self.fails.cause})"

    def as_dict(self) -> dict[str, Any]:
        good, bad = (run and run.parameters[self.path] for run in (self.passes, self.fails))
        found = {"required": self.required, "passes_at": good, "fails_from": bad}
        return {"passed": self.passed, "path": self.path, "parameters": self.parameters} | found


@dataclass
class Outcome:
    """Of one case's file."""

    name: str
    file: str
    source: str = ""
    runs: list[Run] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)
    error: str = ""
    """Why it could not be run."""

    @property
    def passed(self) -> bool:
        judged: list[Run] | list[Boundary] = self.boundaries or self.runs
        return not self.error and all(each.passed for each in judged)

    @property
    def cause(self) -> str:
        """Of its first failure."""
        causes = [self.error, *(each.detail for each in self.boundaries if not each.passed)]
        for run in () if self.boundaries else self.runs:
            causes.append(run.cause and f"with {run.title}, " * bool(run.parameters) + run.cause)
        return next(filter(None, causes), "")

    @property
    def sorted_runs(self) -> list[Run]:
        """A search's by their values, and not as they were tried."""
        searches = [
            [run for run in self.runs if each.parameters.items() <= run.parameters.items()]
            for each in self.boundaries
        ]
        by_value = (
            sorted(runs, key=lambda run: [*run.parameters.values()][-1]) for runs in searches
        )
        return [run for runs in by_value for run in runs] or self.runs

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "file": self.file,
            "passed": self.passed,
            "error": self.error or None,
            "boundaries": [boundary.as_dict() for boundary in self.boundaries],
            "runs": [run.as_dict() for run in self.runs],
        }


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{value:.6g}"


def setting_text(parameters: dict[str, Any]) -> str:
    return ", ".join(f"{path} = {value_text(path, value)}" for path, value in parameters.items())


def value_text(path: str, value: object) -> str:
    """A number has the unit that its field's name ends in."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        factor, unit = _UNITS.get(path.rpartition("_")[2], (1, ""))
        return f"{value * factor:.12g} {unit}".strip()
    return str(value)[:MAX_VALUE_CHARACTERS]


def _without_pictures(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name not in ("curves", "frames")}
