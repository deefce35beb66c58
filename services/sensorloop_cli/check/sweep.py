"""Varying a case: a grid of values, and a search for the one from which it fails."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field

from sensorloop.errors import InvalidError, LimitError
from sensorloop.schema import Model, listed, plain_key
from sensorloop_cli.check.results import Boundary, Run

MAX_RUNS = 10_000
# Without a step, a range has this many.
USUAL_STEPS = 100

Parameters = dict[str, Any]


class Range(Model):
    """From `first` in steps towards `to`, which is its last value in any case."""

    first: Decimal = Field(alias="from", ge=-(10**18), le=10**18)
    to: Decimal = Field(ge=-(10**18), le=10**18)
    step: Decimal | None = Field(default=None, ge=Decimal("1e-12"))

    @property
    def count(self) -> int:
        return math.ceil((self.to - self.first) / self._stride) + 1

    def at(self, index: int) -> int | float:
        return _number(self.to if index == self.count - 1 else self.first + index * self._stride)

    @property
    def _stride(self) -> Decimal:
        span = self.to - self.first
        return self.step.copy_sign(span) if self.step else span / USUAL_STEPS

    @pydantic.model_validator(mode="after")
    def _spans(self) -> Self:
        if self.first == self.to:
            raise ValueError("from and to have to differ")
        return self


class Search(Range):
    required: Decimal | None = None

    @pydantic.model_validator(mode="after")
    def _inside(self) -> Self:
        low, high = sorted((self.first, self.to))
        if self.required is not None and not low <= self.required <= high:
            raise ValueError("required has to lie between from and to")
        return self


def _values(given: Any) -> object:
    if not isinstance(given, Mapping):
        return listed(given)
    if (steps := Range.model_validate(given)).step is None:
        raise ValueError("a range needs a step")
    if steps.count > MAX_RUNS:
        raise ValueError(f"it has {steps.count:,} values; the limit is {MAX_RUNS:,}")
    return [steps.at(index) for index in range(steps.count)]


class Variation(Model):
    sweep: dict[str, Annotated[list[Any], BeforeValidator(_values), Field(min_length=1)]] = Field(
        default_factory=dict
    )
    search: dict[str, Search] = Field(default_factory=dict, max_length=1)

    @property
    def most_runs(self) -> int:
        searches = [(each.count - 2).bit_length() + 3 for each in self.search.values()]
        return math.prod([*map(len, self.sweep.values()), *searches])

    def grid(self) -> Iterator[Parameters]:
        if self.most_runs > MAX_RUNS:
            raise LimitError(f"it has {self.most_runs:,} runs; the limit is {MAX_RUNS:,}")
        if both := self.sweep.keys() & self.search.keys():
            raise InvalidError(f"{min(both)} is both swept and searched")
        for values in itertools.product(*self.sweep.values()):
            yield dict(zip(self.sweep, values, strict=True))


def bisect(
    path: str, search: Search, fixed: Parameters, run: Callable[[Parameters], Run]
) -> Boundary:
    """Two neighbouring values, of which the one nearer to `from` passes and the other fails."""
    runs: dict[float, Run] = {}

    def tried(value: float) -> Run:
        if value not in runs:
            runs[value] = run(fixed | {path: value})
        return runs[value]

    required = _number(search.first if search.required is None else search.required)
    good, bad = 0, search.count - 1
    if not (first := tried(search.at(good))).passed:
        return Boundary(path, fixed, required, None, first)
    if (last := tried(search.at(bad))).passed:
        found = Boundary(path, fixed, required, last, None)
    else:
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if tried(search.at(middle)).passed else (good, middle)
        found = Boundary(path, fixed, required, runs[search.at(good)], runs[search.at(bad)])
    # The required value is tried itself, and no value on the way to it may have failed.
    low, high = sorted((search.at(0), required))
    tried(required)
    failed = [value for value, each in runs.items() if low <= value <= high and not each.passed]
    if failed and not (found.fails and low <= found.fails.parameters[path] <= high):
        found.passes, found.fails = first, runs[failed[0]]
    found.passed = not failed
    return found


def changed(fields: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """A copy with a value at each path. An item of a list goes by its number, name or type."""
    result = dict(fields)
    for path, value in parameters.items():
        *parents, last = words = path.split(".")
        place: Any = result
        for depth, word in enumerate(parents):
            key = _key(place, word, words[:depth])
            inner = place[key] if isinstance(place, list) else place.get(key)
            # Copied on the way down, since YAML's aliases can share it with other places.
            place[key] = place = _opened(inner, words[: depth + 1])
        place[_key(place, last, parents)] = copy.deepcopy(value)
    return result


def _opened(inner: object, words: list[str]) -> Any:
    if words == ["recording"] and isinstance(inner, str):
        return {"path": inner}
    if not isinstance(inner, dict | list | None):
        raise InvalidError(f"{'.'.join(words)} is a value, and has no fields")
    return {} if inner is None else copy.copy(inner)


def _key(place: Any, word: str, before: list[str]) -> Any:
    if isinstance(place, dict):
        return next((key for key in place if word in (str(key), plain_key(key))), word)
    if word.isdecimal() and int(word) < len(place):
        return int(word)
    labels = [str(i.get("name", i.get("type"))) if isinstance(i, dict) else "" for i in place]
    if labels.count(word) != 1:
        there = ", ".join(f"{n} ({label})" if label else str(n) for n, label in enumerate(labels))
        many = "more than one" if word in labels else "no"
        raise InvalidError(f"{'.'.join(before)} has {many} {word!r}; it has {there or 'nothing'}")
    return labels.index(word)


def _number(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)
