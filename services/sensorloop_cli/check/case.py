"""A case's file."""

import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from sensorloop.channel import as_patterns
from sensorloop.job import as_job, parse, service_of
from sensorloop.schema import Model, Words, listed, plain_key
from sensorloop.services import SERVICES
from sensorloop.v1.job_pb2 import Job
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_cli.check.assertions import Always, Assertion, Count, Never, Within
from sensorloop_cli.check.scenario import Recorded, Simulated
from sensorloop_cli.check.scores import score_of

MAX_ASSERTIONS = 256
_SORTS: dict[str, type[Assertion]] = {
    "always": Always,
    "never": Never,
    "expect": Within,
    "count": Count,
}


def _assertion(given: object) -> Assertion:
    fields = {plain_key(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
    if len(sorts := [key for key in (*_SORTS, "score") if key in fields]) != 1:
        raise ValueError(f"an assertion has one of {', '.join(_SORTS)} and score")
    return (_SORTS.get(sorts[0]) or score_of(fields)).model_validate(given)


def _fault(given: object) -> Fault:
    if not isinstance(given, Mapping):
        raise ValueError("a fault has a channel, a type and its fields")
    return parse(given, Fault(), "the fault")


def _job(given: Any) -> Job:
    if service_of(job := as_job(given)) in ("recorder", "replay"):
        raise ValueError("a check plays and records by itself; see recording and record")
    return job


def _words(command: object) -> object:
    if not isinstance(command, str):
        return command
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\N{NO-BREAK SPACE}"
    return list(words)


def _path_alone(given: object) -> object:
    return given if isinstance(given, Mapping) else {"path": str(given)}


Many = BeforeValidator(listed)
Patience = Annotated[float, Field(gt=0, le=86_400)]


class Case(Model):
    """docs/check.md explains each field. A sweep and a search have been applied to it."""

    name: str = ""
    recording: Annotated[Recorded | None, BeforeValidator(_path_alone)] = None
    simulator: Simulated | None = None
    seed: int = Field(default=0, ge=0, le=2**31 - 2)
    jobs: Annotated[tuple[Annotated[Job, PlainValidator(_job)], ...], Many] = ()
    faults: Annotated[tuple[Annotated[Fault, PlainValidator(_fault)], ...], Many] = ()
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    env: dict[str, str] = Field(default_factory=dict)
    subscribers: int = Field(default=1, ge=1, le=1000)
    services: Words = ()
    start_timeout_s: Patience = 60
    timeout_s: Patience = 30
    record: Words | None = None
    reference: Words = ()
    assertions: Annotated[
        tuple[Annotated[Assertion, PlainValidator(_assertion)], ...],
        Many,
        Field(max_length=MAX_ASSERTIONS),
    ] = ()
    sweep: None = None
    search: None = None

    @property
    def needed_services(self) -> set[str]:
        return {*self.services, *map(service_of, self.jobs)}

    def seeded_jobs(self) -> list[Job]:
        jobs = [Job.FromString(job.SerializeToString()) for job in self.jobs]
        for job in jobs:
            if job.HasField("sense") and not job.sense.rig.seed:
                job.sense.rig.seed = self.seed
        return jobs

    def placed_faults(self, folder: Path) -> list[Fault]:
        """With the files that they name found from `folder`, where they are there."""
        faults = [Fault.FromString(fault.SerializeToString()) for fault in self.faults]
        for fault in faults:
            for name in "dbc", "trace":
                if (file := getattr(fault, name)) and (folder / file).exists():
                    setattr(fault, name, str((folder / file).absolute()))
        return faults

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.recording is None and self.simulator is None:
            raise ValueError("a case needs either recording or simulator")
        if self.recording and self.simulator:
            raise ValueError("a case with a simulator cannot be given a recording too")
        if not (self.command or self.assertions):
            raise ValueError("a case needs a command, or assertions")
        if unknown := set(self.services) - set(SERVICES):
            raise ValueError(
                f"there is no service {min(unknown)!r}; there are {', '.join(SERVICES)}"
            )
        for name, count in Counter(job.name for job in self.jobs).items():
            if count > 1:
                raise ValueError(f"{count} jobs are called {name!r}")
        as_patterns([self.record or (), self.reference])
        return self
