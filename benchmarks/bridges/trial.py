"""A bus with a subscriber in another process, and a clock for a simulator's own share."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import sensorloop
from benchmarks.processes import hear, services, started
from sensorloop.bridges.simulators.feed import Feed


class Stopwatch:
    """Sums the time that is spent in the functions that it has wrapped."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


@contextmanager
def checked_feed() -> Iterator[Feed]:
    """Fails unless a subscriber gets every sample that is published."""
    with (
        services() as (port, _),
        started(_subscribe, address := f"127.0.0.1:{port}") as (subscriber, _),
    ):
        with sensorloop.connect(address) as loop:
            yield (feed := Feed(loop, lambda _: None, live=False))
        sent = {name: tally.samples for name, tally in feed.tallies.items() if tally.samples}
        subscriber.send(sum(sent.values()))
        assert hear(subscriber) == sent, "the subscriber has not got what was published"


def _subscribe(address: str, pipe: Connection) -> None:
    counts: Counter[str] = Counter()
    with sensorloop.connect(address) as loop, loop.subscribe() as samples:
        pipe.send("ready")
        expected = None
        while counts.total() != expected:
            if samples.wait(0.1):
                counts[next(samples).channel] += 1
            elif pipe.poll():
                expected = pipe.recv()
        pipe.send(dict(counts))
