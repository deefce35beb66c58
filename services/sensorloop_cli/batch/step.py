"""What all steps have in common."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from sensorloop.schema import Model, listed

SOURCE = "source"
"""Stands for the input itself, where a step's name is asked for."""


def existing(path: Path) -> Path:
    if not os.path.exists(found := os.path.realpath(os.path.expanduser(path))):  # noqa: PTH110, PTH111
        raise ValueError(f"there is no {found}")
    return Path(found)


File = Annotated[Path, AfterValidator(existing)]
Files = Annotated[tuple[File, ...], BeforeValidator(listed)]


class Work(NamedTuple):
    """One step's, for one input."""

    input: Path
    out: Path
    """An empty folder."""
    stem: str
    """What to call a file in it."""
    products: Mapping[str, Path]
    """Of the source and of earlier steps, by name."""
    definition: str
    """Changes with the step's options and files."""

    def file(self, ending: str) -> Path:
        return self.out / f"{self.stem}.{ending}"


class Outcome(NamedTuple):
    values: Mapping[str, Any]
    """For the table."""
    product: Path | None = None
    """For later steps. A recording right in the folder is their input from now on."""
    failure: str = ""
    """A verdict. The step's files are kept, and later steps run."""
    report: object = None
    """For report.json."""


class Step(Model):
    """docs/batch.md explains each field. Steps import what they need when they need it."""

    kind: ClassVar[str]
    short: ClassVar[str] = ""
    """The field that `KIND: VALUE` sets."""

    name: str = Field(default="", pattern=r"^\w[\w -]{0,99}$")
    input: str = ""
    depends: Files = ()
    timeout_s: float | None = Field(default=None, gt=0, le=1e9)

    def default_name(self) -> str:
        return self.kind.replace(" ", "-")

    def references(self) -> Iterable[str]:
        """The steps whose products it reads, besides its input."""
        return ()

    def prepare(self) -> Iterable[Path]:
        """Raises for what would fail every input. Gives the files that its own files refer to."""
        return ()

    @abstractmethod
    def run(self, work: Work) -> Outcome: ...
