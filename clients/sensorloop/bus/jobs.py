"""Creating, listing and stopping jobs, on whichever service runs them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint
from sensorloop.bus.hosts import on_each, reach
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
        with (
            reach(self._endpoint, request.job.host) as endpoint,
            _stub(endpoint, service_of(request.job)) as stub,
        ):
            return stub.CreateJob(request, timeout=SLOW_CALL_SECONDS).status

    def list(
        self, service: str | None = None, *, host: str | None = None, all_hosts: bool = False
    ) -> list[pb.JobStatus]:
        """The jobs of one service, or of all that run; with `all_hosts`, of those that answer."""
        if all_hosts:
            return [*self.list(service), *self._elsewhere(service)]
        statuses: list[pb.JobStatus] = []
        with reach(self._endpoint, host) as endpoint:
            running = endpoint.services()
            for name in (
                [service] if service else [s for s in JOB_SERVICES.values() if s in running]
            ):
                with _stub(endpoint, name) as stub:
                    statuses += stub.ListJobs(pb.ListJobsRequest(), timeout=CALL_SECONDS).jobs
        return statuses

    def status(
        self, name: str, service: str | None = None, *, host: str | None = None
    ) -> pb.JobStatus:
        """How the job `name` is doing. One that this host does not know is looked for on others.

        `service` and `host` are needed where several run one of that name.
        """
        found = self.named(name, service, host)
        running = [status for status in found if status.state == pb.JOB_STATE_RUNNING]
        if len(running) > 1:
            by_host = len({status.host for status in running}) > 1
            places = " and ".join(s.host if by_host else service_of(s.job) for s in running)
            what = "host" if by_host else "service"
            raise InvalidError(f"{places} each run a job {name!r}; name the {what}")
        return (running or found)[-1]

    def named(self, name: str, service: str | None, host: str | None) -> Sequence[pb.JobStatus]:
        """All that `status` chooses from."""
        found = [status for status in self.list(service, host=host) if status.job.name == name]
        if not (found or host):
            found = [status for status in self._elsewhere(service) if status.job.name == name]
        if not found:
            raise NotFoundError(f"there is no job {name!r}")
        return found

    def stop(
        self, name: str, service: str | None = None, *, host: str | None = None
    ) -> pb.JobStatus:
        """Lets a job finish what the bus has given it, and returns its final status."""
        status = self.status(name, service, host=host)
        with (
            reach(self._endpoint, status.host) as endpoint,
            _stub(endpoint, service_of(status.job)) as stub,
        ):
            return stub.StopJob(pb.StopJobRequest(name=name), timeout=SLOW_CALL_SECONDS).status

    def wait(
        self,
        name: str,
        service: str | None = None,
        timeout: float | None = None,
        *,
        host: str | None = None,
    ) -> pb.JobStatus:
        """Waits until a job has ended, well or not, and returns its final status."""
        started = time.monotonic()
        while (status := self.status(name, service, host=host)).state == pb.JOB_STATE_RUNNING:
            if timeout is not None and time.monotonic() - started > timeout:
                raise WaitError(f"the job {name!r} still runs after {timeout:g} s")
            service, host = service_of(status.job), status.host
            time.sleep(WAIT_STEP_SECONDS)
        return status

    def _elsewhere(self, service: str | None) -> Sequence[pb.JobStatus]:
        others = [host.bus.host for host in self._endpoint.hosts()[1:]]
        listed, _ = on_each(others, lambda host: self.list(service, host=host))
        return [status for statuses in listed.values() for status in statuses]


@contextmanager
def _stub(endpoint: Endpoint, name: str) -> Iterator[JobServiceStub]:
    if name not in JOB_SERVICES.values():
        raise InvalidError(f"jobs run on {', '.join(JOB_SERVICES.values())}, not on {name!r}")
    with endpoint.service(name) as channel:
        yield JobServiceStub(channel)
