"""The soak's own processes, and what they tell it."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple, Self

REPORT_SECONDS = 0.1
PATIENCE_SECONDS = 120.0

# Forking a visitor takes milliseconds, and a new interpreter half a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.soak.run"])


class Failure(AssertionError):
    """What the soak is there to find."""


class Report(NamedTuple):
    samples: Counter[str]
    missed: Counter[str]
    begun: bool = False
    failure: str = ""


@dataclass
class Tally:
    """A member's counts by channel, on its own side."""

    samples: Counter[str] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)
    begun: bool = False
    leaving: threading.Event = field(default_factory=threading.Event)

    def goes_on(self, after: float = 0) -> bool:
        """Also says that the member is at work."""
        self.begun = True
        return not self.leaving.wait(after)

    def report(self, failure: str = "") -> Report:
        return Report(self.samples.copy(), self.missed.copy(), self.begun, failure)


class Member:
    """Runs `role(tally)` in a process, which leaves when told to, or when this one has gone."""

    def __init__(self, name: str, role: Callable[[Tally], None]) -> None:
        self.name = name
        self.report = Report(Counter(), Counter())
        self._pipe, theirs = _CONTEXT.Pipe()
        with theirs:
            self._process = _CONTEXT.Process(target=_play, args=(role, theirs))
            self._process.start()
        self.pid = self._process.pid or 0
        self._dismissed = False

    def hear(self, seconds: float = 0) -> Report:
        """Its newest report, within so long. Raises if it has failed, or has gone unasked."""
        with suppress(EOFError, OSError):
            while self._pipe.poll(seconds):
                self.report, seconds = self._pipe.recv(), 0
            if not self.report.failure:
                return self.report
        if self.report.failure or not self._dismissed:
            raise Failure(f"{self.name}: {self.report.failure or 'its process has ended'}")
        return self.report

    def signal(self, number: signal.Signals) -> None:
        self.hear()
        self._dismissed |= number == signal.SIGKILL
        os.kill(self.pid, number)

    def dismiss(self) -> Report:
        """Has it leave in good order, and gives its last report."""
        self.hear()
        self._dismissed = True
        with suppress(OSError):
            self._pipe.send(None)
        self._process.join(PATIENCE_SECONDS)
        self.hear()
        if self._process.exitcode not in (0, -signal.SIGKILL):
            raise Failure(f"{self.name}: it has not left in good order ({self._process.exitcode})")
        return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


def _play(role: Callable[[Tally], None], pipe: "Pipe[Any, Any]") -> None:
    # Ctrl-C is for the soak, which then ends in order.
    os.setpgid(0, 0)
    tally, failure = Tally(), ""

    def report() -> None:
        with suppress(OSError):
            while not (pipe.poll(REPORT_SECONDS) or tally.leaving.is_set()):
                pipe.send(tally.report())
        tally.leaving.set()

    reporter = threading.Thread(target=report)
    reporter.start()
    try:
        role(tally)
    except AssertionError as error:
        failure = str(error)
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}"
    tally.leaving.set()
    reporter.join()
    with suppress(OSError):
        pipe.send(tally.report(failure))
