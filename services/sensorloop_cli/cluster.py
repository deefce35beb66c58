"""All services as child processes of this one."""

import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from sensorloop.errors import Error, UnavailableError
from sensorloop.services import SERVICES
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import check_port, reserve_port

log = logging.getLogger(__name__)

CHECK_SECONDS, START_CHECK_SECONDS = 0.05, 0.02
START_SECONDS = 60.0
# Sealing a recording reads what the seal has not caught up with, which can take minutes.
DRAIN_SECONDS = {"recorder": 600.0}
DEFAULT_DRAIN_SECONDS = 15.0
# A service that dies sooner than this after its start waits longer each time, up to this.
STABLE_SECONDS = 10.0


class _Child:
    """Its standard input brings it the settings, and closes when we go, however that happens."""

    def __init__(self, name: str, settings: Settings, pause: float = 0.0) -> None:
        self.name, self.pause = name, pause
        self.started = time.monotonic()
        self.died: float | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sensorloop_cli", "serve", name, "--supervised"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C reaches us alone, and we stop them in order.
            start_new_session=True,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(settings.model_dump_json().encode() + b"\n")
            self.process.stdin.flush()

    def last_words(self) -> str:
        """Why it has ended."""
        said, _ = self.process.communicate()
        code = self.process.returncode
        how = f"signal {signal.Signals(-code).name}" if code < 0 else f"status {code}"
        return said.decode().strip() or f"the {self.name} service ended with {how}"

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(DRAIN_SECONDS.get(self.name, DEFAULT_DRAIN_SECONDS))
        except subprocess.TimeoutExpired:
            log.error("the %s service did not drain in time", self.name)
            self.process.kill()
        if self.died is None:
            self.last_words()


class Cluster:
    """Entering returns when all services are ready. One that dies after that is started again."""

    def __init__(
        self,
        settings: Settings,
        stop: threading.Event | None = None,
        services: Iterable[str] = SERVICES,
    ) -> None:
        """Setting `stop` cuts the start short."""
        self._settings, self._first = settings, services
        self._stop = stop or threading.Event()
        self._children: dict[str, _Child] = {}
        self._changing = threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="sensorloop-watch")

    def __enter__(self) -> Self:
        check_port(self._settings.port, "--port", str(self._settings.listen))
        # Or a service's own free port or connection could take it while the bus is starting.
        self._reservation = reserve_port(self._settings.port)
        try:
            self.add(self._first)
        except BaseException:
            self.__exit__()
            raise
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_watching()
        for name in SERVICES:
            if child := self._children.get(name):
                child.stop()
        self._reservation.close()

    def add(self, services: Iterable[str], wait: bool = True) -> None:
        """Starts those that do not run yet, and by default returns when all are ready."""
        with self._changing:
            for name in sorted({*services} - {*self._children}, key=SERVICES[::-1].index):
                self._children[name] = _Child(name, self._settings)
            if wait:
                self._await_ready()

    def kill(self) -> None:
        """For services whose work is thrown away, and need not drain."""
        self._stop_watching()
        for child in self._children.values():
            child.process.kill()

    def _stop_watching(self) -> None:
        self._stop.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _await_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._children and not self._stop.is_set():
            for child in self._children.values():
                if child.process.poll() is not None:
                    if self._watcher.is_alive():
                        self._revive(child)
                        continue
                    child.died = time.monotonic()
                    raise Error(child.last_words())
            missing = set(self._children)
            with suppress(UnavailableError), self._settings.connect() as loop:
                ours = {child.process.pid for child in self._children.values()}
                missing -= {name for name, s in loop.services().items() if s.pid in ours}
            if not missing:
                return
            if time.monotonic() > deadline:
                raise UnavailableError(f"not ready after {START_SECONDS:g} s: {', '.join(missing)}")
            self._stop.wait(START_CHECK_SECONDS)

    def _watch(self) -> None:
        while not self._stop.wait(CHECK_SECONDS):
            with self._changing:
                for child in self._children.values():
                    self._revive(child)

    def _revive(self, child: _Child) -> None:
        now = time.monotonic()
        if child.died is None and child.process.poll() is not None:
            child.died = now
            stable = now - child.started > STABLE_SECONDS
            child.pause = 0.0 if stable else min(2 * child.pause + 0.1, STABLE_SECONDS)
            log.error("%s; starting it again", child.last_words())
        if child.died is not None and now >= child.died + child.pause:
            again = self._settings.model_copy(update={"jobs": None})
            self._children[child.name] = _Child(child.name, again, child.pause)
