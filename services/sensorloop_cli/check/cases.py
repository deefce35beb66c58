"""Running the files of cases, each with its sweep and its search."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sensorloop.errors import Error, file_errors
from sensorloop.schema import plain_key, validated
from sensorloop_cli.check.case import Case
from sensorloop_cli.check.results import Outcome, Run
from sensorloop_cli.check.run import Runner
from sensorloop_cli.check.sweep import Parameters, Variation, bisect, changed
from sensorloop_cli.private import PrivateServices
from sensorloop_runtime.config import read_small, read_yaml

# So many runs of a case keep their pictures and their plots, which bounds a report's size.
MOST_ILLUSTRATED = 16


@dataclass
class Options:
    """What the command line puts over a file."""

    settings: Parameters = field(default_factory=dict)
    sweep: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] = field(default_factory=dict)


class CaseFile:
    def __init__(self, path: Path, options: Options) -> None:
        """Raises for what is wrong in any of its runs, as far as that shows without running."""
        self.path = path
        fields = changed(read_yaml(path), options.settings)
        varying = {k: fields.pop(k) for k in list(fields) if plain_key(k) in Variation.model_fields}
        given = validated(Variation, {"sweep": options.sweep, "search": options.search}, "options")
        own = validated(Variation, varying, path)
        fixed = {*options.settings, *given.sweep, *given.search}
        self.variation = own.model_copy(
            update={
                "sweep": {p: v for p, v in own.sweep.items() if p not in fixed} | given.sweep,
                "search": given.search or {p: s for p, s in own.search.items() if p not in fixed},
            }
        )
        self._fields = fields
        self.grid = list(self.variation.grid())
        ends = [{p: s.at(n)} for p, s in self.variation.search.items() for n in (0, 1, s.count - 1)]
        cases = [self.case(point | end) for point in self.grid for end in ends or [{}]]
        self.name = cases[0].name or path.stem
        self.services = {name for case in cases for name in case.needed_services}

    def case(self, parameters: Parameters) -> Case:
        return validated(Case, changed(self._fields, parameters), self.path)


def check(
    path: Path,
    services: PrivateServices,
    options: Options | None = None,
    keep: Path | None = None,
    on_run: Callable[[Run], None] = lambda _: None,
) -> Outcome:
    """Runs a case's file. Each run's recordings and log stay in a numbered folder under `keep`."""
    outcome = Outcome(path.stem, str(path))

    def run(parameters: Parameters) -> Run:
        result = Run(parameters)
        shown = [each for each in outcome.runs if each.frames]
        searched = [each for each in shown if _is_same_search(each, result, file.variation)]
        with tempfile.TemporaryDirectory(prefix="sensorloop-", dir=keep) as scratch:
            runner = Runner(file.case(parameters), path.parent, services, Path(scratch))
            runner.run(result, illustrated=len(shown) - len(searched) < MOST_ILLUSTRATED)
            if keep:
                result.folder = str(len(outcome.runs) + 1)
                shutil.move(scratch, keep / result.folder)
        for earlier in searched if result.frames else ():
            earlier.frames = []
        outcome.runs.append(result)
        on_run(result)
        return result

    try:
        file = CaseFile(path, options or Options())
        outcome.name, outcome.source = file.name, read_small(path).decode(errors="replace")
        services.start(file.services)
        with file_errors(keep):
            if keep:
                keep.mkdir(parents=True, exist_ok=True)
        for point in file.grid:
            for name, search in file.variation.search.items():
                outcome.boundaries.append(bisect(name, search, point, run))
            if not file.variation.search:
                run(point)
    except Error as error:
        outcome.error = str(error)
    return outcome


def _is_same_search(a: Run, b: Run, variation: Variation) -> bool:
    """A later failure of a search is nearer to the boundary, and takes over the pictures."""
    return bool(variation.search) and all(
        a.parameters[p] is b.parameters[p] for p in variation.sweep
    )
