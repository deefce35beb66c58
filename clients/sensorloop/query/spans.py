"""Events: the spans of time in which an expression is true."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sensorloop.errors import InvalidError
from sensorloop.query.expression import Expression
from sensorloop.query.operations import truth
from sensorloop.query.stream import Values
from sensorloop.rec.recording import Recording


class Event(NamedTuple):
    start_ns: int
    end_ns: int
    """The time of its last true sample."""
    samples: int


def events(
    recording: Recording,
    expression: Expression | str,
    start_ns: int | None = None,
    end_ns: int | None = None,
    *,
    merge_ns: int = 0,
    min_duration_ns: int = 0,
) -> Iterator[Event]:
    """Each run of true samples. Those less than `merge_ns` apart are one, before short ones go."""
    if not (merge_ns >= 0 and min_duration_ns >= 0):
        raise InvalidError("the time within which events merge, and their least duration, are >= 0")
    expression = expression if isinstance(expression, Expression) else Expression(expression)
    return spans(expression.over(recording, start_ns, end_ns), merge_ns, min_duration_ns)


def spans(chunks: Iterable[Values], merge_ns: int = 0, min_duration_ns: int = 0) -> Iterator[Event]:
    found = _runs(chunks, merge_ns)
    return (
        (e for e in found if e.end_ns - e.start_ns >= min_duration_ns) if min_duration_ns else found
    )


def _runs(chunks: Iterable[Values], merge_ns: int) -> Iterator[Event]:
    last: Event | None = None
    running = False
    for times, values, _ in chunks:
        rows = np.flatnonzero(truth(values))
        if len(rows):
            times = times[rows]
            apart = (np.diff(rows) > 1) & (np.diff(times) >= merge_ns)
            firsts = np.concatenate([[0], np.flatnonzero(apart) + 1])
            ends = np.append(firsts[1:], len(rows))
            columns = times[firsts], times[ends - 1], ends - firsts
            found = list(map(Event, *(column.tolist() for column in columns)))
            first = found[0]
            if last and ((running and rows[0] == 0) or first.start_ns - last.end_ns < merge_ns):
                found[0] = Event(last.start_ns, first.end_ns, last.samples + first.samples)
            elif last:
                yield last
            last = found.pop()
            yield from found
        running = bool(len(rows)) and rows[-1] == len(values) - 1
    if last:
        yield last
