"""How late samples were handed over, as a histogram of bounded size."""

import math
from collections import Counter
from collections.abc import Iterable

from sensorloop.v1 import bus_pb2 as pb

SIGNIFICANT_BITS = 5
_MOST = 1 << 50


class Lateness:
    """Percentiles err upwards, by a sixteenth at most. One thread writes it, and any reads it."""

    def __init__(self, values_ns: Iterable[int] = ()) -> None:
        self._counts: Counter[int] = Counter()
        self.max_ns = 0
        self.add(values_ns)

    @property
    def samples(self) -> int:
        return sum(dict(self._counts).values())

    def add(self, values_ns: Iterable[int]) -> None:
        for value_ns, count in Counter(values_ns).items():
            self._counts[_rounded_up(value_ns)] += count
            self.max_ns = max(self.max_ns, value_ns)

    def add_punctual(self, count: int) -> None:
        self._counts[0] += count

    def merge(self, other: pb.Lateness) -> None:
        """It may come from anybody, so its buckets are rounded again."""
        for value_ns, count in other.counts.items():
            bucket = _rounded_up(min(value_ns, _MOST))
            self._counts[bucket] = min(self._counts[bucket] + count, _MOST)
        self.max_ns = max(self.max_ns, other.max_ns)

    def percentile_ns(self, percent: float) -> int:
        """The least lateness that so many of the samples keep within; 0 if there are none."""
        left = math.ceil(self.samples * percent / 100)
        for bucket, count in sorted(dict(self._counts).items()):
            if (left := left - count) <= 0:
                return min(bucket, self.max_ns)
        return 0

    def to_proto(self) -> pb.Lateness:
        return pb.Lateness(counts=self._counts, max_ns=self.max_ns)


def _rounded_up(value: int) -> int:
    shift = max(0, value.bit_length() - SIGNIFICANT_BITS)
    return -(-value >> shift) << shift
