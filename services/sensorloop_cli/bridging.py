"""`bridge`: a simulator onto the bus, until it stops or Ctrl-C."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TextIO

import sensorloop
from sensorloop.bridges.simulators.feed import Feed
from sensorloop_cli.output import note, print_json, print_table, printable
from sensorloop_cli.signals import stop_signal


@contextmanager
def bridge(
    address: str | None, simulator: str, as_json: bool, *, live: bool
) -> Iterator[tuple[Feed, threading.Event, Callable[[str], None]]]:
    """The feed, the signal to stop, and a function to call once the simulator is open."""

    def ready(place: str) -> None:
        print(printable(f"ready: {place}"), file=sys.stderr if as_json else output, flush=True)

    with (
        own_output() as output,
        sensorloop.connect(address, name=f"the bridge to {simulator}") as loop,
    ):
        feed = Feed(loop, note, live=live)
        yield feed, stop_signal(), ready
        feed.unlatch()
    _report(feed, as_json)


@contextmanager
def own_output() -> Iterator[TextIO]:
    """Standard output, while all that a simulator in this process prints goes to standard error."""
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as output:
        os.dup2(2, 1)
        try:
            yield output
        finally:
            sys.stdout.flush()
            os.dup2(output.fileno(), 1)


def _report(feed: Feed, as_json: bool) -> None:
    tallies = sorted(feed.tallies.items())
    if as_json:
        print_json({"channels": {name: asdict(tally) for name, tally in tallies}})
    elif not tallies:
        print("nothing came")
    else:
        print_table(
            ["channel", ">samples", ">Hz", ">missed", ">repeats left out", ">invalid"],
            [
                (n, t.samples, f"{t.rate_hz:.1f}", t.missed, t.repeats, t.invalid)
                for n, t in tallies
            ],
        )
