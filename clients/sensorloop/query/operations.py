"""The operators and functions of the language, on whole columns."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from sensorloop.errors import InvalidError
from sensorloop.query.fields import Leaf, both, unknown
from sensorloop.query.levels import Level, starts_of


@dataclass
class Column(Leaf):
    level: Level | None = None
    """None for a constant, whose value is one of Python's."""

    def on(self, level: Level) -> "Column":
        if self.level is None:
            kind = object if isinstance(self.values, str) else None
            return Column(np.full(level.size, self.values, kind), None, self.enum, level)
        at = level.positions_in(self.level)
        return Column(
            self.values[at], None if self.known is None else self.known[at], self.enum, level
        )


def aligned(*columns: Column) -> tuple[list[Column], Level | None]:
    levels = [column.level for column in columns if column.level]
    level = reduce(Level.joined, levels) if levels else None
    return [c.on(level) if level and c.level else c for c in columns], level


def apply(function: Callable[..., Any], *columns: Column) -> Column:
    """The result is missing where any argument is."""
    given, level = aligned(*columns)
    values = function(*(column.values for column in given))
    known = reduce(both, (column.known for column in given))
    return Column(values if level else np.asarray(values).item(), known, None, level)


def _is_text(values: Any) -> bool:
    return np.asarray(values).dtype.kind in "OUS"


def reals(values: Any) -> Any:
    if _is_text(values):
        text = [v for v in np.ravel(values).tolist() if isinstance(v, str | bytes)]
        if text:
            raise InvalidError(f"{text[0]!r:.60} is text, where a number is needed")
    return np.asarray(values, np.float64)


def _numbers(values: Any) -> Any:
    """In a type so wide that sums and differences do not wrap around."""
    dtype = np.asarray(values).dtype
    return np.asarray(values, np.int64) if np.can_cast(dtype, np.int64) else reals(values)


def _bits(values: Any) -> Any:
    if np.asarray(values).dtype.kind not in "biu":
        raise InvalidError("& | ^ ~ << >> take integers; for conditions write and, or, not")
    return np.asarray(values).astype(np.int64)


def truth(values: Any) -> Any:
    values = np.asarray(values)
    return values.astype(bool, copy=False) & (
        values == values if values.dtype.kind == "f" else True
    )


def _on(kind: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Column]:
    return partial(apply, lambda *values: function(*map(kind, values)))


def _compare(function: np.ufunc, a: Column, b: Column) -> Column:
    a, b = _named(a, b.enum), _named(b, a.enum)
    if not (_is_text(a.values) or _is_text(b.values)):
        # A float32 is compared as it is stored, so that it equals the 0.1 that was put into it.
        return apply(function, a, b)
    # A field without a schema has no type while it is missing.
    typed = [c for c in (a, b) if not _is_text(c.values) and c.level and c.level.size]
    numbers = any(c.known is None or c.known.any() for c in typed)
    if function in (np.equal, np.not_equal) and not numbers:
        return apply(lambda *sides: function(*(np.asarray(v, object) for v in sides)), a, b)
    return _on(reals, function)(a, b)


def _named(column: Column, enum: Mapping[str, int] | None) -> Column:
    """An enum's value by its name, or by the end of it: VEHICLE for TYPE_VEHICLE."""
    name = column.values
    if not enum or not isinstance(name, str):
        return column
    fitting = sorted((n for n in enum if f"_{n}".upper().endswith(f"_{name}".upper())), key=len)
    if not fitting:
        raise unknown("the enum", "value", name, enum)
    return Column(enum[fitting[0]])


def connect(decisive: bool, a: Column, b: Column) -> Column:
    """`or` if True decides, and `and` if False does. One side can, though the other is missing."""
    given, _ = aligned(a, b)
    result = _on(truth, np.logical_or if decisive else np.logical_and)(*given)
    if result.known is not None:
        for side in given:
            known = True if side.known is None else side.known
            result.known = result.known | (truth(side.values) == decisive) & known
    return result


