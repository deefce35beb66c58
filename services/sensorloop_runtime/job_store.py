"""The jobs that a service resumes when it starts: a JSON file each, with a copy in Redis."""

import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from sensorloop.errors import ConflictError, Error, UnavailableError, file_errors
from sensorloop.job import as_job
from sensorloop.v1.job_pb2 import Job
from sensorloop_runtime.mirror import Mirror, Store

log = logging.getLogger(__name__)

# No job's name has a + in it.
_DECLARED = "config+"
_REVISION = "+revision"
# Notes: the names in the last configuration, and the run that has yet to drain.
NAMES, RUN = "+declared", "+run"

Stored = tuple[Job, bool]
"""A job, and whether it came from the configuration."""


class JobStore:
    """Thread-safe. Holds its folder for this process alone, so that no job runs twice.

    The files make a change safe while Redis is away. Redis gives the jobs back when its copy is
    newer than the folder, as it is for a service that has lost its disk or was given another.
    """

    def __init__(self, data_folder: Path, service: str) -> None:
        self._folder, self._service = data_folder / "jobs" / service, service
        with file_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._held = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._held)
            raise ConflictError(
                f"another {service} service uses {data_folder}; choose another folder with --data"
            ) from None
        self._lock = threading.Lock()
        self._files = {path.stem: _content(path) for path in self._folder.glob("*.json")}
        self._revision = self._first_revision = _number(self.recall(_REVISION).encode())
        self._mirror: Mirror | None = None
        self._has_heard_redis = False

    def restore(self, redis: Store) -> None:
        """Takes Redis's jobs in place of the folder's, if they are newer and Redis answers."""
        with suppress(UnavailableError):
            if (newer := self._newer_in(redis)) is not None:
                for stem in list(self._files):
                    self.remove(stem.removeprefix(_DECLARED))
                for job, declared in newer:
                    self.save(job, declared)
                self.note(RUN, "")
            self._has_heard_redis = True

    def mirror(self, redis: Store, found: Callable[[Job], None]) -> None:
        """Keeps Redis up to date from now on. Jobs that `restore` could not get are `found`."""

        def fields() -> dict[str, bytes]:
            if not self._has_heard_redis:
                for job, declared in self._newer_in(redis) or ():
                    if not declared:
                        found(job)
                self._has_heard_redis = True
            with self._lock:
                return self._files | {_REVISION: b"%d" % self._revision}

        self._mirror = Mirror(redis, redis.key("jobs", self._service), fields)

    def jobs(self) -> Iterator[Stored]:
        with self._lock:
            return _parsed(dict(self._files), self._folder)

    def save(self, job: Job, declared: bool) -> None:
        stem = _DECLARED * declared + job.name
        content = f"{json_format.MessageToJson(job, preserving_proto_field_name=True)}\n".encode()
        # So a job also goes on where the disk is full.
        if self._files.get(stem) == content:
            return
        path = self._folder / f"{stem}.json"
        draft = path.with_suffix(".new")
        with file_errors(path):
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        with self._lock:
            self._files[stem] = content
            self._changed()

    def remove(self, name: str) -> None:
        with self._lock, file_errors(self._folder):
            for stem in name, _DECLARED + name:
                (self._folder / f"{stem}.json").unlink(missing_ok=True)
                if self._files.pop(stem, None) is not None:
                    self._changed()
        shutil.rmtree(self.own_folder(name), ignore_errors=True)

    def own_folder(self, name: str) -> Path:
        """For what a job keeps from one start to the next. It goes with the job."""
        return self._folder / f"{name}+state"

    def note(self, name: str, text: str) -> None:
        """Keeps a little text about the service, which has to run on a full disk too."""
        draft = self._folder / f"{name}.new"
        with suppress(OSError):
            draft.write_text(text)
            draft.replace(self._folder / name)

    def recall(self, name: str) -> str:
        return _content(self._folder / name).decode(errors="replace")

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
        os.close(self._held)

    def _changed(self) -> None:
        self._revision = max(self._revision + 1, time.time_ns())
        self.note(_REVISION, str(self._revision))
        if self._mirror:
            self._mirror.changed()

    def _newer_in(self, redis: Store) -> list[Stored] | None:
        fields = redis.read(redis.key("jobs", self._service))
        if _number(fields.pop(_REVISION, b"")) <= self._first_revision:
            return None
        return list(_parsed(fields, f"Redis at {redis.place}"))


def _parsed(contents: Mapping[str, bytes], place: object) -> Iterator[Stored]:
    for stem, content in sorted(contents.items()):
        try:
            yield as_job(json_format.Parse(content, Job())), stem.startswith(_DECLARED)
        except (json_format.ParseError, UnicodeDecodeError, Error) as error:
            log.error("cannot resume %r from %s: %s", stem, place, error)


def _content(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _number(digits: bytes) -> int:
    return int(digits) if digits.isdigit() else 0
