"""Pinning the process to CPUs, locking its memory, and running it in real time."""

import ctypes
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sensorloop.errors import Error, InvalidError
from sensorloop_runtime.config import RecorderConfig

# MCL_CURRENT, MCL_FUTURE and MCL_ONFAULT. Without the last, all of the bus's pool would be taken.
_LOCK_WHAT_IS_USED = 1 | 2 | 4


def tune(config: RecorderConfig) -> None:
    """Raises, with the cure, where something that was asked for cannot be had."""
    # Each segment keeps a descriptor until it has its seal.
    _raise_limit(resource.RLIMIT_NOFILE)
    if config.cpus:
        if missing := set(config.cpus) - set(range(os.sysconf("SC_NPROCESSORS_CONF"))):
            raise InvalidError(f"recorder.cpus: this host has no CPU {min(missing)}")
        with _explained("cpus", "choose CPUs that this process may use"):
            for thread in _threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, config.cpus)
    if priority := config.realtime_priority:
        _raise_limit(resource.RLIMIT_RTPRIO)
        with _explained("realtime_priority", f"it needs CAP_SYS_NICE or `ulimit -r {priority}`"):
            for thread in _threads():
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(thread, os.SCHED_FIFO, os.sched_param(priority))
    if config.lock_memory:
        _raise_limit(resource.RLIMIT_MEMLOCK)
        with _explained("lock_memory", "it needs CAP_IPC_LOCK or `ulimit -l unlimited`"):
            if ctypes.CDLL(None, use_errno=True).mlockall(_LOCK_WHAT_IS_USED):
                raise OSError(code := ctypes.get_errno(), os.strerror(code))


def _threads() -> list[int]:
    """Those that come later inherit from them."""
    return [int(path.name) for path in Path("/proc/self/task").iterdir()]


def _raise_limit(kind: int) -> None:
    _, most = resource.getrlimit(kind)
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))


@contextmanager
def _explained(setting: str, cure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"recorder.{setting}: {error.strerror}; {cure}") from None