def choose(condition: Column, yes: Column, no: Column) -> Column:
    (condition, yes, no), level = aligned(condition, yes, no)
    if level is None:
        return yes if condition.values else no
    yes, no, which = yes.on(level), no.on(level), truth(condition.values)
    chosen = np.where(which, *(True if c.known is None else c.known for c in (yes, no)))
    known = both(np.broadcast_to(chosen, level.size), condition.known)
    return Column(np.where(which, yes.values, no.values), known, None, level)


def _whole(function: np.ufunc, a: Any, b: Any) -> Any:
    """Integers stay exact, unless one is divided by zero."""
    return function(a, b) if np.all(b) else function(reals(a), b)


COMPARISONS = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
OPERATORS: dict[type, Callable[..., Column]] = {
    **{kind: partial(_compare, function) for kind, function in COMPARISONS.items()},
    ast.Add: _on(_numbers, np.add),
    ast.Sub: _on(_numbers, np.subtract),
    ast.Mult: _on(reals, np.multiply),
    ast.Div: _on(reals, np.divide),
    ast.Pow: _on(reals, np.power),
    ast.FloorDiv: _on(_numbers, partial(_whole, np.floor_divide)),
    ast.Mod: _on(_numbers, partial(_whole, np.mod)),
    ast.USub: _on(_numbers, np.negative),
    ast.UAdd: _on(_numbers, np.positive),
    ast.Not: _on(truth, np.logical_not),
    ast.BitAnd: _on(_bits, np.bitwise_and),
    ast.BitOr: _on(_bits, np.bitwise_or),
    ast.BitXor: _on(_bits, np.bitwise_xor),
    ast.LShift: _on(_bits, np.left_shift),
    ast.RShift: _on(_bits, np.right_shift),
}
_OF_REALS = "sqrt exp log log10 sin cos tan degrees radians floor ceil sign isnan isfinite hypot"
ELEMENTWISE: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in _OF_REALS.split()},
    "abs": np.abs,
    "round": np.rint,
    "atan2": np.arctan2,
}
FUNCTIONS = {name: _on(reals, function) for name, function in ELEMENTWISE.items()}
PAIRWISE = {"min": _on(reals, np.minimum), "max": _on(reals, np.maximum)}


def _fold(
    function: np.ufunc, empty: Any, kind: Callable[[Any], Any], column: Column, depth: int
) -> Column:
    """Along the last `depth` axes. What is missing or NaN is left out."""
    values, level = kind(column.values), column.level
    usable = both(column.known, values == values if values.dtype.kind == "f" else None)
    if usable is not None and not usable.all():
        values = np.where(usable, values, empty)
    for _ in range(depth):
        assert level
        filled = level.counts > 0
        folded = np.full(len(filled), empty, values.dtype)
        folded[filled] = function.reduceat(values, starts_of(level.counts)[filled])
        values, level = folded, level.owner
    return Column(values if level else values.item(), None, None, level)


_sum = partial(_fold, np.add, 0, reals)
_count = partial(_fold, np.add, 0, lambda values: truth(values).astype(np.int64))


def _mean(column: Column, depth: int) -> Column:
    count = _count(apply(lambda values: ~np.isnan(reals(values)), column), depth)
    return OPERATORS[ast.Div](_sum(column, depth), count)


def _norm(column: Column, depth: int) -> Column:
    return FUNCTIONS["sqrt"](_sum(_on(reals, np.square)(column), depth))


REDUCTIONS: dict[str, Callable[[Column, int], Column]] = {
    "any": partial(_fold, np.logical_or, False, truth),
    "all": partial(_fold, np.logical_and, True, truth),
    "count": _count,
    "min": partial(_fold, np.minimum, np.inf, reals),
    "max": partial(_fold, np.maximum, -np.inf, reals),
    "sum": _sum,
    "mean": _mean,
    "norm": _norm,
}
