"""What a case asserts of the channels, and how each sort is judged."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator

from sensorloop.batch import Ints
from sensorloop.errors import Error, InvalidError
from sensorloop.query import Expression, Values
from sensorloop.query.operations import truth
from sensorloop.query.spans import spans
from sensorloop.schema import Model, lower
from sensorloop_cli.check import curves
from sensorloop_cli.check.evidence import Evidence
from sensorloop_cli.check.results import Curve, Verdict, number_text
from sensorloop_cli.check.scenario import Duration, Second
from sensorloop_replay.timeline import Timeline, after


def _parsed(text: str) -> str:
    try:
        return Expression(text).text
    except Error as error:
        raise ValueError(str(error)) from None


# For so long from a drive's start, an `always` waits for its channels' first samples.
WARM_UP_NS = 10**9

Formula = Annotated[str, AfterValidator(_parsed)]


class Assertion(Model):
    name: str = ""
    start_s: Second | None = None
    end_s: Second | None = None
    delivered: bool = False

    @property
    @abstractmethod
    def statement(self) -> str:
        """Its name, if it has no other."""

    @property
    def formulas(self) -> list[str]:
        return []

    @property
    def channels(self) -> list[str]:
        """All that it reads by name."""
        return [name for formula in self.formulas for name in Expression(formula).names]

    def prepare(self, folder: Path) -> None:
        """Raises what would otherwise show only after the run."""

    def judge(self, evidence: Evidence, folder: Path) -> Verdict:
        """What keeps it from being judged, such as a channel that never came, is a failure."""
        try:
            evidence.refuse_doubtful(self.channels)
            verdict = self._judge(evidence, folder)
            verdict.curves = [c for text in self.formulas for c in self._curves(evidence, text)]
        except Error as error:
            verdict = Verdict("", False, str(error))
        verdict.name = self.name or self.statement
        return verdict

    @abstractmethod
    def _judge(self, evidence: Evidence, folder: Path) -> Verdict: ...

    def _window(self, evidence: Evidence) -> tuple[int | None, int | None]:
        axis = evidence.drive.axis
        start_ns, end_ns = (
            None if second is None else after(axis.zero_ns, second, "a second")
            for second in (self.start_s, self.end_s)
        )
        first_ns = evidence.drive.start_ns
        last_ns = min(axis.last_ns, evidence.drive.end_ns or axis.last_ns)
        if (start_ns is not None and start_ns > last_ns) or (
            end_ns is not None and end_ns <= first_ns
        ):
            played = f"{axis.seconds(first_ns):.3f} to {axis.seconds(last_ns):.3f} s"
            raise InvalidError(f"its window lies outside the drive, which goes from {played}")
        return start_ns, end_ns

    def _values(self, evidence: Evidence, formula: str, whole: bool = False) -> Iterator[Values]:
        expression = Expression(formula)
        view = evidence.as_happened(expression.names, self.delivered)
        start_ns, end_ns = (None, None) if whole else self._window(evidence)
        if any(map(evidence.looks_back, expression.names)):
            first_ns = evidence.drive.start_ns
            start_ns = first_ns if start_ns is None else max(start_ns, first_ns)
        return expression.over(view, start_ns, end_ns)

    def _curves(self, evidence: Evidence, formula: str) -> list[Curve]:
        bounds: dict[str, list[float]] = {}
        for term, bound in Expression(formula).terms()[: curves.MOST_TERMS]:
            bounds.setdefault(term.text, []).extend([] if bound is None else [bound])
        return [
            curves.traced(text, self._values(evidence, text, whole=True), evidence.drive, limits)
            for text, limits in (bounds or {formula: []}).items()
        ]

    @pydantic.model_validator(mode="after")
    def _rising(self) -> Self:
        if self.start_s is not None and self.end_s is not None and self.start_s >= self.end_s:
            raise ValueError("start_s has to be before end_s")
        return self


class Bounded(Assertion):
    min: float | None = None
    max: float | None = None
    equals: float | None = None

    @property
    def bounds(self) -> str:
        words = {"at least": self.min, "at most": self.max, "exactly": self.equals}
        return " and ".join(f"{word} {n:.12g}" for word, n in words.items() if n is not None)

    def _bounded(self, value: float, what: str = "") -> Verdict:
        low, high = (
            -math.inf if self.min is None else self.min,
            math.inf if self.max is None else self.max,
        )
        passed = low <= value <= high and self.equals in (None, value)
        detail = f"{number_text(value)} {what}".strip() + (
            "" if passed else f"; it has to be {self.bounds}"
        )
        return Verdict("", passed, detail, value=value if math.isfinite(value) else None)

    @pydantic.model_validator(mode="after")
    def _has_bounds(self) -> Self:
        if not self.bounds:
            raise ValueError("it needs min, max or equals")
        return self


class Always(Assertion):
    always: Formula

    @property
    def statement(self) -> str:
        return f"always {self.always}"

    @property
    def formulas(self) -> list[str]:
        return [self.always]

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        return _exceptions(self._values(evidence, self.always), False, evidence)


class Never(Assertion):
    never: Formula

    @property
    def statement(self) -> str:
        return f"never {self.never}"

    @property
    def formulas(self) -> list[str]:
        return [self.never]

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        return _exceptions(self._values(evidence, self.never), True, evidence)


class Count(Bounded):
    count: Formula
    of: Annotated[Literal["samples", "events"], BeforeValidator(lower)] = "samples"

    @property
    def statement(self) -> str:
        return f"{self.bounds} {self.of} of {self.count}"

    @property
    def formulas(self) -> list[str]:
        return [self.count]

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        chunks = self._values(evidence, self.count)
        if self.of == "events":
            return self._bounded(sum(1 for _ in spans(chunks)))
        return self._bounded(sum(int(truth(c.values).sum()) for c in chunks))


class Within(Assertion):
    expect: Formula
    within_s: Duration
    after: Formula | None = None
    mark: str | None = None
    early_s: Duration = 0

    @property
    def statement(self) -> str:
        return (
            f"{self.expect} within {self.within_s:g} s of {self.after or f'the mark {self.mark}'}"
        )

    @property
    def formulas(self) -> list[str]:
        return [self.after, self.expect] if self.after else [self.expect]

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        axis, events = evidence.drive.axis, self._events(evidence)
        if not len(events):
            return Verdict("", False, "the event never happens")
        earliest = events - round(self.early_s * 1e9)
        # For each event, the first true sample from then on.
        waits, answered = np.full(len(events), np.inf), 0
        for chunk in self._values(evidence, self.expect, whole=True):
            if len(times := chunk.times_ns[truth(chunk.values)]):
                some = slice(answered, answered := int(earliest.searchsorted(times[-1], "right")))
                waits[some] = times[times.searchsorted(earliest[some])] - events[some]
        worst = float(waits.max()) / 1e9
        value = worst if math.isfinite(worst) else None
        if not len(late := np.flatnonzero(waits > round(self.within_s * 1e9))):
            many = f" at worst, of {len(events)} events" if len(events) > 1 else ""
            return Verdict("", True, f"{_after_text(worst)} the event{many}", value=value)
        second, wait = axis.seconds(events.item(late[0])), waits.item(late[0]) / 1e9
        came = f"it came {_after_text(wait)}" if wait < math.inf else "it never came after"
        many = f"; {len(late)} of {len(events)} events fail" if len(events) > 1 else ""
        return Verdict("", False, f"{came} the event at {second:.3f} s{many}", second, value)

    def _events(self, evidence: Evidence) -> Ints:
        if self.after:
            return np.array(
                [e.start_ns for e in spans(self._values(evidence, self.after))], np.int64
            )
        if not isinstance(timeline := evidence.drive.axis, Timeline):
            raise InvalidError("a simulator has no marks")
        times = np.array([time_ns for time_ns, _ in timeline.marks(self.mark or "")], np.int64)
        for start_ns, end_ns in self._window(evidence), (timeline.start_ns, timeline.end_ns):
            times = times if start_ns is None else times[times >= start_ns]
            times = times if end_ns is None else times[times < end_ns]
        return times

    @pydantic.model_validator(mode="after")
    def _has_event(self) -> Self:
        if (self.after is None) == (self.mark is None):
            raise ValueError("it needs either after or mark")
        return self


def _exceptions(chunks: Iterable[Values], wrong: bool, evidence: Evidence) -> Verdict:
    """Silence keeps a `never`, and proves no `always`."""
    judged = found = 0
    first_ns, is_missing, warm_ns = None, False, evidence.drive.start_ns + WARM_UP_NS
    for times, values, known in chunks:
        bad = truth(values) if wrong else ~truth(values) & (known | (times >= warm_ns))
        judged, found = judged + int(np.count_nonzero(known | bad)), found + int(bad.sum())
        if first_ns is None and found:
            first_ns, is_missing = times.item(row := int(bad.argmax())), not known[row]
    if not (judged or wrong):
        return Verdict("", False, "no sample has had all that it reads")
    if first_ns is None:
        return Verdict("", True, f"holds in {judged:,} samples")
    second = evidence.drive.axis.seconds(first_ns)
    detail = f"broken at {second:.3f} s, in {found:,} of {judged:,} samples"
    return Verdict("", False, detail + ": a value is missing; see has()" * is_missing, second)


def _after_text(seconds: float) -> str:
    return f"{abs(seconds):.3f} s {'before' if seconds < 0 else 'after'}"
