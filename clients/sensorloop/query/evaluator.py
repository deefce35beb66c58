"""A syntax tree's value for a chunk of samples. simpleeval walks it, and knows only these nodes."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from simpleeval import SimpleEval  # type: ignore[import-untyped]

from sensorloop.batch import TIME, Ints
from sensorloop.errors import InvalidError
from sensorloop.query.fields import Field, both
from sensorloop.query.levels import ROWS, Axis, Level, Levels
from sensorloop.query.messages import Sightings
from sensorloop.query.operations import (
    FUNCTIONS,
    OPERATORS,
    PAIRWISE,
    REDUCTIONS,
    Column,
    aligned,
    apply,
    choose,
    connect,
    truth,
)
from sensorloop.query.sources import Source
from sensorloop.query.syntax import CONSTANTS, Path, path_of, paths_in, step_of
from sensorloop.query.vocabulary import LISTS, STAMPS


class Rows(NamedTuple):
    times_ns: Ints
    levels: Levels
    sources: Mapping[Path, Source]
    absent: Collection[Path]
    """Those whose source has had no sample yet."""


class Chunk(Protocol):
    def field(self, source: Source) -> Field: ...

    def stamps(self, source: Source, column: int, level: Level) -> Column: ...


@dataclass
class Reference:
    """A field with an entry for each of the level's."""

    field: Field
    level: Level


