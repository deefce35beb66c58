"""The step that calls the user's own function."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, JsonValue, field_validator

from sensorloop.errors import InvalidError
from sensorloop_cli.batch.sources import with_imports
from sensorloop_cli.batch.step import Outcome, Step, Work, existing
from sensorloop_runtime import user_code


class Function(Step):
    kind: ClassVar[str] = "function"
    short: ClassVar[str] = "call"

    call: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("call")
    @classmethod
    def _located(cls, call: str) -> str:
        place, _, name = call.strip().rpartition(":")
        is_module = all(part.isidentifier() for part in place.split("."))
        if not (name.isidentifier() and (is_module or place.endswith(".py"))):
            raise ValueError("it is FILE.py:FUNCTION, or MODULE:FUNCTION")
        return f"{existing(Path(place)) if place.endswith('.py') else place}:{name}"

    def default_name(self) -> str:
        return self.call.rpartition(":")[2]

    def prepare(self) -> Iterable[Path]:
        """Nothing is imported here: what it needs may be on the workers alone."""
        place = self.call.rpartition(":")[0]
        if place.endswith(".py"):
            return with_imports([Path(place)])
        spec = importlib.util.find_spec(place.partition(".")[0])
        if not (spec and spec.has_location and spec.origin):
            return ()
        origin = Path(spec.origin)
        return sorted(origin.parent.rglob("*.py")) if origin.stem == "__init__" else [origin]

    def run(self, work: Work) -> Outcome:
        place, _, name = self.call.rpartition(":")
        if place.endswith(".py"):
            function = _loaded(self.call, work.definition)
        else:
            function = getattr(importlib.import_module(place), name)
        try:
            values = function(work.input, work.out, **self.arguments)
        except AssertionError as error:
            return Outcome({}, failure=str(error) or f"an assertion of {name} failed")
        if not isinstance(values, Mapping):
            values = {} if values is None else {"": values}
        made = list(work.out.glob("*.rec"))
        return Outcome(_checked(values, name), made[0] if len(made) == 1 else None)


@lru_cache(maxsize=16)
def _loaded(call: str, _definition: str) -> Callable[..., Any]:
    """Once for each worker and definition, since loading a model can take long."""
    return user_code.load(call, Path(), "function")


def _checked(values: Mapping[Any, Any], name: str) -> dict[str, Any]:
    from sensorloop.messages.plain import plain

    for key, value in values.items():
        if isinstance(plain(value), list | dict):
            what = f"a {type(value).__name__}" + f" as {key!r:.60}" * (key != "")
            raise InvalidError(f"{name} returned {what}; the table takes numbers and text")
    return {str(key): value for key, value in values.items()}
