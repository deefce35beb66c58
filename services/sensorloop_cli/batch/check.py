"""The step that tests an algorithm against a recording."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, JsonValue

from sensorloop.errors import Error
from sensorloop_cli.batch.sources import with_imports
from sensorloop_cli.batch.step import File, Outcome, Step, Work

if TYPE_CHECKING:
    from sensorloop_cli.check.cases import Options
    from sensorloop_cli.private import PrivateServices


class Keeper:
    """Services take longer to start than a short case to run, so a worker of our own keeps them."""

    def __init__(self) -> None:
        self.stack: ExitStack | None = None
        """Set by a worker that has one thread, and closes it at its end."""
        self._kept: PrivateServices | None = None

    @contextmanager
    def services(self) -> Iterator["PrivateServices"]:
        from sensorloop_cli.private import PrivateServices

        if self.stack:
            self._kept = self._kept or self.stack.enter_context(PrivateServices())
            yield self._kept
        else:
            with PrivateServices() as services:
                yield services


KEEPER = Keeper()


class Check(Step):
    kind: ClassVar[str] = "check"
    short: ClassVar[str] = "case"

    case: File
    set: dict[str, JsonValue] = Field(default_factory=dict)
    keep: bool = False

    def default_name(self) -> str:
        return self.case.stem.lstrip(".")

    def prepare(self) -> Iterable[Path]:
        """The files that any word of the case names: its program, scores, models and so on."""
        from sensorloop_cli.check.cases import CaseFile

        file = CaseFile(self.case, self._options(Path("any.rec")))
        words = {word for point in file.grid for word in _words(dict(file.case(point)))}
        names = words | {word.partition(":")[0] for word in words}
        names |= {word.partition("=")[2] for word in words}
        return with_imports(filter(os.path.isfile, (self.case.parent / name for name in names)))

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.check import cases, command, junit, report

        keep = work.out / command.RUNS if self.keep else None
        with KEEPER.services() as services:
            outcome = cases.check(self.case, services, self._options(work.input), keep)
        if outcome.error and not outcome.runs:
            raise Error(outcome.error)
        (work.out / command.REPORT).write_bytes(report.html([outcome]))
        (work.out / command.JUNIT).write_bytes(junit.junit([outcome]))
        values: dict[str, object] = {"passed": outcome.passed}
        for boundary in outcome.boundaries:
            values[f"fails_from{boundary.setting}"] = boundary.as_dict()["fails_from"]
        product = None
        if len(outcome.runs) == 1:
            verdicts = outcome.runs[0].verdicts
            values |= {each.name: each.value for each in verdicts if each.value is not None}
            product = keep and next(keep.glob("*/run.rec"), None)
        failure = "" if outcome.passed else outcome.cause
        return Outcome(values, product, failure, outcome.as_dict())

    def _options(self, recording: Path) -> "Options":
        from sensorloop_cli.check.cases import Options

        return Options({**self.set, "recording.path": str(recording)})


def _words(value: object) -> Iterator[str]:
    """All text within a case's models and protobuf messages."""
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import Message
    from pydantic import BaseModel

    if isinstance(value, Message | BaseModel):
        value = MessageToDict(value) if isinstance(value, Message) else dict(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
