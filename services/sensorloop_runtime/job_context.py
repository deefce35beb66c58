"""What a running job is given: the bus, the signal to stop, and a place for its counts."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from sensorloop.batch import Batch
from sensorloop.bus.gathering import at_hand
from sensorloop.bus.receiver import Receiver
from sensorloop.digest import Digest
from sensorloop.errors import UnavailableError, WaitError
from sensorloop.v1 import job_pb2 as pb
from sensorloop_runtime.config import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

# How soon a job reports a wait, and how soon it notices that it is to stop.
STALL_SECONDS = 2.0
STOP_CHECK_SECONDS = 0.1


class Work(Protocol):
    """A job's constructor takes its context, and raises if the job cannot start."""

    def run(self) -> None:
        """Works until done, or until the context says to stop. Runs on a thread of its own."""


@dataclass
class Output:
    samples: int = 0
    payload_bytes: int = 0
    missed: int = 0
    digest: Digest | None = None


class JobContext:
    """The job's threads write it; any thread may read `status`."""

    def __init__(
        self,
        job: pb.Job,
        service: str,
        settings: Settings,
        resumed: bool,
        save: Callable[[pb.Job], None],
        own_folder: Path,
    ) -> None:
        self.job = job
        self.data_folder = settings.data
        self.own_folder = own_folder
        """For what it keeps from one start to the next. It is made when it is first needed."""
        self.resumed = resumed
        """True when the job was running before its service last started."""
        self.with_service = False
        """True when the job starts with its service, and so perhaps before the other services."""
        self.save = save
        """Stores the job as it is to go on after a restart."""
        self.stopping = threading.Event()
        self.on_stop: Callable[[], object] = bool
        """Called once `stopping` is set, for a job that sleeps on something else."""
        self.state = pb.JOB_STATE_RUNNING
        self.message = ""
        self.describe: Callable[[], str] = str
        """Gives more of the status's message, for a job that words it when asked."""
        self._waits: dict[int, str] = {}
        self.outputs: defaultdict[str, Output] = defaultdict(Output)
        self._settings = settings
        self.loop = settings.connect(
            job=f"{service} job {job.name}", local=job.local, stall_seconds=STALL_SECONDS
        )

    def stop(self) -> None:
        self.stopping.set()
        self.on_stop()

    def note(self, message: str) -> None:
        """Shows `message` in the job's status."""
        if message and message != self.message:
            log.warning("job %s: %s", self.job.name, message)
        self.message = message

    def whole_recording(self, name: str) -> str:
        """For one that several hosts have recorded, where its parts have been brought."""
        gathered = self.loop.recordings.gather(name) if self._settings.redis else None
        return str(gathered or at_hand(self.data_folder, name) or name)

    def receive(self, receiver: Receiver) -> Iterator[list[Batch]]:
        """Gives batches until the job is stopped, and then those that the bus had by then."""
        while not self.stopping.is_set():
            yield receiver.receive(STOP_CHECK_SECONDS) or []
        receiver.poll()
        while (batches := receiver.receive(STALL_SECONDS if receiver.polls else 0)) is not None:
            yield batches
            if not receiver.polls:
                break
        receiver.close()

    def insist(self, send: Callable[[], T]) -> T:
        """Waits on where a publisher would give up, and says so, unless the job is stopping."""
        try:
            while True:
                try:
                    return send()
                except (WaitError, UnavailableError) as error:
                    if self.stopping.is_set():
                        raise
                    if threading.get_ident() not in self._waits:
                        log.warning("job %s is waiting: %s", self.job.name, error)
                    self._waits[threading.get_ident()] = f"waiting: {error}"
                    self.stopping.wait(STOP_CHECK_SECONDS)
        finally:
            self._waits.pop(threading.get_ident(), None)

    def status(self) -> pb.JobStatus:
        outputs = {
            name: pb.JobStatus.Output(
                samples=output.samples,
                payload_bytes=output.payload_bytes,
                missed=output.missed,
                sha256=output.digest.hexdigest() if output.digest else "",
            )
            for name, output in self.outputs.copy().items()
        }
        notes = self.message, self.describe(), *self._waits.copy().values()
        message = "; ".join(filter(None, notes))
        return pb.JobStatus(
            job=self.job,
            state=self.state,
            message=message,
            outputs=outputs,
            host=self._settings.host,
        )
