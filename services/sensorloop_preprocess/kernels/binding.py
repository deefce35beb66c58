"""Compiling one formula for several processors, each with its own copy of what it calls."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

Function = Callable[..., Any]

# Numba's cache notices changes to a kernel's own file only, and files it under the kernel's name.
_VERSION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def unbound(*_: Any) -> None:
    raise NotImplementedError("a loop runs only as the copy that `Binder.kernel` makes of it")


class Binder:
    def __init__(
        self, compile_part: Callable[[Any], Any], in_place_of: Mapping[Any, Any] | None = None
    ) -> None:
        self._compile_part = compile_part
        self._parts = dict(in_place_of or {})

    def kernel(self, loop: Function, formula: Function) -> Function:
        """A copy of `loop`, ready to compile, in which the global `formula` is this one."""
        copy = _copy(loop, formula=self._part(formula))
        copy.__qualname__ = f"{formula.__name__}{loop.__name__}_{_VERSION:08x}"
        return copy

    def _part(self, function: Function) -> Any:
        if function not in self._parts:
            used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
            parts = {name: self._part(f) for name, f in used.items() if type(f) is FunctionType}
            self._parts[function] = self._compile_part(_copy(function, **parts))
        return self._parts[function]


def _copy(function: Function, **names: Any) -> Function:
    return FunctionType(function.__code__, function.__globals__ | names)
