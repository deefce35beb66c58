"""Services for one test, which share nothing with those that the host runs."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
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
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port


class PrivateServices:
    """On a free port and in a scratch folder, which go when it is left. None runs until needed."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sensorloop-")))
            self._settings = Settings(port=free_port(), data=self.data, log_level="error")
            self._cluster = stack.enter_context(Cluster(self._settings, services=()))
            stack.callback(self._cluster.kill)
            self._stack = stack.pop_all()
        self.address = self._settings.address
        self.environment = {ADDRESS_VARIABLE: self.address, DATA_VARIABLE: str(self.data)}
        """What leads a program here, whichever services its user's variables are for."""
        self.environment |= dict.fromkeys(
            (TOKEN_VARIABLE, f"{TOKEN_VARIABLE}_FILE", CA_VARIABLE), ""
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def need(self, services: Iterable[str]) -> None:
        """Returns when those and the bus are ready."""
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
        with self.connect(name="the cleaner") as loop:
            for status in loop.jobs.list():
                if status.state == JOB_STATE_RUNNING:
                    loop.jobs.stop(status.job.name, service_of(status.job))
            for left in loop.channels().channels:
                with suppress(ConflictError):
                    loop.publisher(left.channel.name, encoding="raw").close(unlatch=True)
            for found in loop.recordings.list() if "recorder" in loop.services() else ():
                loop.recordings.delete(found.name)
