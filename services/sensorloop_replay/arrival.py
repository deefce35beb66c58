"""Reading a stretch of a recording: in time order on each clock, and by arrival across clocks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from sensorloop.batch import ARRIVAL
from sensorloop.channel import Channel
from sensorloop.rec.selection import EARLIEST_NS
from sensorloop_replay.cues import POSITION, Cues
from sensorloop_replay.progress import Places, unplayed
from sensorloop_replay.timeline import Timeline


def read(
    timeline: Timeline, channels: Sequence[Channel], start_ns: int | None, places: Places
) -> Iterator[Cues]:
    """Cues with rising positions, none empty. What leads up to the start comes first.

    A clock that has a place goes on from there, and any other from `start_ns`.
    """
    clocks: dict[str, set[str]] = {}
    for channel in channels:
        # One that has changed its clock stays with the first, since it is read by its name.
        clock = timeline.recording.channels[channel.name].clock
        clocks.setdefault(clock, set()).add(channel.name)
    if len(clocks) > 1 and timeline.interleaved:
        lanes = (_in_time(timeline, names, start_ns, places) for names in clocks.values())
        return _by_arrival([_slots(unplayed(lane, places)) for lane in lanes])
    names = set().union(*clocks.values())
    return unplayed(_in_time(timeline, names, start_ns, places) if names else (), places)


def _in_time(
    timeline: Timeline, names: set[str], start_ns: int | None, places: Places
) -> Iterator[Cues]:
    recording = timeline.recording
    clocks = {c.clock for s in recording.segments for c in s.channels.values() if c.name in names}
    shift = next((shift for clock, shift in timeline.shifts.items() if clock in clocks), 0)
    if len(clocks) == 1 and (place := places.get(min(clocks))):
        start_ns = place.time_ns + shift
    for group in recording.groups(
        names,
        start_ns=None if start_ns is None else start_ns - shift,
        end_ns=timeline.end_ns - shift if timeline.is_cut else None,
        latched=True,
    ):
        cues = Cues.of(group.batches)
        cues.rows[:, POSITION] = group.times_ns + shift
        yield cues if group.order is None else cues[group.order]


def _slots(chunks: Iterable[Cues]) -> Iterator[Cues]:
    """A clock keeps the places at which its samples arrived, and fills them in time order."""
    for cues, following in pairwise(chain(chunks, [None])):
        assert cues is not None
        arrivals = cues.rows[:, ARRIVAL]
        arrivals.sort()
        if following:
            # Or one sample with a wrong stamp, sorted far ahead, would hold up its whole clock.
            np.minimum(arrivals, following.rows[:, ARRIVAL].min(), out=arrivals)
        yield cues


def _by_arrival(clocks: list[Iterator[Cues]]) -> Iterator[Cues]:
    heads = {clock: cues for clock in clocks if (cues := next(clock, None))}
    position_ns = EARLIEST_NS
    while heads:
        horizon = min(cues.rows.item(-1, ARRIVAL) for cues in heads.values())
        parts = []
        for clock, cues in list(heads.items()):
            count = cues.count_until(ARRIVAL, horizon)
            parts.append(cues[:count])
            if rest := cues[count:] or next(clock, None):
                heads[clock] = rest
            else:
                del heads[clock]
        merged = Cues.merged(parts, ARRIVAL)
        # Where clocks disagree, the one that is ahead sets the pace.
        positions = np.maximum.accumulate(np.maximum(merged.rows[:, POSITION], position_ns))
        merged.rows[:, POSITION], position_ns = positions, positions.item(-1)
        yield merged
