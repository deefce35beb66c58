"""Compiling a function with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-add and reciprocals are allowed. NaN and infinity keep their meaning.
_ARITHMETIC = {"contract", "arcp"}


def kernel(function: F) -> F:
    """Compiles at the first call, and keeps the result on disk. It runs without the GIL.

    Numba notices changes to the kernel's own file only. So a kernel takes no constant and calls no
    kernel from another file; what it needs from there comes as an argument. It fills tables that it
    is given, since one that it made would have a copy of its type, which is slow to pass on.
    """
    return cast(
        F, numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_ARITHMETIC)(function)
    )


def inlined(function: F) -> F:
    """For a part of a kernel, which Python never calls."""
    return _part(function, _ARITHMETIC)


def inlined_finite(function: F) -> F:
    """The same where no NaN can occur, which makes `min` and `max` one instruction each."""
    return _part(function, _ARITHMETIC | {"nnan", "nsz"})


def _part(function: F, arithmetic: set[str]) -> F:
    bare: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    compiler = numba.njit(forceinline=True, error_model="numpy", fastmath=arithmetic, **bare)
    return cast(F, compiler(function))
