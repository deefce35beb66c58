"""What processes hold, and whether that grows."""

import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

MEMORY, DESCRIPTORS, THREADS, SHARED = "memory MB", "descriptors", "threads", "shared memory MB"
DISK, FILES = "disk MB", "files"
# What allocators and pools of threads may add as they settle. None of it scales with the run's
# length, so a run that is ten times as long finds a leak that is ten times as slow.
ALLOWANCES = {MEMORY: 24, DESCRIPTORS: 4, THREADS: 6, SHARED: 32, DISK: 64, FILES: 16}
SETTLING_SHARE = {MEMORY: 0.15, DISK: 0.5}
LEAST_ROUNDS = 4

Gauge = tuple[str, str]
"""Whose, and what."""


class Trend(NamedTuple):
    owner: str
    what: str
    before: float
    """The median of the run's second quarter; the first is for warming up."""
    after: float
    """The least of its last quarter. A leak raises even that, and a busy moment does not."""
    most: float
    allowed: float

    @property
    def grows(self) -> bool:
        return self.after > self.allowed


class History:
    """Four bytes a gauge and round: 5 MB in 72 hours."""

    def __init__(self) -> None:
        self._readings: dict[Gauge, array[float]] = {}

    def add(self, readings: Mapping[Gauge, float]) -> None:
        for gauge, value in readings.items():
            self._readings.setdefault(gauge, array("f")).append(value)

    def trends(self) -> Iterator[Trend]:
        for (owner, what), values in self._readings.items():
            if quarter := len(values) // LEAST_ROUNDS:
                before, after = median(values[quarter : 2 * quarter]), min(values[-quarter:])
                allowed = before * (1 + SETTLING_SHARE.get(what, 0)) + ALLOWANCES[what]
                figures = (round(v, 1) for v in (before, after, max(values), allowed))
                yield Trend(owner, what, *figures)


def of_process(owner: str, process: psutil.Process) -> dict[Gauge, float]:
    """Memory is the process's own, in RAM or swapped. Shared memory is what it has mapped."""
    status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    own_kb = sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon", "VmSwap")))
    shared = 0
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if permissions.endswith("s"):
            start, end = (int(address, 16) for address in span.split("-"))
            shared += end - start
    return {
        (owner, MEMORY): own_kb * 1024 / 1e6,
        (owner, DESCRIPTORS): process.num_fds(),
        (owner, THREADS): process.num_threads(),
        (owner, SHARED): shared / 1e6,
    }


def of_folder(folder: Path) -> dict[Gauge, float]:
    sizes = []
    # Rings and retention delete meanwhile.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes.append(Path(parent, name).stat().st_size)
    return {("data folder", DISK): sum(sizes) / 1e6, ("data folder", FILES): len(sizes)}
