"""Creating, listing and stopping jobs, on whichever service runs them."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint
from sensorloop.errors import InvalidError, NotFoundError, WaitError
from sensorloop.job import as_job, service_of
from sensorloop.services import JOB_SERVICES
from sensorloop.v1 import job_pb2 as pb
from sensorloop.v1.job_pb2_grpc import JobServiceStub

# Starting may scan a recording that was never closed, and stopping may seal a large one.
SLOW_CALL_SECONDS = 3600.0
WAIT_STEP_SECONDS = 0.05


class Jobs:
    """`Connection.jobs`. Statuses are the API's `JobStatus` messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def create(self, job: pb.Job | Mapping[str, Any]) -> pb.JobStatus:
        """Starts a job, given as in a configuration file. It misses nothing sent afterwards."""
        request = pb.CreateJobRequest(job=as_job(job))
        with self._stub(service_of(request.job)) as stub:
            return stub.CreateJob(request, timeout=SLOW_CALL_SECONDS).status

    def list(self, service: str | None = None) -> list[pb.JobStatus]:
        """The jobs of one service, or of all that run."""
        running = self._endpoint.services()
        statuses: list[pb.JobStatus] = []
        for name in [service] if service else [s for s in JOB_SERVICES.values() if s in running]:
            with self._stub(name) as stub:
                statuses += stub.ListJobs(pb.ListJobsRequest(), timeout=CALL_SECONDS).jobs
        return statuses

    def status(self, name: str, service: str | None = None) -> pb.JobStatus:
        """How the job `name` is doing. `service` is needed where several run one of that name."""
        found = [status for status in self.list(service) if status.job.name == name]
        running = [status for status in found if status.state == pb.JOB_STATE_RUNNING]
        if not found:
            raise NotFoundError(f"there is no job {name!r}")
        if len(running) > 1:
            services = " and ".join(service_of(status.job) for status in running)
            raise InvalidError(f"{services} each run a job {name!r}; name the service")
        return (running or found)[-1]

    def stop(self, name: str, service: str | None = None) -> pb.JobStatus:
        """Lets a job finish what the bus has given it, and returns its final status."""
        with self._stub(service or service_of(self.status(name).job)) as stub:
            return stub.StopJob(pb.StopJobRequest(name=name), timeout=SLOW_CALL_SECONDS).status

    def wait(
        self, name: str, service: str | None = None, timeout: float | None = None
    ) -> pb.JobStatus:
        """Waits until a job has ended, well or not, and returns its final status."""
        started = time.monotonic()
        while (status := self.status(name, service)).state == pb.JOB_STATE_RUNNING:
            if timeout is not None and time.monotonic() - started > timeout:
                raise WaitError(f"the job {name!r} still runs after {timeout:g} s")
            service = service_of(status.job)
            time.sleep(WAIT_STEP_SECONDS)
        return status

    @contextmanager
    def _stub(self, name: str) -> Iterator[JobServiceStub]:
        if name not in JOB_SERVICES.values():
            raise InvalidError(f"jobs run on {', '.join(JOB_SERVICES.values())}, not on {name!r}")
        with self._endpoint.service(name) as channel:
            yield JobServiceStub(channel)
