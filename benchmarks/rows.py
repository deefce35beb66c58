"""What a benchmark reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    case: str
    unit: str
    ours: float
    peer: float
    peer_name: str
    ratio: float


# Takes its own name, which is that of its first row.
Case = Callable[[str], Iterable[Row]]


def against_best(case: str, unit: str, ours: float, peers: dict[str, float]) -> Row:
    """More is better for a rate and for decibels, and less for any other unit."""
    more = unit.endswith(("/s", "dB"))
    name = (max if more else min)(peers, key=peers.__getitem__)
    ratio = ours / peers[name] if more else peers[name] / ours
    return Row(case, unit, float(f"{ours:.3g}"), float(f"{peers[name]:.3g}"), name, round(ratio, 2))
