"""Compiling a function with Numba."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending

F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-add and reciprocals are allowed. NaN and infinity keep their meaning.
_ARITHMETIC = {"contract", "arcp"}


def kernel(function: F, **options: Any) -> F:
    """Compiles at the first call, and keeps the result on disk. It runs without the GIL.

    A kernel fills tables that it is given, since one that it made would have a copy of its type,
    which is slow to pass on. It takes constants only from files whose parts it calls.
    """
    # Numba notices changes to the kernel's own file only, and names what it keeps after the kernel.
    sources = b"".join(Path(name).read_bytes() for name in sorted(_files(function, set())))
    function.__qualname__ += f"_{zlib.crc32(sources):08x}"
    compiler = numba.njit(
        cache=True, nogil=True, error_model="numpy", fastmath=_ARITHMETIC, **options
    )
    return cast(F, compiler(function))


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


def _files(function: Any, found: set[str]) -> set[str]:
    """Its own, and those of the compiled functions that its module can call."""
    if function.__code__.co_filename not in found:
        found.add(function.__code__.co_filename)
        for value in function.__globals__.values():
            if numba.extending.is_jitted(value):
                _files(value.py_func, found)
    return found
