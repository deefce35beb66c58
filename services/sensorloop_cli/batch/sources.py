"""Users' Python files: those that a step rests on, and keeping a worker's modules up to date."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

# The identity that each file had when this process last ran a step that rests on it.
_met: dict[str, str] = {}


def with_imports(files: Iterable[Path]) -> list[Path]:
    """They, and what the Python files among them import from their own folders, at any depth."""
    found = set(files)
    for script in [file for file in found if file.suffix == ".py"]:
        pending = [script]
        while pending:
            new = {file for file in _imported(pending.pop(), script.parent) if file.is_file()}
            pending += new - found
            found |= new
    return sorted(found)


def forget_changed(identities: Mapping[str, str]) -> None:
    """A worker of a user's scheduler outlives a run, and would go on with the code that it has."""
    if any(_met.get(file, identity) != identity for file, identity in identities.items()):
        for name, module in list(sys.modules.items()):
            if getattr(module, "__file__", None) in identities:
                # With its packages, which have it as an attribute.
                while name:
                    sys.modules.pop(name, None)
                    name = name.rpartition(".")[0]
    _met.update(identities)


def _imported(file: Path, top: Path) -> Iterator[Path]:
    # Whoever runs it reports what is wrong with it.
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _along(top, alias.name)
            elif isinstance(node, ast.ImportFrom):
                start = file.parents[: node.level][-1] if node.level else top
                for alias in node.names:
                    yield from _along(start, f"{node.module or ''}.{alias.name}")


def _along(folder: Path, dotted: str) -> Iterator[Path]:
    for name in filter(None, dotted.split(".")):
        yield from (folder / f"{name}.py", folder / name / "__init__.py")
        folder /= name
