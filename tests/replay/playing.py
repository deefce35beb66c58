"""What the replay's tests share."""

import time

import numpy as np

from sensorloop import Flag, Recording, layouts
from tests.processes import PATIENCE

MS = 1_000_000
ZERO_NS = 100_000 * MS
POINTS = np.array([(n, -n, 1 + n / 10, 0.5) for n in range(6)], layouts.POINT)


def to_the_end(samples, each=None):
    """All samples, until the publishers have gone."""
    taken, deadline = [], time.monotonic() + PATIENCE
    while not samples.ended:
        assert time.monotonic() < deadline, "the replay did not end"
        if samples.wait(0.01):
            taken.append(next(samples))
            if each:
                each(taken[-1])
    return taken


def played(loop, recording, /, *patterns, **fields):
    """The samples of a whole replay, unlimited unless a rate is given."""
    with loop.subscribe(*patterns) as samples:
        replay = loop.replays.start(recording, **{"rate": "unlimited", **fields})
        taken = to_the_end(samples)
    assert not [f for f in replay.wait(PATIENCE).failures if not is_about_speed(f)]
    return taken


def is_about_speed(failure):
    return any(words in failure for words in ("us late", "out of phase", "keep the rate"))


def recorded(up, recording, *patterns):
    return list(Recording(up.data / recording).samples(*patterns))


def essence(samples):
    return [
        (s.channel, s.sequence, s.time_ns, s.flags, s.missed, bytes(s.payload)) for s in samples
    ]


def on(channel, samples):
    return [sample for sample in samples if sample.channel == channel]


def sequences(samples):
    return [sample.sequence for sample in samples]


def flagged(samples):
    return [sample.sequence for sample in samples if sample.flags & Flag.INJECTED]
