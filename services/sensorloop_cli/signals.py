"""Ending a long command in good order."""

import signal
import threading


def stop_signal() -> threading.Event:
    """An event that Ctrl-C, SIGTERM and a closed terminal set from now on."""
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: stop.set())
    return stop
