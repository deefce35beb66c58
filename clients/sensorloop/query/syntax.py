"""Text to a syntax tree. The syntax is that of Python's expressions, with channels for names."""

import ast
import keyword
import math
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from sensorloop.errors import InvalidError

MAX_LENGTH = 4000
MAX_DEPTH = 50
CONSTANTS = {"true": True, "false": False, "inf": math.inf, "pi": math.pi}

_WORD = r"[^\W\d]\w*"
_TOKEN = re.compile(
    rf"""(?P<literal>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\.?\d[\w.]*)
    |(?P<member>\.\s*(?:{_WORD}|`[^`]+`))|(?P<name>{_WORD}|`[^`]+`)|(?P<space>\s+)|.""",
    re.VERBOSE,
)
_CHANNEL = re.compile(rf"(?:/\w+|{_WORD})(?:/\w+)*")
_VARIABLE = re.compile(rf"\bfor\s+({_WORD})\s+in\b")
_HINTS = {
    r"&&|\|\||!(?!=)|\b(AND|OR|NOT)\b": "conditions are joined with and, or, not",
    r"(?<![=!<>])=(?!=)": "write == for =",
    r"(?<![\w./])(?!0[xob])\d+\.?(?![eE][-+\d])[A-Za-z_]": "a name like that goes in `backquotes`",
}


class Path(NamedTuple):
    """A channel, and the names that follow it up to the first index."""

    channel: str
    names: tuple[str, ...]


def parse(text: str) -> ast.expr:
    """Names keep their backquotes, so `ast.unparse` gives text that means the same."""
    if not isinstance(text, str):
        raise InvalidError(f"an expression is text, not {text!r:.60}")
    if len(text) > MAX_LENGTH:
        raise InvalidError(f"an expression has at most {MAX_LENGTH} characters, not {len(text)}")
    names: dict[str, str] = {}
    source = "".join(_tokens(text, names)).strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError) as error:
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, text))
        cause = next(hints, error.args[0])
        raise InvalidError(f"{text!r:.200} is no expression: {cause}") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    layer: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        for node in layer:
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
            elif isinstance(node, ast.Attribute):
                node.attr = names.get(node.attr, node.attr)
        layer = [child for node in layer for child in ast.iter_child_nodes(node)]
    if layer:
        raise _too_deep()
    return tree


def _too_deep() -> InvalidError:
    return InvalidError(f"an expression may be nested {MAX_DEPTH} deep")


def _tokens(text: str, names: dict[str, str]) -> Iterator[str]:
    """With a stand-in for each name, since Python would take few channels' names for one."""
    numbers = {*CONSTANTS, *_VARIABLE.findall(text)}
    at, after_value = 0, False
    while token := _TOKEN.match(text, at):
        kind, word = token.lastgroup, token[0]
        begins = word not in numbers if kind == "name" else word == "/" and not after_value
        if begins and (channel := _CHANNEL.match(text, at)):
            kind, word = "name", channel[0]
        at += len(word)
        if kind == "space":
            yield " "
        elif word == "#":
            raise InvalidError(f"{text!r:.200} is no expression: it has a #")
        elif kind == "member" or (kind == "name" and not keyword.iskeyword(word)):
            names[stand_in := f"n{len(names)}"] = word.lstrip(".").strip()
            after_value = True
            yield f".{stand_in}" if kind == "member" else f" {stand_in}"
        else:
            after_value = kind == "literal" or word in (")", "]", "True", "False")
            yield word


def bare(name: str) -> str:
    return name.strip("`")


def step_of(node: ast.AST) -> str | None:
    """The name that `.name` or `["name"]` asks for."""
    if isinstance(node, ast.Attribute):
        return bare(node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return node.slice.value if isinstance(node.slice.value, str) else None
    return None


def path_of(node: ast.AST, variables: frozenset[str]) -> Path | None:
    if isinstance(node, ast.Name):
        return None if node.id in variables or node.id in CONSTANTS else Path(bare(node.id), ())
    if isinstance(node, ast.Attribute | ast.Subscript) and (name := step_of(node)) is not None:
        path = path_of(node.value, variables)
        return path and Path(path.channel, (*path.names, name))
    return None


def paths_in(node: ast.AST, variables: frozenset[str] = frozenset()) -> Iterator[Path]:
    if path := path_of(node, variables):
        yield path
    elif isinstance(node, ast.GeneratorExp):
        for loop in node.generators:
            yield from paths_in(loop.iter, variables)
            variables |= {ast.unparse(loop.target)}
            for condition in loop.ifs:
                yield from paths_in(condition, variables)
        yield from paths_in(node.elt, variables)
    else:
        for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from paths_in(child, variables)
