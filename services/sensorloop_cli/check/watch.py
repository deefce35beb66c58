"""Who takes part in a run: when they are ready, and whether one has crashed or hangs."""

import time
from collections import Counter
from contextlib import suppress

from sensorloop.bus.connection import Connection
from sensorloop.errors import Error, UnavailableError, WaitError
from sensorloop.v1.bus_pb2 import SubscriberStatus
from sensorloop_cli.check.algorithm import Algorithm, ending
from sensorloop_cli.check.case import Case

READY_CHECK_SECONDS, LATE_CHECK_SECONDS = 0.005, 0.25
# How long a program that has closed its subscription gets to show that it has crashed.
EXIT_SECONDS = 5.0


class Watch:
    def __init__(self, loop: Connection, algorithm: Algorithm | None, case: Case) -> None:
        self._loop, self._algorithm, self._case = loop, algorithm, case
        self._participants: list[SubscriberStatus] = []
        self._has_begun = False
        self._checked_at = time.monotonic()
        self.strays: dict[str, str] = {}
        """The channels whose samples no step waits for, with their publishers."""

    @property
    def patterns(self) -> list[str]:
        """All that the participants take."""
        return list(dict.fromkeys(p for s in self._participants for p in s.start.patterns))

    @property
    def own_patterns(self) -> list[str]:
        """All that the algorithm takes."""
        return list(dict.fromkeys(p for _, *some in self._own(self._participants) for p in some))

    def await_start(self) -> None:
        """Returns when each of the algorithm's connections asks for its first sample."""
        case, started = self._case, time.monotonic()
        while True:
            self._participants = self._subscribers()
            own = [s for s in self._participants if not s.start.job]
            waiting = {s.start.client for s in own} - {s.start.client for s in own if s.asking}
            if not self._algorithm or (len(own) >= case.subscribers and not waiting):
                self._has_begun = True
                return
            if self._algorithm.status(READY_CHECK_SECONDS) is not None:
                raise Error("the algorithm has not asked for a sample")
            if time.monotonic() - started > case.start_timeout_s:
                raise WaitError(
                    f"the algorithm is not ready after {case.start_timeout_s:g} s: it has "
                    f"{len(own)} of {case.subscribers} subscriptions, and has to ask for a sample"
                )

    def during_step(self, waited: float) -> None:
        if waited > self._case.timeout_s:
            slow = [s.start.client for s in self._subscribers() if s.awaited_by]
            raise WaitError(
                f"{', '.join(slow) or 'the algorithm'} has not finished a step in "
                f"{self._case.timeout_s:g} s"
            )
        if time.monotonic() - self._checked_at > LATE_CHECK_SECONDS:
            self._look()

    def at_end(self) -> None:
        """One that has left after its last sample may have done so in an exception."""
        if self._algorithm and self._algorithm.status(EXIT_SECONDS if self._look() else 0):
            raise Error("the algorithm has failed")

    def explain(self, error: Error) -> str:
        """The cause of a run's end. An algorithm that hangs is made to say where."""
        if not self._algorithm:
            return str(error)
        if isinstance(error, WaitError):
            self._algorithm.abort()
            return str(error)
        left = False
        with suppress(UnavailableError):
            left = bool(self._own(self._participants) - self._own(self._subscribers(refuse=False)))
        status = self._algorithm.status(EXIT_SECONDS if left else 0)
        if status is None:
            return str(error)
        return f"the algorithm {ending(status)}" + " before the drive's end" * (not status)

    def _look(self) -> bool:
        """Whether a subscription of the algorithm's has gone. A new one is not waited for."""
        self._checked_at, now = time.monotonic(), self._subscribers()
        for client, *patterns in _counted(now) - _counted(self._participants):
            raise Error(
                f"{client} has subscribed to {', '.join(patterns)} after the start; "
                "subscribe before asking for a sample, or set subscribers"
            )
        return bool(self._own(self._participants) - self._own(now))

    def _subscribers(self, refuse: bool = True) -> list[SubscriberStatus]:
        bus = self._loop.channels()
        found = [s for s in bus.subscribers if s.start.client != self._loop.client]
        waited_for = {"", self._loop.client, *(s.start.client for s in self._participants)}
        for status in bus.channels if self._has_begun else ():
            if status.publisher not in waited_for and not status.channel.latched:
                self.strays[status.channel.name] = status.publisher
        for subscriber in found if refuse else ():
            if subscriber.start.latest:
                raise Error(
                    f"{subscriber.start.client} takes only the latest samples, so what it gets "
                    "would depend on its speed; subscribe without latest"
                )
        return found

    @staticmethod
    def _own(subscribers: list[SubscriberStatus]) -> Counter[tuple[str, ...]]:
        return _counted([s for s in subscribers if not s.start.job])


def _counted(subscribers: list[SubscriberStatus]) -> Counter[tuple[str, ...]]:
    return Counter((s.start.client, *s.start.patterns) for s in subscribers)
