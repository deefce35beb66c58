"""Services for one test, which share nothing with those that the host runs."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sensorloop.bus.connection import Connection
from sensorloop.errors import ConflictError, file_errors
from sensorloop.job import service_of
from sensorloop.rec.mapped import segment_paths
from sensorloop.services import (
    ADDRESS_VARIABLE,
    CA_VARIABLE,
    DATA_VARIABLE,
    TOKEN_VARIABLE,
    recording_folder,
)
from sensorloop.v1.bus_pb2 import ListChannelsResponse
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

LEAVE_SECONDS, LEAVE_CHECK_SECONDS = 1.0, 0.005


class PrivateServices:
    """On a free port and in a scratch folder, which go when it is left. None runs until needed."""

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="sensorloop-")
        self.data = Path(self._folder.name).resolve()
        self._settings = Settings(port=free_port(), data=self.data, log_level="error")
        self._begin()
        self.address = self._settings.address
        self.environment = {ADDRESS_VARIABLE: self.address, DATA_VARIABLE: str(self.data)}
        """What leads a program here, whichever services its user's variables are for."""
        self.environment |= dict.fromkeys(
            (TOKEN_VARIABLE, f"{TOKEN_VARIABLE}_FILE", CA_VARIABLE), ""
        )
        return self

    def __exit__(self, *_: object) -> None:
        with self._folder:
            self._kill()

    def start(self, services: Iterable[str] = ()) -> None:
        """Returns at once, so that those and the bus get ready during other work."""
        self._cluster.add(["bus", *services], wait=False)

    def need(self, services: Iterable[str]) -> None:
        """Returns when those and the bus are ready."""
        self._used = True
        self._cluster.add(["bus", *services])

    def connect(self, **options: Any) -> Connection:
        return self._settings.connect(**options)

    def use_models(self, folder: Path) -> None:
        """Lets rigs name the sensor models in that folder."""
        (self.data / "models").unlink(missing_ok=True)
        (self.data / "models").symlink_to(folder.absolute())

    def add_recording(self, path: str | os.PathLike[str], name: str = "") -> str:
        """Copies a recording to where a replay finds it, and gives its name there."""
        folder = recording_folder(self.data, name := name or Path(path).stem)
        files = segment_paths(Path(path))
        with file_errors(path):
            folder.mkdir(parents=True)
            for file in files:
                shutil.copyfile(file, folder / file.with_suffix(".rec").name)
        return name

    def reset(self) -> None:
        """Ends all jobs, and forgets latched samples and recordings."""
        if not self._used:
            return
        with self.connect(name="the cleaner") as loop:
            for status in loop.jobs.list():
                if status.state == JOB_STATE_RUNNING:
                    loop.jobs.stop(status.job.name, service_of(status.job))
            # The bus may not have heard yet that a program has ended.
            until = time.monotonic() + LEAVE_SECONDS
            while _is_in_use(bus := loop.channels()) and time.monotonic() < until:
                time.sleep(LEAVE_CHECK_SECONDS)
            for left in bus.channels:
                with suppress(ConflictError):
                    loop.publisher(left.channel.name, encoding="raw").close(unlatch=True)
            for found in loop.recordings.list() if "recorder" in loop.services() else ():
                loop.recordings.delete(found.name)

    def discard(self) -> None:
        """As `reset`, where a service may hang. They start anew when they are next needed."""
        self._kill()
        shutil.rmtree(self.data)
        self.data.mkdir(mode=0o700)
        self._begin()

    def _begin(self) -> None:
        self._cluster, self._used = Cluster(self._settings, services=()).__enter__(), False

    def _kill(self) -> None:
        self._cluster.kill()
        self._cluster.__exit__()


def _is_in_use(bus: ListChannelsResponse) -> bool:
    return bool(bus.subscribers) or any(status.publisher for status in bus.channels)
