"""The encoder's jobs that this host runs for subscribers on others."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from sensorloop.errors import Error, UnavailableError
from sensorloop.v1.encoder_pb2 import EncodeJob
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING, Job
from sensorloop_bus.wishes import LINK_JOB, Start, link_job
from sensorloop_runtime.config import Settings

CHECK_SECONDS = 1.0

Answer = Callable[[Error | None], None]


class Encodings:
    """They are ordinary jobs, and outlive a crash; so those that nobody wants are looked for."""

    def __init__(self, settings: Settings, is_needed: Callable[[Start], bool]) -> None:
        """`is_needed` says whether a subscriber waits for pictures that are published now."""
        self._settings, self._is_needed = settings, is_needed
        self._users: Counter[str] = Counter()
        self._starts: dict[str, Start] = {}
        self._answers: dict[str, list[Answer]] = {}
        # Those that have run, and are waited for while the encoder restarts.
        self._proven: set[str] = set()
        self._tidy = False
        self._wake = asyncio.Event()

    def acquire(self, start: Start, answer: Answer) -> None:
        """Calls `answer` once the job runs, and again if it turns out that it cannot."""
        if not start.HasField("encode"):
            answer(None)
            return
        name = link_job(start)
        self._users[name] += 1
        self._starts[name] = start
        self._answers.setdefault(name, []).append(answer)
        self._wake.set()

    def release(self, start: Start) -> None:
        if start.HasField("encode"):
            self._users[name := link_job(start)] -= 1
            if not self._users[name]:
                del self._users[name], self._starts[name]
                self._answers.pop(name, None)
                self._proven.discard(name)
                self._tidy = False
                self._wake.set()

    async def keep(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), CHECK_SECONDS)
            self._wake.clear()
            if self._starts or not self._tidy:
                await self._settle(dict(self._starts))

    async def _settle(self, starts: dict[str, Start]) -> None:
        self._tidy = True
        try:
            errors = await asyncio.to_thread(self._arrange, starts)
        except Error as error:
            self._tidy, errors = False, dict.fromkeys(starts, error)
        for name in starts.keys() & self._starts.keys():
            cause = errors.get(name)
            if not cause:
                self._proven.add(name)
            # A host without an encoder fails nobody until it has pictures for them.
            harmless = name in self._proven or not self._is_needed(starts[name])
            waits = isinstance(cause, UnavailableError) and harmless
            for answer in self._answers.get(name, ()) if waits else self._answers.pop(name, ()):
                answer(None if waits else cause)

    def _arrange(self, starts: dict[str, Start]) -> dict[str, Error]:
        errors = {}
        with self._settings.connect(name="bus") as loop:
            listed = loop.jobs.list("encoder")
            running = {status.job.name for status in listed if status.state == JOB_STATE_RUNNING}
            for name in starts.keys() - running:
                start = starts[name]
                work = EncodeJob(channels=start.patterns, settings=start.encode, suffix=f"@{name}")
                try:
                    loop.jobs.create(Job(name=name, encode=work, local=True))
                except Error as error:
                    errors[name] = error
            for name in filter(LINK_JOB.fullmatch, running - starts.keys()):
                loop.jobs.stop(name, "encoder")
        return errors
