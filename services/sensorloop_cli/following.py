"""What `record` and `play` share, as they follow a job to its end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sensorloop.errors import UnavailableError
from sensorloop.v1.job_pb2 import JobState, JobStatus
from sensorloop_cli.output import printable

CHECK_SECONDS = 0.1
PATIENCE_SECONDS = 15.0


class Patience:
    """Lets a service be away for as long as its restart may take."""

    def __init__(self) -> None:
        self.answered = time.monotonic()

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError:
            if time.monotonic() - self.answered > PATIENCE_SECONDS:
                raise
            time.sleep(CHECK_SECONDS)
        else:
            self.answered = time.monotonic()


def state_text(status: JobStatus) -> str:
    return JobState.Name(status.state).removeprefix("JOB_STATE_").lower()


def totals(status: JobStatus) -> dict[str, int]:
    outputs = status.outputs.values()
    return {"samples": sum(o.samples for o in outputs), "missed": sum(o.missed for o in outputs)}


def print_ending(status: JobStatus) -> None:
    print(printable(": ".join(filter(None, (status.job.name, state_text(status), status.message)))))
