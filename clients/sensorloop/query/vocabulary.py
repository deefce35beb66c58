"""What an expression may be made of."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

from sensorloop.batch import FLAGS, MISSED, SEQUENCE, SIZE, TIME, Ints
from sensorloop.errors import InvalidError
from sensorloop.query.fields import unknown
from sensorloop.query.operations import ELEMENTWISE, OPERATORS, PAIRWISE, REDUCTIONS
from sensorloop.sample import Flag

INTERVAL = -1
STAMPS: dict[str, tuple[int, Callable[[Ints], Any]]] = {
    "time": (TIME, lambda ns: ns / 1e9),
    "time_ns": (TIME, np.asarray),
    "interval": (INTERVAL, lambda ns: ns / 1e9),
    "sequence": (SEQUENCE, np.asarray),
    "missed": (MISSED, np.asarray),
    "size": (SIZE, np.asarray),
    "invalid": (FLAGS, lambda flags: flags & Flag.INVALID != 0),
    "injected": (FLAGS, lambda flags: flags & Flag.INJECTED != 0),
}
_ARGUMENTS = {
    **{name: function.nin for name, function in ELEMENTWISE.items()},
    **dict.fromkeys([*REDUCTIONS, *STAMPS, "age", "len", "has"], 1),
}
_NODES = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Call, ast.IfExp, ast.Load),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.And, ast.Or, ast.In, ast.NotIn),
    *(ast.comprehension, ast.Store, *OPERATORS),
)
LISTS = ast.Tuple, ast.List


def check(node: ast.AST, allowed: tuple[type, ...] = ()) -> None:
    """Raises for all that can be known to be wrong without a recording."""
    text, within = ast.unparse(node) or type(node).__name__, dict[ast.AST, tuple[type, ...]]()
    if not isinstance(node, _NODES + allowed) or getattr(node, "is_async", False):
        raise InvalidError(f"{text:.200} cannot be used in an expression")
    if isinstance(node, ast.Constant) and not isinstance(node.value, int | float | str):
        raise InvalidError(f"{text:.200} is no number and no text")
    if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >> 64:
        raise InvalidError(f"{text:.200} has more than 64 bits")
    if isinstance(node, ast.Compare):
        for operator, right in zip(node.ops, node.comparators, strict=True):
            if isinstance(operator, ast.In | ast.NotIn) and len(node.ops) == 1:
                within[right] = LISTS
            elif isinstance(operator, ast.In | ast.NotIn):
                raise InvalidError(f"{text:.200}: `in` cannot be chained")
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        if name not in _ARGUMENTS:
            raise InvalidError(str(unknown("the language", "function", name, _ARGUMENTS)))
        if node.keywords:
            raise InvalidError(f"{name} takes no arguments by name")
        if len(node.args) != _ARGUMENTS[name] and not (name in PAIRWISE and node.args):
            raise InvalidError(f"{name} takes {_ARGUMENTS[name]}, not {len(node.args)} arguments")
        if name in REDUCTIONS and len(node.args) == 1:
            within[node.args[0]] = (ast.GeneratorExp,)
    for child in ast.iter_child_nodes(node):
        check(child, within.get(child, ()))
