"""Ends a worker whose step takes too long.

No thread can be stopped, and a step may never let go of the GIL. So this is a process of its own.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def limited(seconds: float | None, note: Path, text: str) -> Iterator[None]:
    """If the block takes longer, `text` is left in `note`, and this process is killed."""
    if seconds is None:
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds), note, text]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:  # type: ignore[arg-type]
        try:
            yield
        finally:
            watchdog.kill()


def _watch(worker: int, seconds: float, note: Path, text: str) -> None:
    # The pipe ends with the worker, unless that has forked.
    if select.select([sys.stdin], [], [], seconds)[0] or os.getppid() != worker:
        return
    with suppress(OSError):
        note.write_text(text)
    # A local worker leads a group, with the programs that its step has started.
    (os.killpg if os.getpgid(worker) == worker else os.kill)(worker, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
