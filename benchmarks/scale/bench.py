"""Where a feature is timed."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import grpc

from sensorloop import Connection
from sensorloop.bus.access import MESSAGE_OPTIONS
from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port


class Bench:
    """A folder, services that start when they are first needed, and the times so far."""

    def __init__(self, folder: Path, stack: ExitStack, warming_up: bool) -> None:
        self.folder, self._stack, self._warming_up = folder, stack, warming_up
        self.settings = Settings(port=free_port(), data=folder / "data", log_level="error")
        self.recordings = self.settings.data / "recordings"
        self.recordings.mkdir(parents=True)
        self.seconds: dict[str, float] = {}

    @cached_property
    def loop(self) -> Connection:
        self._stack.enter_context(Cluster(self.settings))
        return self._stack.enter_context(self.settings.connect())

    def dial(self, service: str) -> grpc.Channel:
        address = f"127.0.0.1:{self.loop.services()[service].port}"
        return self._stack.enter_context(grpc.insecure_channel(address, MESSAGE_OPTIONS))

    @contextmanager
    def timing(self, feature: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[feature] = time.perf_counter() - start

    def command(self, name: str, *arguments: object, statuses: tuple[int, ...] = (0,)) -> None:
        """Runs `sensorloop NAME ARGUMENTS` in the folder, with its interpreter's start."""
        if self._warming_up:
            return
        address, data = self.settings.address, str(self.settings.data)
        own = {"SENSORLOOP_ADDRESS": address, "SENSORLOOP_DATA": data}
        words = [sys.executable, "-m", "sensorloop_cli", *name.split(), *map(str, arguments)]
        with self.timing(f"`{name}`"):
            done = subprocess.run(words, cwd=self.folder, env=own, capture_output=True, text=True)
        if done.returncode not in statuses:
            raise AssertionError(f"{name}: {done.stderr}")
