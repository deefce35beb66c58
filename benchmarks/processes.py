"""The processes of a benchmark."""

import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

TIMEOUT_SECONDS = 60
# With these, glibc reuses large buffers instead of mapping each anew. That more than doubles the
# speed of peers that allocate for every frame. The services run without them, as users have them.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
CONTEXT = multiprocessing.get_context("spawn")


@contextmanager
def services() -> Iterator[tuple[int, dict[str, psutil.Process]]]:
    """Private services: the bus's port, and the processes by name."""
    with tempfile.TemporaryDirectory() as data:
        settings = Settings(port=free_port(), data=Path(data), log_level="warning")
        with Cluster(settings), settings.connect() as loop:
            yield settings.port, {n: psutil.Process(s.pid) for n, s in loop.services().items()}


@contextmanager
def started(
    role: Callable[..., None], *args: object
) -> Iterator[tuple[Connection, psutil.Process]]:
    """Runs `role(*args, pipe)` in a new process, and waits for its first word: that it is ready."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=role, args=(*args, theirs))
    os.environ.update(ALLOCATOR)
    process.start()
    for name in ALLOCATOR:
        del os.environ[name]
    theirs.close()
    try:
        hear(ours)
        yield ours, psutil.Process(process.pid)
    finally:
        ours.close()
        process.join(5)
        process.kill()


@contextmanager
def program(command: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, process_group=0) as process:
        try:
            yield process
        finally:
            process.terminate()


def redis_server(port: int) -> AbstractContextManager["subprocess.Popen[bytes]"]:
    """One that keeps nothing."""
    return program(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""])


def hear(pipe: Connection, seconds: float = TIMEOUT_SECONDS) -> Any:
    if not pipe.poll(seconds):
        raise TimeoutError("a process of the benchmark does not answer")
    return pipe.recv()


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
