"""Each side's way to write and to read a file. Every write ends with the data on the disk."""

import ctypes
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import foxglove
import numpy as np
from foxglove.mcap import MCAPWriteOptions
from mcap.reader import make_reader
from numpy.typing import NDArray

from sensorloop import Recording, Writer
from sensorloop.rec.disk import BUFFER_BYTES, aligned_buffer, bypass_cache
from sensorloop.rec.format import crc32c
from sensorloop.sender import Sender

KEY = bytes(range(32))
BATCH = 1000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Load:
    """`count` samples, which go round the rows of `payloads`, 1 ms apart."""

    payloads: NDArray[np.uint8]
    count: int

    @classmethod
    def noise(cls, size: int, count: int) -> "Load":
        distinct = BATCH if size < 4096 else 8
        return cls(np.random.default_rng(0).integers(0, 256, (distinct, size), np.uint8), count)

    @property
    def size(self) -> int:
        return self.count * len(self.payloads[0])

    @cached_property
    def samples(self) -> Sequence[tuple[int, bytes]]:
        distinct = [row.tobytes() for row in self.payloads]
        return [(n * 10**6, distinct[n % len(distinct)]) for n in range(self.count)]

    @cached_property
    def checksum(self) -> int:
        return checksum(payload for _, payload in self.samples)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def prepare(size: int) -> None:
    """Gives the next side what it needs of memory at its cheapest, which helps the peers most.

    glibc is to reuse large buffers; and a virtual machine may have handed its free pages back.
    """
    for option, value in (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 1 << 30):
        ctypes.CDLL(None).mallopt(option, value)
    os.sync()
    np.ones(size + (64 << 20), np.uint8)


def timed(work: Callable[[], object]) -> Cost:
    started, cpu = time.perf_counter(), time.process_time()
    work()
    return Cost(time.perf_counter() - started, time.process_time() - cpu)


def checksum(payloads: Iterable[bytes | memoryview]) -> int:
    crc = 0
    for payload in payloads:
        crc = crc32c(payload, crc)
    return crc


def send_each(sender: Sender, load: Load) -> None:
    send = sender.send
    for time_ns, payload in load.samples:
        send(payload, time_ns=time_ns)


def send_batches(sender: Sender, load: Load) -> None:
    for start in range(0, load.count, BATCH):
        sender.send_many(load.payloads, times_ns=np.arange(start, start + BATCH) * 10**6)


def write_ours(
    path: Path,
    load: Load,
    send: Callable[[Sender, Load], None] = send_each,
    seal: bool = False,
    **options: Any,
) -> None:
    with Writer(path, seal, **options) as out:
        send(out.channel("data", encoding="raw"), load)


def write_mcap(path: Path, load: Load, batched: bool = False, **choices: Any) -> None:
    """One checksum over each byte, as ours has. By default it would compute two."""
    usual: dict[str, Any] = {"compression": None, "calculate_data_section_crc": False}
    options = MCAPWriteOptions(**usual | choices)
    context = foxglove.Context()
    schema = foxglove.Schema(name="raw", encoding="raw", data=b"raw")
    log = foxglove.Channel("data", schema=schema, message_encoding="raw", context=context).log
    with foxglove.open_mcap(path, context=context, writer_options=options):
        if batched:
            for start in range(0, load.count, BATCH):
                log(load.payloads.tobytes(), log_time=start * 10**6)
        else:
            for time_ns, payload in load.samples:
                log(payload, log_time=time_ns)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bare(path: Path, load: Load) -> None:
    """The disk's own speed: one buffer again and again, with direct I/O, into reserved space."""
    buffer = aligned_buffer(BUFFER_BYTES)
    buffer[:] = np.resize(load.payloads, BUFFER_BYTES).data
    with path.open("wb", buffering=0) as file:
        bypass_cache(file.fileno())
        os.posix_fallocate(file.fileno(), 0, load.size)
        for start in range(0, load.size, BUFFER_BYTES):
            file.write(buffer[: min(BUFFER_BYTES, (load.size - start) // 4096 * 4096)])
        os.fdatasync(file.fileno())


def read_ours(path: Path) -> int:
    with Recording(path, KEY) as recording:
        crc = 0
        for sample in recording.samples():
            crc = crc32c(sample.payload, crc)
        return crc


def read_mcap(path: Path) -> int:
    with path.open("rb") as file:
        crc = 0
        for _, _, message in make_reader(file, validate_crcs=True).iter_messages():
            crc = crc32c(message.data, crc)
        return crc


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
