"""A replay as a job: what it waits for, what it stores for a restart, and what it leaves."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sensorloop.channel import matches
from sensorloop.errors import Error, InvalidError, NotFoundError, UnavailableError, WaitError
from sensorloop.services import SERVICES
from sensorloop.v1.job_pb2 import Job
from sensorloop.v1.replay_pb2 import ReplayReport
from sensorloop_replay import report, selection
from sensorloop_replay.replay import Replay
from sensorloop_runtime.checkpoint import Checkpoint
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.jobs import ENDED_JOBS_LISTED

SAVE_EVERY_SECONDS = 1.0
# A replay looks for its subscribers often at first, and then ever more seldom.
SUBSCRIBER_CHECK_SECONDS, IDLE_CHECK_SECONDS = 0.02, 0.25
# How long a replay that starts with its service waits for the others; not all need to be running.
SERVICES_SECONDS = 10.0
# How long a run in lockstep waits, at its end, for jobs to give up what they have made of it.
JOBS_SECONDS = 5.0


class Replays:
    """The replays that run, and the reports of the last that have ended. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, ReplayJob] = {}
        self._reports: deque[ReplayReport] = deque(maxlen=ENDED_JOBS_LISTED)

    def start(self, context: JobContext) -> "ReplayJob":
        job = ReplayJob(context, self)
        with self._lock:
            self._running[context.job.name] = job
        return job

    def ended(self, result: ReplayReport) -> None:
        with self._lock:
            del self._running[result.name]
            self._reports.append(result)

    def running(self) -> dict[str, "ReplayJob"]:
        with self._lock:
            return dict(self._running)

    def find(self, name: str) -> "ReplayJob":
        running = self.running()
        if not name and len(running) > 1:
            raise InvalidError(f"several replays are running; name one of {', '.join(running)}")
        if not (job := running.get(name or next(iter(running), ""))):
            raise NotFoundError(f"no replay {f'called {name!r} ' * bool(name)}is running")
        return job

    def report(self, name: str) -> ReplayReport:
        try:
            return self.find(name).replay.report()
        except NotFoundError:
            with self._lock:
                ended = [result for result in self._reports if name in ("", result.name)]
            if not ended:
                raise NotFoundError(
                    f"there is no replay {f'called {name!r}' if name else 'yet'}"
                ) from None
            return ended[-1]


class ReplayJob:
    def __init__(self, context: JobContext, replays: Replays) -> None:
        self._context, self._replays = context, replays
        job = context.job.replay
        if job.lockstep and job.HasField("progress"):
            raise Error("a run in lockstep cannot go on after a restart of its service")
        self.replay = Replay(context)
        # Those that ran when it last began, and are worth waiting for after a restart.
        self._services = Checkpoint(context.own_folder / "services")
        if not job.HasField("progress"):
            self._services.remove()
        # A thread of its own, since the disk can take longer than samples are sent ahead.
        self._saver = ThreadPoolExecutor(1, "save")
        self._saved_at = time.monotonic()
        context.on_stop, context.describe = self.replay.player.stop, self.replay.message
        try:
            if not context.with_service:
                self._open()
        except BaseException:
            self.replay.close()
            raise

    def run(self) -> None:
        context, replay, failure = self._context, self.replay, ""
        try:
            if context.with_service:
                self._await_services()
                self._open()
            self._await_subscribers()
            if not context.stopping.is_set():
                self._play()
        except Exception as error:
            # A stop cuts a wait for subscribers short, which is no failure.
            if not (context.stopping.is_set() and isinstance(error, WaitError)):
                failure = str(error)
            raise
        finally:
            self._saver.shutdown()
            result = replay.report(failure)
            try:
                self._store(result)
                replay.close()
                if context.job.replay.lockstep:
                    with suppress(UnavailableError):
                        self._await_jobs()
            finally:
                self._replays.ended(result)

    def save(self) -> None:
        """Stores, soon, what a restart goes on from."""
        self._saved_at = time.monotonic()
        job = Job(name=self._context.job.name, replay=self.replay.resumable())
        # It refuses once the job has ended, and then nothing is to be stored.
        with suppress(RuntimeError):
            self._saver.submit(self._context.save, job)

    def _play(self) -> None:
        self.replay.begin()
        self.save()
        try:
            self.replay.player.run(after_each=self._save_in_time)
        finally:
            if self._context.stopping.is_set():
                self.save()
        self.replay.end()

    def _store(self, result: ReplayReport) -> None:
        try:
            report.store(result, self._context.data_folder)
        except Error as error:
            result.file = ""
            self._context.note(f"its report is not stored: {error}")

    def _save_in_time(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS:
            self.save()

    def _open(self) -> None:
        self.replay.open()
        self._services.save(list(self._context.loop.services()))
        job = self._context.job.replay
        if job.lockstep and not job.wait_for_subscribers:
            self._context.loop.begin_lockstep()

    def _await_services(self) -> None:
        """Their jobs are to miss nothing, and to have the channels that they derive."""
        context, deadline = self._context, time.monotonic() + SERVICES_SECONDS
        awaited = set(self._services.load() or SERVICES) - {"replay"}
        while awaited - context.insist(context.loop.services).keys():
            if context.stopping.wait(SUBSCRIBER_CHECK_SECONDS) or time.monotonic() > deadline:
                return

    def _await_jobs(self) -> None:
        """Or the next run's subscribers would begin with this one's video, or its last results."""
        loop, deadline = self._context.loop, time.monotonic() + JOBS_SECONDS
        left = selection.derived_from(self.replay.output.names, loop.channels())
        loop.end_lockstep()
        while left and time.monotonic() < deadline:
            time.sleep(SUBSCRIBER_CHECK_SECONDS)
            left &= {c.channel.name for c in loop.channels().channels if c.publisher}

    def _await_subscribers(self) -> None:
        context, names = self._context, self.replay.output.names
        job, pause = context.job.replay, SUBSCRIBER_CHECK_SECONDS
        while job.wait_for_subscribers and not context.stopping.is_set():
            subscribers = context.insist(context.loop.channels).subscribers
            there = sum(
                any(matches(name, s.start.patterns) for name in names)
                for s in subscribers
                if not (job.lockstep and s.start.latest)
            )
            if there >= job.wait_for_subscribers:
                break
            self.replay.waiting = f"waiting for subscribers: {there} of {job.wait_for_subscribers}"
            context.stopping.wait(pause)
            pause = min(1.05 * pause, IDLE_CHECK_SECONDS)
        self.replay.waiting = ""
        if job.lockstep and job.wait_for_subscribers:
            context.loop.begin_lockstep()
