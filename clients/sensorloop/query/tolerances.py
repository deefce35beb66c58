"""How far values may differ, and which are left out."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError
from sensorloop.query.fields import COMPONENTS, Mask

_INDEX = re.compile(r"\[\d+\]")
_COMPONENT = re.compile(r"\[([0-3])\]$")
_STEP = re.compile(r"(?=[.\[])")
IGNORED: Final = None
# Up to so many numbers of an array can each have a tolerance of their own.
MOST_NAMED_ITEMS = 64


class Tolerances:
    """A pattern fits `channel.field` or `field`, with or without indices, and all within it."""

    def __init__(
        self,
        absolute: float | Mapping[str, float],
        relative: float,
        ignore: Iterable[str],
        min_psnr: float | None,
    ) -> None:
        self._by_field = dict(absolute) if isinstance(absolute, Mapping) else {"*": absolute}
        self.relative, self.min_psnr = relative, min_psnr
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        for value in *self._by_field.values(), relative, min_psnr or 0:
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise InvalidError(f"a tolerance is a number of at least 0, not {value!r:.60}")
        self.of = lru_cache(maxsize=1 << 16)(self._of)

    def ignores(self, channel: str) -> bool:
        return any(_fits(channel, pattern) for pattern in self._ignore)

    def _of(self, channel: str, field: str) -> float | None:
        """That of the longest pattern that fits; None if the field is ignored."""
        by_letter = _COMPONENT.sub(lambda index: f".{COMPONENTS[int(index[1])]}", field)
        spellings = {field, by_letter, _INDEX.sub("", field), _INDEX.sub("", by_letter)}
        paths = {
            whole[: step.start()]
            for whole in (f"{spelling}." for spelling in spellings)
            for step in _STEP.finditer(whole)
        }
        paths |= {channel, *(f"{channel}.{path}" for path in paths)}

        def fits(pattern: str) -> bool:
            return any(_fits(path, pattern) for path in paths)

        if any(map(fits, self._ignore)):
            return IGNORED
        return self._by_field.get(max(filter(fits, self._by_field), key=len, default=""), 0)

    def beyond(
        self,
        channel: str,
        field: str,
        a: NDArray[Any],
        b: NDArray[Any],
        axes: int,
        exact: bool = False,
    ) -> Mask:
        """The first `axes` go through records, and the others through one field's numbers."""
        shape = a.shape[axes:]
        places = np.ndindex(shape) if math.prod(shape) <= MOST_NAMED_ITEMS else [()]
        beyond = np.zeros(a.shape, bool)
        for at in places:
            if (absolute := self.of(channel, field + indices(at))) is IGNORED:
                continue
            x, y = a[..., *at], b[..., *at]
            if (unequal := x != y).any():
                strict = exact or a.dtype == bool
                beyond[..., *at] = unequal if strict else unequal & ~self._near(x, y, absolute)
        return beyond

    def _near(self, a: NDArray[Any], b: NDArray[Any], absolute: float) -> Mask:
        """Of numbers that are not equal. NaN is near NaN, and infinity near nothing."""
        near: Mask = (a != a) & (b != b)
        if absolute or self.relative:
            with np.errstate(all="ignore"):
                allowed = absolute + (self.relative and self.relative * np.abs(a, dtype=float))
                apart = distance(a, b)
                near |= (apart <= allowed) & (apart < math.inf)
        return near


def indices(at: Iterable[Any]) -> str:
    return "".join(f"[{index}]" for index in at)


def distance(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Exact for integers, as float64 would not be for times in ns."""
    common = np.result_type(a, b)
    if common.kind in "iu":
        return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(f"u{common.itemsize}")
    return np.asarray(np.abs(np.subtract(a, b, dtype=float)))


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]"))
