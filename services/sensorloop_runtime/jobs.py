"""Running a service's jobs, each on its own thread and its own connection to the bus."""

import gc
import hashlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sensorloop.address import is_called
from sensorloop.errors import (
    ConflictError,
    Error,
    InvalidError,
    LimitError,
    NotFoundError,
    UnavailableError,
    WaitError,
)
from sensorloop.job import as_job, service_of
from sensorloop.v1 import job_pb2 as pb
from sensorloop_runtime.checkpoint import boot_id
from sensorloop_runtime.config import Settings
from sensorloop_runtime.job_context import JobContext, Work
from sensorloop_runtime.job_store import NAMES, RUN, JobStore
from sensorloop_runtime.mirror import Store

log = logging.getLogger(__name__)

MAX_JOBS = 256
ENDED_JOBS_LISTED = 100
COLLECT_SECONDS = 0.5


class JobRunner(Collector):
    """Thread-safe. A job is stored from its creation until it ends for any reason but a drain."""

    def __init__(
        self, service: str, settings: Settings, start: Callable[[JobContext], Work]
    ) -> None:
        self._service, self._settings, self._start = service, settings, start
        self._store = JobStore(settings.data, service)
        self._creating = threading.Lock()
        self._lock = threading.Lock()
        self._running: dict[str, tuple[JobContext, threading.Thread]] = {}
        self._ended: deque[pb.JobStatus] = deque(maxlen=ENDED_JOBS_LISTED)
        self._suspended: set[str] = set()
        self._draining = False

    def resume(self, redis: Store | None) -> None:
        """Starts the configuration's jobs, and the stored ones. The former must all start."""
        if redis:
            self._store.restore(redis)
        stored = {job.name: (job, declared) for job, declared in self._store.jobs()}
        if self._settings.jobs is not None:
            listed = [job for job in map(as_job, self._settings.jobs) if self._is_ours(job)]
            jobs = [job for job in listed if self._belongs_here(job)]
            for job in (job for job in listed if job not in jobs):
                log.info("job %s is left to the host %s, if that has this file", job.name, job.host)
            run = f"{boot_id()} {hashlib.sha256(repr(jobs).encode()).hexdigest()}"
            # Otherwise a supervisor has started it again after a crash, and it only goes on.
            if self._store.recall(RUN) != run:
                self._declare(jobs, stored)
                self._store.note(RUN, run)
        for job, declared in stored.values():
            self._go_on(job, declared)
        if redis:
            self._store.mirror(redis, self._found)

    def create(self, job: pb.Job) -> pb.JobStatus:
        if not self._is_ours(as_job(job)):
            raise InvalidError(f"the job {job.name!r} is one for the {service_of(job)} service")
        if not self._belongs_here(job):
            where = f"the host {job.host}, and this is {self._settings.host}"
            raise InvalidError(f"the job {job.name!r} is one for {where}")
        return self._launch(job, resumed=False, declared=False)

    def statuses(self) -> list[pb.JobStatus]:
        with self._lock:
            return [*self._ended, *(context.status() for context, _ in self._running.values())]

    def stop(self, name: str) -> pb.JobStatus:
        if running := self._running.get(name):
            context, thread = running
            context.stop()
            thread.join()
            return context.status()
        for status in reversed(self.statuses()):
            if status.job.name == name:
                return status
        raise NotFoundError(f"there is no job {name!r}")

    def drain(self) -> None:
        """Stops every job, and leaves it stored."""
        with self._creating, self._lock:
            self._draining = True
            running = list(self._running.values())
            self._suspended = {c.job.name for c, _ in running if not c.stopping.is_set()}
        for context, _ in running:
            context.stop()
        for _, thread in running:
            thread.join()
        self._store.note(RUN, "")
        self._store.close()

    def collect(self) -> Iterator[Metric]:
        running = [s for s in self.statuses() if s.state == pb.JOB_STATE_RUNNING]
        yield GaugeMetricFamily("sensorloop_jobs", "Jobs that are running.", len(running))
        for field, meaning in (
            ("samples", "Samples that a job has published or written."),
            ("payload_bytes", "Payload that a job has published or written."),
            ("missed", "Samples that were lost before they reached a job."),
        ):
            # Prometheus keeps the label `job` for itself.
            family = CounterMetricFamily(
                f"sensorloop_job_{field}", meaning, labels=["name", "channel"]
            )
            for status in running:
                for channel, output in status.outputs.items():
                    family.add_metric([status.job.name, channel], getattr(output, field))
            yield family

    def _declare(self, jobs: list[pb.Job], stored: dict[str, tuple[pb.Job, bool]]) -> None:
        """The configuration, as it is now, takes the place of what it said before."""
        names = {job.name for job in jobs}
        running = {name for name, (_, declared) in stored.items() if declared}
        for name in running ^ names:
            self._store.remove(name)
        for name in running | names:
            stored.pop(name, None)
        known = names & {*running, *self._store.recall(NAMES).split()}
        try:
            for job in jobs:
                try:
                    self._launch(job, resumed=job.name in known, declared=True)
                except Error as error:
                    raise Error(f"the job {job.name!r}: {error}") from None
                known.add(job.name)
        finally:
            self._store.note(NAMES, " ".join(known))

    def _go_on(self, job: pb.Job, declared: bool) -> None:
        try:
            self._launch(job, resumed=True, declared=declared)
        except UnavailableError:
            raise
        except Error as error:
            log.error("job %s cannot go on: %s", job.name, error)
            self._store.remove(job.name)
            with self._lock:
                failed = pb.JobStatus(
                    job=job, state=pb.JOB_STATE_FAILED, message=str(error), host=self._settings.host
                )
                self._ended.append(failed)

    def _found(self, job: pb.Job) -> None:
        """For one that only Redis knew of, which was away when the service started."""
        if all(status.job.name != job.name for status in self.statuses()):
            self._go_on(job, declared=False)

    def _is_ours(self, job: pb.Job) -> bool:
        return service_of(job) == self._service

    def _belongs_here(self, job: pb.Job) -> bool:
        return not job.host or is_called(self._settings.host, job.host)

    def _launch(self, job: pb.Job, resumed: bool, declared: bool) -> pb.JobStatus:
        save = partial(self._store.save, declared=declared)
        with self._creating:
            if self._draining:
                raise UnavailableError(f"the {self._service} service is stopping")
            if job.name in self._running:
                raise ConflictError(f"the {self._service} service already runs a job {job.name!r}")
            if len(self._running) >= MAX_JOBS:
                raise LimitError(f"the {self._service} service runs {MAX_JOBS} jobs, its limit")
            folder = self._store.own_folder(job.name)
            if not resumed:
                self._store.remove(job.name)
            context = JobContext(job, self._service, self._settings, resumed, save, folder)
            context.with_service = resumed or declared
            try:
                save(job)
                work = self._start(context)
            except BaseException:
                context.loop.close()
                if not resumed:
                    self._store.remove(job.name)
                raise
            thread = threading.Thread(target=self._run, args=(context, work), name=job.name)
            with self._lock:
                self._running[job.name] = context, thread
                status = context.status()
                thread.start()
        log.info("job %s started", job.name)
        return status

    def _run(self, context: JobContext, work: Work) -> None:
        name, state = context.job.name, pb.JOB_STATE_FAILED
        try:
            with context.loop:
                work.run()
            state = pb.JOB_STATE_STOPPED if context.stopping.is_set() else pb.JOB_STATE_FINISHED
        except Error as error:
            context.note(str(error))
            if context.stopping.is_set() and isinstance(error, WaitError | UnavailableError):
                state = pb.JOB_STATE_STOPPED
        except Exception as error:
            log.exception("job %s failed", name)
            context.note(f"{type(error).__name__}: {error}")
        with self._lock:
            if name not in self._suspended:
                with suppress(Error):
                    self._store.remove(name)
            context.state = state
            del self._running[name]
            self._ended.append(context.status())
        log.info("job %s ended", name)
        # A job's parts refer to each other, and hold files and buffers. Left to itself, Python
        # would take hours to look for them. By then this thread and its caller have let go.
        collector = threading.Timer(COLLECT_SECONDS, gc.collect)
        collector.daemon = True
        collector.start()
