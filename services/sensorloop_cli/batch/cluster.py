"""Handing tasks to Dask."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from sensorloop.errors import InvalidError, UnavailableError
from sensorloop.extras import extra
from sensorloop_cli.batch.check import KEEPER
from sensorloop_cli.batch.task import Row, Task

with extra("batch", "running a pipeline"):
    # Its classes have no annotations.
    distributed: Any = import_module("distributed")
    import dask.config
    from dask.system import CPU_COUNT

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 10

_LOCAL: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 1,
    # Tasks wait at the scheduler, and not behind a long one at a worker.
    "distributed.scheduler.worker-saturation": 1.0,
    # A step may hold the GIL for long, and a local worker's death is noticed without this.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    # So that a user's function can start processes.
    "distributed.worker.daemon": False,
    # With it, glibc maps each frame's buffer anew.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


def perform(tasks: Sequence[Task], workers: int | None, scheduler: str) -> Iterator[Row]:
    """Gives each task's row as it ends."""
    # Dask logs a traceback for much that it then mends, or that the table says.
    logging.disable(logging.ERROR)
    workers = min(workers or CPU_COUNT, len(tasks))
    with _remote(scheduler) if scheduler else _local(workers) as client:
        suspects: list[Task] = []
        yield from _rows(client, tasks, suspects.append)
        # Dask blames every task that a worker had when it died. Alone, only the culprit fails.
        for task in suspects:
            yield from _rows(client, [task], _convicted)


def _convicted(task: Task) -> Row:
    row = task.survey("it killed its worker, which may have run out of memory")
    task.shelf.clear_drafts()
    return row


def _rows(
    client: Any, tasks: Sequence[Task], killed: Callable[[Task], Row | None]
) -> Iterator[Row]:
    # As bound methods, since Dask would take a named tuple apart.
    futures = client.map(_call, [task.perform for task in tasks], key="pipeline", pure=False)
    waiting = dict(zip(futures, tasks, strict=True))
    ended = distributed.as_completed(futures, client.loop, with_results=True, raise_errors=False)
    for future, result in ended:
        task = waiting[future]
        if isinstance(result, Row):
            yield result
        elif future.status != "error":
            raise UnavailableError("the scheduler was lost; the same command resumes")
        elif not isinstance(error := result[1], distributed.KilledWorker):
            raise UnavailableError(f"Dask cannot run the steps: {type(error).__name__}: {error}")
        elif row := killed(task):
            yield row


def _call(perform: Callable[[], Row]) -> Row:
    return perform()


@contextmanager
def _local(workers: int) -> Iterator[Any]:
    """Whoever reaches a Dask port can run code, so even on loopback each takes this run's key.

    Dask looks up a route to a public address wherever it is not told its own, so it is always told.
    """
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_LOCAL))
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="sensorloop-", ignore_cleanup_errors=True)
        )
        stack.enter_context(dask.config.set({"temporary-directory": scratch}))
        cluster = distributed.LocalCluster(
            host=LOOPBACK,
            protocol="tls",
            security=True,
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            # Dask would count the mapped pages of a recording, and end the worker.
            memory_limit=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
            silence_logs=logging.CRITICAL,
            preload=[__name__],
        )
        stack.enter_context(cluster)
        yield stack.enter_context(distributed.Client(cluster, set_as_default=False))


def dask_setup(_worker: object) -> None:
    """Dask calls it in each local worker. The terminal, its Ctrl-C and stdout are the command's."""
    os.setsid()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ["TTY_COMPATIBLE"] = "0"
    # What a killed worker leaves there goes with the command's own scratch folder.
    tempfile.tempdir = dask.config.get("temporary-directory")
    KEEPER.stack = ExitStack()


def dask_teardown(_worker: object) -> None:
    """Dask would wait for a step that is under way, though nobody wants it any more."""
    assert KEEPER.stack
    KEEPER.stack.close()
    sys.stdout.flush()
    # With the programs that the step has started.
    os.killpg(os.getpid(), signal.SIGKILL)


@contextmanager
def _remote(address: str) -> Iterator[Any]:
    if address.startswith("inproc:"):
        raise InvalidError("a scheduler's address is HOST:PORT, or starts with tcp:// or tls://")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UnavailableError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        if not client.nthreads():
            print(f"the scheduler at {address} has no worker yet; waiting", file=sys.stderr)
        yield client
