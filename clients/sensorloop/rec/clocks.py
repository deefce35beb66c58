"""Which of a recording's stored readings relates each clock to the host's."""

from collections.abc import Iterable, Mapping

from sensorloop.channel import Channel

# A time on some clock, and the host's time at that moment.
Reading = tuple[int, int]


def latched_clocks(sampled: Iterable[Channel]) -> set[str]:
    """The clocks on which all these channels are latched, and so may have been read long ago."""
    channels = list(sampled)
    return {c.clock for c in channels} - {c.clock for c in channels if not c.latched}


def first_readings(files: Iterable[tuple[Mapping[str, Reading], set[str]]]) -> dict[str, Reading]:
    """From each file's readings and its `latched_clocks`, whose readings are the last resort."""
    first: dict[str, Reading] = {}
    sure: dict[str, Reading] = {}
    for readings, latched in files:
        for clock, reading in readings.items():
            first.setdefault(clock, reading)
            if clock not in latched:
                sure.setdefault(clock, reading)
    return first | sure
