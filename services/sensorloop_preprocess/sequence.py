"""How a camera's samples follow each other: gaps, seeks, and sets of exposures."""

import enum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sensorloop.errors import InvalidError
from sensorloop.sample import Sample

# A pause of this many declared periods is a gap. One that is this long as well is a seek.
GAP_PERIODS = 2.5
SEEK_NS = 1_000_000_000


class Break(enum.Enum):
    GAP = enum.auto()
    SEEK = enum.auto()


class Continuity:
    def __init__(self) -> None:
        self._last: tuple[int, int] | None = None
        self._stride = 1

    def step(self, sample: Sample, after_gap: bool) -> Break | None:
        """What lies between the last sample and this one."""
        last, self._last = self._last, (sample.sequence, sample.time_ns)
        if last is None:
            return None
        stride, pause_ns = sample.sequence - last[0], sample.time_ns - last[1]
        # A channel that is derived from every nth frame has a steady stride.
        skipped, self._stride = stride not in (1, self._stride), stride
        rate_hz = sample.info.rate_hz
        late = pause_ns * rate_hz > GAP_PERIODS * 1e9 if rate_hz else pause_ns > SEEK_NS
        if pause_ns < 0 or stride < 0 or (late and pause_ns > SEEK_NS):
            return Break.SEEK
        return Break.GAP if after_gap or skipped or late else None


class Bracket(NamedTuple):
    frames: list[NDArray[Any]]
    source: Sample


class Brackets:
    """Cuts the sequence numbers into sets, from the first that it sees."""

    def __init__(self, exposures: int) -> None:
        self._exposures = exposures
        self._origin: int | None = None
        self._held: list[tuple[Sample, NDArray[Any]]] = []

    def add(self, sample: Sample) -> Bracket | None:
        """The set that this completes. It raises once for each set that is short of a frame."""
        if self._exposures == 1:
            return Bracket([sample.array()], sample)
        before = self._held
        rewound = bool(before) and sample.sequence <= before[-1][0].sequence
        if self._origin is None:
            self._origin = sample.sequence
        ended = rewound or (bool(before) and self._first_of(before[0][0]) != self._first_of(sample))
        self._held = [*([] if ended else before), (sample, sample.array())]
        if ended:
            raise self._missing([held for held, _ in before])
        if len(self._held) < self._exposures:
            return None
        samples, frames = map(list, zip(*self._held, strict=True))
        self._held = []
        lengths = [one.exposure_ns for one in samples if one.exposure_ns]
        if len(set(lengths)) < len(lengths):
            raise InvalidError(
                f"{sample.channel}: an exposure is missing: frames {samples[0].sequence} to "
                f"{sample.sequence} took {', '.join(f'{n / 1e6:g}' for n in lengths)} ms"
            )
        flags = reduce(or_, (one.flags for one in samples))
        return Bracket(frames, sample._replace(flags=flags))

    def finish(self) -> None:
        if held := [sample for sample, _ in self._held]:
            raise self._missing(held)

    def _first_of(self, sample: Sample) -> int:
        return sample.sequence - (sample.sequence - (self._origin or 0)) % self._exposures

    def _missing(self, held: list[Sample]) -> InvalidError:
        first = self._first_of(held[0])
        return InvalidError(
            f"{held[0].channel}: an exposure is missing: of the {self._exposures} frames from "
            f"{first} on, there are only {', '.join(str(one.sequence) for one in held)}"
        )
