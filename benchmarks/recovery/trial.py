"""Kills each service and Redis in turn, under the load of `sensorloop feed`."""

import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import redis

from benchmarks.processes import program, redis_server
from benchmarks.recovery.witness import (
    LIVE,
    OUTPUTS,
    REPLAYED,
    SOURCES,
    Witness,
    check_gaps,
    numbered,
)
from sensorloop import Connection, Recording, UnavailableError
from sensorloop.services import SERVICES, recording_folder
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_cli.cluster import Cluster
from sensorloop_cli.demo.feed import RECORDED
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

VICTIMS = (*SERVICES, "redis")
RECORDING = "whole"
PATIENCE_SECONDS = 60.0
CHECK_SECONDS = 0.05


class Outcome(NamedTuple):
    seconds: float
    """From the kill until every job had delivered a correct, new sample."""
    missed: int
    """What the witness was told it had lost, on all its channels."""


def run(folder: Path) -> dict[str, Outcome]:
    """Raises if a sample is wrong or repeated, or is missing without a gap."""
    port, witness = free_port(), Witness()
    settings = Settings.model_validate(
        {"port": free_port(), "data": folder, "redis": f"127.0.0.1:{port}", "log_level": "error"}
    )
    feed = [sys.executable, "-m", "sensorloop_cli", "feed", "--address", settings.address]
    with ExitStack() as stack:
        store = stack.enter_context(redis_server(port))
        stack.enter_context(Cluster(settings))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        loop = stack.enter_context(settings.connect())
        watching = thread.submit(witness.watch, loop.subscribe(SOURCES, OUTPUTS, LIVE, REPLAYED))
        loop.recordings.start(RECORDING, RECORDED, REPLAYED)
        stack.enter_context(program(feed))
        _await_flow(loop, witness, watching)
        outcomes = {}
        for victim in VICTIMS:
            jobs, missed = _running_jobs(loop), sum(witness.missed.values())
            pid = store.pid if victim == "redis" else loop.services()[victim].pid
            os.kill(pid, signal.SIGKILL)
            killed_at = time.monotonic()
            if victim == "redis":
                store.wait()
                _await_flow(loop, witness, watching)
                store = stack.enter_context(redis_server(port))
                _until(lambda: _knows(port, len(jobs)), watching)  # noqa: B023
            else:
                _until(lambda: _pid(loop, victim) not in (0, pid), watching)  # noqa: B023
            _until(lambda: _running_jobs(loop) == jobs, watching)  # noqa: B023
            _await_flow(loop, witness, watching)
            seconds = time.monotonic() - killed_at
            outcomes[victim] = Outcome(seconds, sum(witness.missed.values()) - missed)
        loop.recordings.stop(RECORDING)
    watching.result()
    _check_recording(recording_folder(settings.data, RECORDING))
    return outcomes


def _await_flow(loop: Connection, witness: Witness, watching: Future[None]) -> None:
    """Until each job has made a correct sample from now on, and the recorder has taken one."""
    now_ns, recorded = time.time_ns(), []

    def flows() -> bool:
        recorded.append(sum(r.samples for r in loop.recordings.status().recordings))
        sound = (witness.sound.get(name, (0, 0))[0] > now_ns for name in (*OUTPUTS, *REPLAYED))
        return all(sound) and recorded[-1] > recorded[0]

    _until(flows, watching)


def _until(condition: Callable[[], bool], watching: Future[None]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if watching.done():
            watching.result()
        with suppress(UnavailableError, redis.ConnectionError):
            if condition():
                return
        time.sleep(CHECK_SECONDS)
    raise AssertionError(f"the services have not recovered in {PATIENCE_SECONDS:g} s")


def _pid(loop: Connection, name: str) -> int:
    return service.pid if (service := loop.services().get(name)) else 0


def _running_jobs(loop: Connection) -> set[str]:
    return {s.job.name for s in loop.jobs.list() if s.state == JOB_STATE_RUNNING}


def _knows(port: int, jobs: int) -> bool:
    """Whether Redis, which has started empty, has every lease, every job and the catalog again."""
    with redis.Redis("127.0.0.1", port) as client:
        fields = [name for key in client.keys("sensorloop:jobs:*") for name in client.hkeys(key)]
        return (
            sum(name[:1].isalnum() for name in fields) == jobs
            and len(client.keys("sensorloop:service:*")) == len(SERVICES)
            and bool(client.keys("sensorloop:catalog:*"))
        )


def _check_recording(folder: Path) -> None:
    with Recording(folder) as recording:
        if len(recording.segments) != 2:
            raise AssertionError("the recording has not gone on in a second segment")
        last: dict[str, int] = {}
        for sample in recording.samples():
            check_gaps(last, numbered(sample))
