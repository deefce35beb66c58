"""Simulators that run by themselves, in another process."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from sensorloop.bridges.capture import POLL_SECONDS
from sensorloop.bridges.simulators.feed import Feed, Reading
from sensorloop.errors import UnavailableError

RECONNECT_SECONDS = 2.0

Readings = Generator[Reading, None, None]
Stream = Callable[[threading.Event], Readings]
"""Connects and gives readings. It returns soon after the event is set, or raises `Gone`."""


class Gone(UnavailableError):
    """The simulator does not answer, for now."""


def follow(
    streams: Sequence[Stream],
    feed: Feed,
    stop: threading.Event,
    *,
    seconds: float | None = None,
    reconnect_seconds: float = RECONNECT_SECONDS,
    on_contact: Callable[[], None] = lambda: None,
) -> None:
    """Runs each stream on a thread of its own, and starts it again when it raises `Gone`.

    All end when one does: at `stop`, after `seconds` of simulation time, with an error, or when
    the simulator has been gone for `reconnect_seconds`. That is an error only if it never came.
    `on_contact` is called at the very first reading.
    """
    over, contact = threading.Event(), threading.Lock()

    def run(stream: Stream) -> None:
        gone_at, last_ns, passed_ns = None, None, 0
        while not over.is_set():
            next_try = time.monotonic() + POLL_SECONDS
            try:
                with closing(stream(over)) as readings:
                    for reading in readings:
                        if last_ns is not None:
                            passed_ns += max(reading.time_ns - last_ns, 0)
                        gone_at, last_ns = None, reading.time_ns
                        if contact.acquire(blocking=False):
                            on_contact()
                        if seconds is not None and passed_ns >= seconds * 1e9:
                            return
                        feed.publish(reading)
                return
            except Gone as gone:
                gone_at = gone_at or time.monotonic()
                if not over.is_set() and time.monotonic() - gone_at >= reconnect_seconds:
                    over.set()
                    if not contact.locked():
                        raise
                    feed.note(f"the simulator has stopped: {gone}")
                over.wait(next_try - time.monotonic())

    with ThreadPoolExecutor(len(streams), "bridge") as threads:
        runs = [threads.submit(run, stream) for stream in streams]
        for each in runs:
            each.add_done_callback(lambda _: over.set())
        try:
            while not (over.wait(POLL_SECONDS) or stop.is_set()):
                pass
        finally:
            over.set()
    for each in runs:
        each.result()
