"""The jobs that a service resumes when it starts: a JSON file each, in the data folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import json_format

from sensorloop.errors import ConflictError, file_errors
from sensorloop.v1.job_pb2 import Job

log = logging.getLogger(__name__)

# No job's name starts so.
_DECLARED = "config+"


class JobStore:
    """Holds its folder for this process alone, so that no job runs twice."""

    def __init__(self, data_folder: Path, service: str) -> None:
        self._folder = data_folder / "jobs" / service
        with file_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise ConflictError(
                f"another {service} service uses {data_folder}; choose another folder with --data"
            ) from None

    def jobs(self) -> Iterator[tuple[Job, bool]]:
        """Each job, and whether it came from the configuration."""
        for path in sorted(self._folder.glob("*.json")):
            try:
                yield json_format.Parse(path.read_bytes(), Job()), path.name.startswith(_DECLARED)
            except (json_format.ParseError, UnicodeDecodeError, OSError) as error:
                log.error("cannot resume %s: %s", path, error)

    def save(self, job: Job, declared: bool) -> None:
        path = self._path(job.name, declared)
        draft = path.with_suffix(".new")
        with file_errors(path):
            with draft.open("w") as file:
                print(json_format.MessageToJson(job, preserving_proto_field_name=True), file=file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def remove(self, name: str) -> None:
        with file_errors(self._folder):
            for declared in False, True:
                self._path(name, declared).unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._lock)

    def _path(self, name: str, declared: bool) -> Path:
        return self._folder / f"{_DECLARED * declared}{name}.json"
