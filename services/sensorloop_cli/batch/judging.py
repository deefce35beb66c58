"""The steps that look at a recording, and say whether it passes."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from sensorloop.errors import DamagedError, InvalidError
from sensorloop.schema import Words
from sensorloop_cli.batch.step import SOURCE, Outcome, Step, Work


class Verify(Step):
    kind: ClassVar[str] = "verify"

    def run(self, work: Work) -> Outcome:
        from sensorloop.rec.verify import verify

        report = verify(work.input)
        # No later step could trust it.
        if report.problems:
            raise DamagedError(report.problems[0].message)
        return Outcome({"samples": report.samples, "sealed": report.sealed})


class Probe(Step):
    kind: ClassVar[str] = "probe"

    channel: Words = ()
    ignore: Words = ()
    max_latency_ms: float = Field(default=100, ge=0, le=1e9)
    max_drift_ppm: float = Field(default=10, ge=0)
    need_exposure: bool = False
    decode: bool = True

    def prepare(self) -> Iterable[Path]:
        from sensorloop.probe import KINDS

        if unknown := set(self.ignore).difference(KINDS):
            raise InvalidError(f"there is no kind {min(unknown)!r}; there are {', '.join(KINDS)}")
        return ()

    def run(self, work: Work) -> Outcome:
        from sensorloop.probe import Limits
        from sensorloop_cli import probe

        limits = Limits(round(self.max_latency_ms * 1e6), self.max_drift_ppm, self.need_exposure)
        traces = probe.recorded(work.input, self.channel, self.decode)
        report = probe.examine(traces, self.channel, limits, self.ignore)
        values = {"findings": len(report.findings)}
        return Outcome(values, failure=probe.objection(report), report=report.as_dict())


class Find(Step):
    kind: ClassVar[str] = "find"
    short: ClassVar[str] = "expression"

    expression: str
    merge: float = Field(default=0, ge=0, le=1e9)
    min_duration: float = Field(default=0, ge=0, le=1e9)

    def prepare(self) -> Iterable[Path]:
        from sensorloop.query import Expression

        Expression(self.expression)
        return ()

    def run(self, work: Work) -> Outcome:
        from sensorloop.query import events
        from sensorloop.rec.recording import Recording

        merge_ns, least_ns = round(self.merge * 1e9), round(self.min_duration * 1e9)
        with Recording(work.input) as recording:
            found = events(recording, self.expression, merge_ns=merge_ns, min_duration_ns=least_ns)
            report = [event._asdict() for event in found]
        return Outcome({"events": len(report)}, report={"events": report})


class Diff(Step):
    kind: ClassVar[str] = "diff"
    short: ClassVar[str] = "against"

    against: str = SOURCE
    channel: Words = ()
    time_tolerance_ms: float = Field(default=0, ge=0, le=1e12)
    tolerance: float | dict[str, float] = 0
    relative_tolerance: float = Field(default=0, ge=0)
    ignore: Words = ()
    min_psnr: float | None = Field(default=None, ge=0)
    common: bool = False

    def references(self) -> Iterable[str]:
        return [self.against]

    def run(self, work: Work) -> Outcome:
        from sensorloop.query import diff

        if (before := work.products[self.against]) == work.input:
            raise InvalidError(f"it would compare {before} with itself")
        same = {"tolerance", "relative_tolerance", "ignore", "min_psnr", "common"}
        options = self.model_dump(include=same)
        options["time_tolerance_ns"] = self.time_tolerance_ms * 1e6
        result = diff(before, work.input, self.channel, **options)
        values = {"channels": sum(bool(channel.first) for channel in result.channels)}
        return Outcome(values, failure=str(result.first or ""), report=result.as_dict())
