"""Cues on their way through the faults, until their turn has come."""

from collections import Counter

import numpy as np

from sensorloop.batch import MISSED, Ints
from sensorloop_replay.cues import ELAPSED, RANK, Cues
from sensorloop_replay.faults.injector import Injector


class Backlog:
    def __init__(self, injector: Injector) -> None:
        self.delayed = Cues.of([])
        self._injector = injector
        self._ranks = 0

    @property
    def idle(self) -> bool:
        """Whether `advance` would give cues back as they are."""
        return not (self._injector.active or self.delayed)

    def advance(
        self, cues: Cues, recorded_ns: Ints, until_ns: float, most: int, last: bool = False
    ) -> Cues:
        """Takes the next cues, and gives up to `most` that are played by an elapsed time.

        No later cue may come before that time. After the `last`, faults give up what they hold.
        """
        cues.rows[:, RANK] = np.arange(self._ranks, self._ranks + len(cues))
        self._ranks += len(cues)
        last_ns = cues.rows.item(-1, ELAPSED) if cues else 0
        parts = [self.delayed, *self._injector.apply(cues, recorded_ns)]
        if last:
            parts.append(self._injector.finish(last_ns, self._ranks - 1))
        cues = Cues.merged(parts, ELAPSED, RANK)
        count = min(most, cues.count_until(ELAPSED, until_ns))
        self.delayed = cues[count:]
        return cues[:count]

    def unsent(self) -> Counter[str]:
        """By channel: what faults have dropped or delayed, and no later sample has reported."""
        return self._injector.losses() + _counted(self.delayed)

    def losses(self) -> Counter[str]:
        """For the end: those, and the ones that faults still hold."""
        return self.unsent() + _counted(self._injector.flush())

    def clear(self) -> None:
        self.delayed = Cues.of([])
        self._injector.reset()


def _counted(cues: Cues) -> Counter[str]:
    counts: Counter[str] = Counter()
    for channel, rows, _ in cues.batches():
        counts[channel.name] += len(rows) + int(rows[:, MISSED].sum())
    return counts
