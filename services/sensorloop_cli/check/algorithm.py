"""The user's program, in a process group that ends with the check, however that ends."""

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from sensorloop.errors import InvalidError

LOG_BYTES = 64 << 10
GRACE_SECONDS = 2.0
# It leads the group, and kills it once its standard input closes. What has left the group, as
# `timeout` and daemons do, would join the next run, and is found by the mark in its environment.
_GUARD = """trap '' TERM ABRT; read _
kill -KILL $(grep -lsxzF "$0" /proc/[0-9]*/environ | cut -d/ -f3) 0"""
_MARK = "SENSORLOOP_CHECK_RUN"
# A log that is whole after a crash, a stack where it hangs, and sets in the same order each time.
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONHASHSEED": "0"}


class Algorithm:
    def __init__(
        self, command: Sequence[str], folder: Path, environment: Mapping[str, str], log: Path
    ) -> None:
        """It runs in `folder`, with `environment` on top of ours."""
        program = sys.executable if command[0] in ("python", "python3") else command[0]
        self._command, self._folder, self._log = [program, *command[1:]], folder, log
        self._environment = _PYTHON | dict(os.environ) | dict(environment)
        self._environment[_MARK] = uuid.uuid4().hex

    def __enter__(self) -> Self:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, f"{_MARK}={self._environment[_MARK]}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    self._command,
                    cwd=self._folder,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._guard.pid,
                )
        except (OSError, ValueError) as error:
            self._guard.communicate()
            cause = getattr(error, "strerror", None) or error
            raise InvalidError(f"command: cannot run {self._command[0]}: {cause}") from None
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._signal(signal.SIGTERM)
        finally:
            self._guard.communicate()
            # It may have left the group.
            self._process.kill()
            self._process.wait()

    def status(self, patience: float = 0) -> int | None:
        """None if it still runs after so many seconds."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        return self._process.returncode

    def abort(self) -> None:
        self._signal(signal.SIGABRT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, number)
            if self.status() is None:
                # In case it leads a group of its own.
                os.killpg(self._process.pid, number)
        self.status(GRACE_SECONDS)


def ending(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def tail(log: Path) -> str:
    """The end of what it has written."""
    with log.open("rb") as file:
        skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES))
        text = file.read(LOG_BYTES).decode(errors="replace")
    return f"[{skipped:,} bytes before this]\n{text}" if skipped else text
