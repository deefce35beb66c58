"""How far a replay has come, exactly enough to go on from there after a restart."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sensorloop.batch import TIME, Ints
from sensorloop.encodings import VIDEO
from sensorloop_replay.cues import Cues


class Place(NamedTuple):
    """Each clock has its own: one that lags has samples left from before the replay's position."""

    time_ns: int
    """Of its last sample that was played, as recorded."""
    ties: int = 0
    """How many it has played with that time, less those that a new publisher has to repeat."""


Places = Mapping[str, Place]


class Progress(NamedTuple):
    """Of the first cue that has not been played."""

    lap: int
    position_ns: int
    elapsed_ns: int
    places: Places


def advanced(places: Places, cues: Cues, recorded_ns: Ints, names: Container[str]) -> Places:
    """The places once `cues` have been played. Only the channels in `names` are recorded ones."""
    result = dict(places)
    clocks = [channel.clock if channel.name in names else None for channel, _ in cues.sources]
    for clock in places.keys() & clocks:
        own = cues.on([other == clock for other in clocks])
        if own.any() and (last_ns := int(recorded_ns[own].max())) >= places[clock].time_ns:
            ties = np.count_nonzero(own & (recorded_ns == last_ns) & _played_once(cues))
            before = places[clock].ties * (last_ns == places[clock].time_ns)
            result[clock] = Place(last_ns, before + int(ties))
    return result


def unplayed(chunks: Iterable[Cues], places: Places) -> Iterator[Cues]:
    """Less the samples that were played at the very time of their clock's place."""
    left = {clock: place.ties for clock, place in places.items() if place.ties}
    for cues in chunks:
        for clock, ties in left.items():
            if ties:
                own = cues.on([channel.clock == clock for channel, _ in cues.sources])
                tied = own & (cues.rows[:, TIME] == places[clock].time_ns) & _played_once(cues)
                tied &= tied.cumsum() <= ties
                cues, left[clock] = cues[~tied], ties - int(tied.sum())
        if cues:
            yield cues


def _played_once(cues: Cues) -> np.typing.NDArray[np.bool_]:
    return cues.on([not (c.latched or c.encoding in VIDEO) for c, _ in cues.sources])
