"""A pipeline's file."""

import json
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import sensorloop
from sensorloop.errors import Error, InvalidError
from sensorloop.formats.names import distinct
from sensorloop.schema import plain_key, validated
from sensorloop_cli.batch import check, function, judging, making, osi
from sensorloop_cli.batch.stamps import digest, identity_of
from sensorloop_cli.batch.step import SOURCE, Step
from sensorloop_runtime.config import read_yaml

KINDS: dict[str, type[Step]] = {
    step.kind: step
    for step in (
        *(making.Import, making.Encode, making.Preprocess, making.Export),
        *(osi.Sense, osi.Evaluate, osi.Validate),
        *(judging.Verify, judging.Probe, judging.Find, judging.Diff),
        check.Check,
        function.Function,
    )
}


class Stage(NamedTuple):
    """A step in its place."""

    name: str
    step: Step
    definition: str
    """A digest of all that it does to any input: its options, its files, and our version."""
    files: dict[str, str]
    """The identity of each."""


def read_pipeline(path: Path) -> list[Stage]:
    fields = read_yaml(path)
    if set(fields) != {"steps"} or not (isinstance(fields["steps"], list) and fields["steps"]):
        raise InvalidError(f"{path} has to hold `steps:`, with a list of steps, and nothing else")
    with chdir(path.parent):
        steps = [_step(f"{path}, step {n}", each) for n, each in enumerate(fields["steps"], 1)]
    names = distinct([SOURCE, *(step.name or step.default_name() for step in steps)])
    stages = []
    for number, step in enumerate(steps, 1):
        try:
            stages.append(_stage(step, names[number], names[:number]))
        except Error as error:
            raise type(error)(f"{path}, step {number}: {error}") from None
    return stages


def _step(where: str, written: object) -> Step:
    """From `KIND`, `KIND: VALUE` or `KIND: {OPTIONS}`. Options may stand beside the kind too."""
    given = dict(written) if isinstance(written, dict) else {str(written): None}
    kinds = [(key, kind) for key in given if (kind := KINDS.get(plain_key(key).replace("_", " ")))]
    if len(kinds) != 1:
        found = ", ".join(map(str, given)) or "nothing"
        raise InvalidError(f"{where}: a step is one of {', '.join(KINDS)}; not {found:.200}")
    ((key, kind),) = kinds
    if not isinstance(value := given.pop(key), dict | None):
        if not kind.short:
            raise InvalidError(f"{where}: {kind.kind} takes `name: value` options")
        value = {kind.short: value}
    if twice := given.keys() & (value or ()):
        raise InvalidError(f"{where}: {twice.pop()!r} is given twice")
    return validated(kind, given | (value or {}), where)


def _stage(step: Step, name: str, earlier: list[str]) -> Stage:
    if step.name not in ("", name):
        raise InvalidError(f"the name {step.name!r} is taken")
    for wanted in filter(None, [step.input, *step.references()]):
        if wanted not in earlier:
            raise InvalidError(f"no earlier step is called {wanted!r:.100}: {', '.join(earlier)}")
    options = step.model_dump(mode="json", exclude={"name", "timeout_s"})
    files = {str(file): identity_of(file) for file in (*_files(step), *step.prepare())}
    definition = digest(json.dumps([sensorloop.__version__, step.kind, options]), files)
    return Stage(name, step, definition, files)


def _files(step: Step) -> Iterator[Path]:
    for _, value in step:
        values = value if isinstance(value, tuple) else [value]
        yield from (each for each in values if isinstance(each, Path))
