"""Compiling a function with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles at the first call, and keeps the result on disk. It runs without the GIL.

    Numba notices changes to the kernel's own file only. So a kernel takes no constant and calls no
    kernel from another file; what it needs from there comes as an argument.
    """
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: F) -> F:
    """For a part of a kernel, which Python never calls."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(forceinline=True, error_model="numpy", **options)(function))
