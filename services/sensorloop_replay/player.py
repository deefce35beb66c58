"""When cues are sent: ahead of their due times, as fast as they go, in lockstep, or one by one."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from sensorloop.batch import DUE, PUBLISH
from sensorloop.bus.wire import MAX_BATCH_SAMPLES
from sensorloop_replay.clock import ReplayClock
from sensorloop_replay.cues import ELAPSED, Cues
from sensorloop_replay.lineup import Lineup
from sensorloop_replay.output import Output
from sensorloop_replay.progress import Progress

# A sample is sent this long before it is due, and with it those of the next stretch.
LEAD_NS, WINDOW_NS = 40_000_000, 20_000_000
# How long a caller waits to see its step sent, which a subscriber that is full can prevent.
STEP_SECONDS = 2.0


@dataclass
class _Steps:
    left: int
    channels: set[str] | None
    """The recorded names of those that count; None for all."""


class Player:
    """One thread runs it. Others change the clock, the lineup or the faults under `changed`.

    That is never held during a wait for subscribers, so one of them can steer the replay.
    """

    def __init__(self, clock: ReplayClock, lineup: Lineup, output: Output, lockstep: bool) -> None:
        self.changed = threading.Condition()
        self.finished = False
        self._clock, self._lineup, self._output, self._lockstep = clock, lineup, output, lockstep
        self.stopping = self._awaiting = False
        # While cues are on their way to the bus: the progress before them.
        self._unsent: Progress | None = None
        self._steps: list[_Steps] = []
        # In lockstep, the bus is given as many steps at a time as took a window's time before.
        self._most = 1 if lockstep else MAX_BATCH_SAMPLES

    def run(self, after_each: Callable[[], None]) -> None:
        """Returns at the end or at `stop`, once what was sent ahead has played out."""
        try:
            while cues := self._next():
                started_ns = self._clock.now()
                self._output.send(cues)
                self._sent(awaiting=self._lockstep)
                if self._lockstep:
                    self._output.await_steps()
                    fitting = len(cues) * WINDOW_NS // (self._clock.now() - started_ns + 1)
                    self._most = min(max(fitting, 1), 2 * self._most, MAX_BATCH_SAMPLES)
                    self._sent(awaiting=False)
                after_each()
        finally:
            self.stop()
            self.play_out()

    def stop(self) -> None:
        with self.changed:
            self.stopping = True
            self.changed.notify_all()

    def step(self, count: int, channels: set[str] | None) -> None:
        """Called under `changed`, while the clock is paused."""
        self._steps.append(_Steps(count, channels))
        self.changed.notify_all()
        self.changed.wait_for(
            lambda: self.stopping or self._awaiting or not (self._steps or self._unsent),
            STEP_SECONDS,
        )

    def progress(self) -> Progress:
        """Of the first cue that has not been sent."""
        return self._unsent or self._lineup.progress()

    def cancel_steps(self) -> None:
        self._steps.clear()

    def play_out(self) -> None:
        time.sleep(max(0, self._clock.last_due_ns - self._clock.now()) / 1e9)

    def _sent(self, awaiting: bool) -> None:
        with self.changed:
            self._unsent, self._awaiting = None, awaiting
            self.changed.notify_all()

    def _next(self) -> Cues | None:
        clock = self._clock
        with self.changed:
            while not self.stopping:
                if clock.paused and not self._steps:
                    self.changed.wait()
                    continue
                next_ns, progress = self._lineup.next_ns(), self._lineup.progress()
                clock.lead_ns = 0 if self._lockstep else LEAD_NS + self._lineup.work_ns
                if next_ns is not None and clock.timed:
                    wait_ns = clock.wait_ns(next_ns)
                else:
                    wait_ns = clock.last_due_ns - clock.now()
                if wait_ns > 0:
                    self.changed.wait(wait_ns / 1e9)
                elif next_ns is None:
                    self.finished = True
                    break
                elif cues := self._take(next_ns):
                    self._unsent = progress
                    return self._stamped(cues)
                else:
                    # Faults have dropped or delayed them all, and may go on doing so.
                    self.changed.wait(1e-6)
        return None

    def _take(self, next_ns: int) -> Cues:
        clock = self._clock
        if clock.timed:
            if self._lockstep:
                return self._lineup.take(max(next_ns, clock.elapsed_at(clock.now())), self._most)
            return self._lineup.take(next_ns + round(WINDOW_NS * clock.rate), self._most)
        if not clock.paused:
            return self._lineup.take(math.inf, self._most)
        steps = self._steps[0]
        cues = self._lineup.take(math.inf, min(steps.left, self._most))
        counting = [steps.channels is None or c.name in steps.channels for c, _ in cues.sources]
        steps.left -= int(cues.on(counting).sum())
        if not steps.left:
            del self._steps[0]
        return cues

    def _stamped(self, cues: Cues) -> Cues:
        due_ns = self._clock.commit(cues.rows[:, ELAPSED])
        cues.rows[:, PUBLISH] = due_ns + (time.time_ns() - self._clock.now())
        cues.rows[:, DUE] = due_ns if self._clock.timed and not self._lockstep else 0
        return cues
