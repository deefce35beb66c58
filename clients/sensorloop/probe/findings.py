"""What the probe can find, and how strict it is."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

KINDS = (
    "repeated",
    "gap",
    "backwards",
    "sequence-reused",
    "publish-time-as-stamp",
    "zero-exposure",
    "clock-mismatch",
    "drift",
    "invalid",
    "torn",
)


class Limits(NamedTuple):
    latency_ns: int = 100_000_000
    """By how much a channel may be later than the others on its clock, beyond its exposure."""
    drift_ppm: float = 10
    needs_exposure: bool = False
    """True to find every camera that gives none."""


class Finding(NamedTuple):
    channel: str
    kind: str
    samples: NDArray[np.intp]
    """Those that show it, counted in the order of their arrival."""
    detail: str


def found(channel: str, kind: str, where: NDArray[Any], detail: str) -> Iterator[Finding]:
    """A finding, if the mask `where` has any sample."""
    if len(samples := np.flatnonzero(where)):
        yield Finding(channel, kind, samples, detail)
