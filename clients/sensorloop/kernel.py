"""Compiling a function with Numba."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-add and reciprocals are allowed. NaN and infinity keep their meaning.
_ARITHMETIC = {"contract", "arcp"}


class _Cache(FunctionCache):
    """Numba's own first imports all that compiling needs, which takes 0.3 s. Loading needs none."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]


def kernel(function: F, **options: Any) -> F:
    """Compiles at the first call, and keeps the result on disk. It runs without the GIL.

    A kernel fills tables that it is given, since one that it made would have a copy of its type,
    which is slow to pass on. It takes constants only from files whose parts it calls.
    """
    # Numba notices changes to the kernel's own file only, and names what it keeps after the kernel.
    sources = b"".join(Path(name).read_bytes() for name in sorted(_files(function, set())))
    function.__qualname__ += f"_{zlib.crc32(sources):08x}"
    compiler = numba.njit(nogil=True, error_model="numpy", fastmath=_ARITHMETIC, **options)
    compiled: Any = compiler(function)
    compiled._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return cast(F, compiled)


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
