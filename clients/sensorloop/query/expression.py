"""Expressions over the content of channels. docs/find.md has the language."""

import ast
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from sensorloop.errors import InvalidError
from sensorloop.query import evaluator, syntax, vocabulary
from sensorloop.query.fields import unknown
from sensorloop.query.reading import timed_batches, whole_instants
from sensorloop.query.stream import Stream, Values
from sensorloop.rec.recording import Recording
from sensorloop.rec.selection import as_bound

LOOK_BACK_NS = 10**9, 60 * 10**9


class Term(NamedTuple):
    """A number that an expression compares, and the constant that it is compared with."""

    expression: "Expression"
    bound: float | None


class Expression:
    def __init__(self, text: str) -> None:
        self.tree = syntax.parse(text)
        self.text = text.strip()
        vocabulary.check(self.tree)
        self.names = list(dict.fromkeys(path.channel for path in syntax.paths_in(self.tree)))
        """The channels that it reads."""
        if not self.names:
            raise InvalidError(f"{self.text!r:.200} names no channel")

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __str__(self) -> str:
        return self.text

    def channels(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that it reads."""
        return [name for name in names if name in self.names]

    def terms(self) -> list[Term]:
        """For a plot. Of `any(x < 1)` it is `min(x)`, the item that comes nearest to being true."""
        found = dict.fromkeys(_terms(self.tree))
        return [Term(Expression(text), bound) for text, bound in found]

    def over(
        self, recording: Recording, start_ns: int | None = None, end_ns: int | None = None
    ) -> Iterator[Values]:
        """A row for each sample of a channel that it names.

        The other channels hold their last values, if any. Times are on the recording's timeline.
        """
        for name in self.names:
            if name not in recording.channels:
                raise unknown(str(recording.path), "channel", name, recording.channels)
        described = {name: recording.described(recording.channels[name]) for name in self.names}
        stream, first = Stream(self.tree, described), as_bound("start_ns", start_ns)

        last = as_bound("end_ns", end_ns)
        if first is not None and last is not None and first > last:
            raise InvalidError(f"the start, {first} ns, is after the end, {last} ns")

        def fed(
            stream: Stream, start: int | None, end: int | None, latched: bool
        ) -> Iterator[Values]:
            groups = timed_batches(recording, self.names, start, end, latched)
            return map(stream.add, whole_instants(groups) if len(self.names) > 1 else groups)

        def led_in(stream: Stream, start: int) -> Stream:
            """Which holds what it would if it had read all before `start`."""
            for span in () if stream.remembers else LOOK_BACK_NS:
                deque(fed(stream := Stream(self.tree, described), start - span, start, True), 0)
                if stream.holds_all:
                    return stream
            deque(fed(stream := Stream(self.tree, described), None, start, False), 0)
            return stream

        def chunks(stream: Stream) -> Iterator[Values]:
            stream = stream if first is None else led_in(stream, first)
            yield from (v for v in fed(stream, first, end_ns, False) if len(v.times_ns))
            stream.sightings.check()

        return chunks(stream)


def _terms(node: ast.expr) -> Iterator[tuple[str, float | None]]:
    match node:
        case ast.BoolOp(values=parts):
            for part in parts:
                yield from _terms(part)
        case ast.UnaryOp(op=ast.Not(), operand=part):
            yield from _terms(part)
        case ast.Compare(ops=ops) if not isinstance(ops[0], ast.In | ast.NotIn):
            sides = [node.left, *node.comparators]
            for a, b in pairwise(sides):
                for side, other in (a, b), (b, a):
                    if any(syntax.paths_in(side)) and not _is_text(other):
                        yield _text(side), _constant(other)
        case ast.Call(func=ast.Name(id="any" | "all" as name), args=[inner]):
            loops = inner.generators if isinstance(inner, ast.GeneratorExp) else []
            match inner.elt if isinstance(inner, ast.GeneratorExp) else inner:
                case ast.Compare(left=left, ops=[op], comparators=[right]) if (
                    bound := _constant(right)
                ) is not None and isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                    least = isinstance(op, ast.Lt | ast.LtE) == (name == "any")
                    items = ast.GeneratorExp(left, loops) if loops else left
                    yield _text(ast.Call(ast.Name("min" if least else "max"), [items], [])), bound


def _text(node: ast.expr) -> str:
    match node:
        # Which `unparse` would put in two pairs of brackets.
        case ast.Call(func=ast.Name(id=name), args=[ast.GeneratorExp() as items]):
            return name + ast.unparse(items)
    return ast.unparse(node)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _constant(node: ast.expr) -> float | None:
    return None if any(syntax.paths_in(node)) or _is_text(node) else evaluator.constant(node)