class Evaluator(SimpleEval):  # type: ignore[misc]
    def __init__(self, sightings: Sightings) -> None:
        super().__init__(OPERATORS, FUNCTIONS, {})
        self._sightings = sightings
        self._variables: dict[str, Reference] = {}
        self._absent: Collection[Path] = ()
        self._axes: dict[tuple[Field, Level], Axis] = {}
        self.nodes = {
            ast.UnaryOp: self._eval_unaryop,
            ast.BinOp: self._eval_binop,
            ast.Constant: lambda node: Column(node.value),
            ast.BoolOp: self._connect,
            ast.Compare: self._compare,
            ast.IfExp: lambda node: choose(*map(self._eval, (node.test, node.body, node.orelse))),
            ast.Call: self._call,
            **dict.fromkeys([ast.Name, ast.Attribute, ast.Subscript], self._value),
        }

    def column(self, tree: ast.expr, chunk: Chunk, rows: Rows) -> Column:
        """With an entry for each row. A channel's name alone is true for each of its samples."""
        self._chunk, self._rows, self._absent, self._variables = chunk, rows, rows.absent, {}
        try:
            with np.errstate(all="ignore"):
                result: Column = Column(True) if isinstance(tree, ast.Name) else self._eval(tree)
            if result.level and result.level.axes:
                raise InvalidError(
                    f"{result.level.axes[0].name} is a list, with many values in a sample; "
                    "put any(), all(), count(), min() or max() around what uses it"
                )
            return result.on(rows.levels.level(ROWS))
        finally:
            self._axes.clear()
            rows.levels.clear()
            del self._chunk, self._rows

    def _eval(self, node: ast.expr) -> Any:
        if self._absent and _reads_fields(node):
            paths = paths_in(node, frozenset(self._variables))
            if any(path in self._absent for path in paths):
                asks = isinstance(node, ast.Call) and ast.unparse(node.func) == "has"
                level = self._rows.levels.level(ROWS)
                return Column(np.zeros(level.size, bool), np.full(level.size, asks), level=level)
        return super()._eval(node)

    def _connect(self, node: ast.BoolOp) -> Column:
        parts: list[Column] = list(map(self._eval, node.values))
        return reduce(partial(connect, isinstance(node.op, ast.Or)), parts)

    def _compare(self, node: ast.Compare) -> Column:
        if isinstance(node.ops[0], ast.In | ast.NotIn):
            found = self._among(self._eval(node.left), node.comparators[0])
            return OPERATORS[ast.Not](found) if isinstance(node.ops[0], ast.NotIn) else found
        pairs = pairwise(map(self._eval, (node.left, *node.comparators)))
        links = (OPERATORS[type(op)](*pair) for op, pair in zip(node.ops, pairs, strict=True))
        return reduce(partial(connect, False), links)

    def _among(self, value: Column, choices: ast.expr) -> Column:
        equal = partial(OPERATORS[ast.Eq], value)
        if isinstance(choices, LISTS):
            each = map(equal, map(self._eval, choices.elts))
            return reduce(partial(connect, True), each, Column(False))
        if not isinstance(value.values, str):
            raise InvalidError("`in` takes a list in brackets, or looks for text in a field")
        within = np.vectorize(lambda text: value.values in str(text), [bool])
        return apply(within, self._eval(choices))

    def _call(self, node: ast.Call) -> Column:
        name, argument = ast.unparse(node.func), node.args[0]
        if name in FUNCTIONS:
            return self._eval_call(node)  # type: ignore[no-any-return]
        if len(node.args) > 1:
            columns: list[Column] = list(map(self._eval, node.args))
            return reduce(PAIRWISE[name], columns)
        if isinstance(argument, ast.GeneratorExp):
            return REDUCTIONS[name](*self._loop(argument))
        if name in REDUCTIONS:
            if name == "count" and (length := self._length_of_records(argument)):
                return length
            column = self._eval(argument)
            return REDUCTIONS[name](column, _unlooped(column.level))
        if name == "len":
            return self._length(self._reference(argument))
        if name == "has":
            return self._has(argument)
        return self._stamp(name, argument)

    def _length(self, reference: Reference) -> Column:
        return Column(reference.field.items[0], level=reference.level)

    def _length_of_records(self, argument: ast.expr) -> Column | None:
        """Items that are no values cannot be true or false, so `count` counts them all."""
        with suppress(InvalidError):
            reference = self._reference(argument)
            if reference.field.items[1].names():
                return REDUCTIONS["sum"](self._length(reference), _unlooped(reference.level))
        return None

    def _has(self, argument: ast.expr) -> Column:
        self._sightings.optional = True
        try:
            reference = self._reference(argument)
        finally:
            self._sightings.optional = False
        present = reference.field.present()
        if present is None:
            present = np.ones(reference.field.size, bool)
        return Column(present, level=reference.level)

    def _stamp(self, name: str, argument: ast.expr) -> Column:
        if not (path := path_of(argument, frozenset(self._variables))):
            raise InvalidError(f"{name}() takes a channel, not {ast.unparse(argument)}")
        self._reference(argument)
        times_ns, levels, sources, absent = self._rows
        stamps = partial(self._chunk.stamps, sources[path], level=levels.level(sources[path]))
        if name != "age":
            column, convert = STAMPS[name]
            return apply(convert, stamps(column))
        if len({*sources.values()}) == 1 and not absent:
            raise InvalidError(
                f"age({ast.unparse(argument)}) is 0 at each of its own samples; "
                "name a second channel at whose samples to look, or use interval()"
            )
        now = Column(times_ns, level=levels.level(ROWS))
        return apply(lambda a, b: (a - b) / 1e9, now, stamps(TIME))

    def _loop(self, node: ast.GeneratorExp) -> tuple[Column, int]:
        """What an `if` turns down is missing, and so no reduction counts it."""
        outer, parts = self._variables, []
        for loop in node.generators:
            items = self._reference(loop.iter)
            if not isinstance(loop.target, ast.Name):
                raise InvalidError(f"`for` takes one name, not {ast.unparse(loop.target)}")
            if listed := [axis.name for axis in items.level.axes if not axis.looped]:
                raise InvalidError(f"{listed[0]} is a list too, and needs a `for` of its own")
            counts, field = items.field.items
            each = items.level.along(Axis(items.level, counts, field.name, looped=True))
            self._variables = self._variables | {loop.target.id: Reference(field, each)}
            parts += [Column(np.ones(each.size, bool), level=each), *map(self._eval, loop.ifs)]
        (value, *conditions), level = aligned(self._eval(node.elt), *parts)
        assert level
        self._variables, value = outer, value.on(level)
        for condition in conditions:
            condition = condition.on(level)
            value.known = both(value.known, both(truth(condition.values), condition.known))
        return value, len(node.generators) + _unlooped(level)

    def _value(self, node: ast.expr) -> Column:
        if isinstance(node, ast.Name) and node.id in CONSTANTS.keys() - self._variables:
            return Column(CONSTANTS[node.id])
        reference = self._spread(self._reference(node), None)
        leaf = reference.field.leaf()
        return Column(leaf.values, leaf.known, leaf.enum, reference.level)

    def _reference(self, node: ast.expr) -> Reference:
        if path := path_of(node, frozenset(self._variables)):
            source = self._rows.sources[path]
            start = Reference(self._chunk.field(source), self._rows.levels.level(source))
            return reduce(self._member, path.names[2 if source.signal else 0 :], start)
        if isinstance(node, ast.Name) and node.id in self._variables:
            return self._variables[node.id]
        if not isinstance(node, ast.Attribute | ast.Subscript):
            raise InvalidError(f"{ast.unparse(node):.200} is no channel and no field")
        outer = self._reference(node.value)
        if (name := step_of(node)) is not None:
            return self._member(outer, name)
        index = self._eval(node.slice).values  # type: ignore[union-attr]
        if type(index) is not int or abs(index) >> 62:
            raise InvalidError(f"{ast.unparse(node):.200}: an index is a whole number")
        return Reference(outer.field.item(index), outer.level)

    def _member(self, reference: Reference, name: str) -> Reference:
        reference = self._spread(reference, name)
        return Reference(reference.field.member(name), reference.level)

    def _spread(self, reference: Reference, name: str | None) -> Reference:
        """Goes into lists. Paths through the same list share its axis, and so go item by item."""
        field, level = reference.field, reference.level
        while field.spreads(name):
            counts, items = field.items
            axis = self._axes.setdefault((field, level), Axis(level, counts, field.name, False))
            field, level = items, level.along(axis)
        return Reference(field, level)


def _reads_fields(node: ast.expr) -> bool:
    """The other nodes take columns, and know what to make of one that is missing."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) not in FUNCTIONS
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _unlooped(level: Level | None) -> int:
    """How many lists a reduction goes through that no `for` names."""
    return sum(not axis.looped for axis in level.axes) if level else 0


def constant(tree: ast.expr) -> float:
    """The value of a part that names no channel."""
    with np.errstate(all="ignore"):
        return float(Evaluator(Sightings()).eval("", tree).values)
