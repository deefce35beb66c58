"""One timed run: a publisher and its subscribers, each a process of its own.

Every subscriber computes the CRC32C of all that it gets, which has to be the publisher's.
"""

import statistics
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
from fastcrc.crc32 import iscsi as crc32c

from benchmarks.bus.transports import Buffer, Ours, Transport
from benchmarks.processes import TIMEOUT_SECONDS, cpu_seconds, hear, started
from sensorloop_runtime.host import free_port

STAMP = struct.Struct("<q")
ROWS_A_CALL = 1000
DISTINCT_PAYLOADS = 4


@dataclass(frozen=True)
class Load:
    shape: tuple[int, ...]
    count: int
    """Timed samples. A fifth as many come before, to warm up."""
    how: Literal["send", "render", "send_many"] = "send"
    period: float = 0.0
    """Seconds between samples when latency is measured; 0 for as fast as they go."""
    subscribers: int = 1

    @property
    def warm_up(self) -> int:
        return self.count // 5

    @property
    def skipped_bytes(self) -> int:
        """The stamp is left out of the checksum."""
        return STAMP.size if self.period or self.how == "render" else 0


class Result(NamedTuple):
    rate: float
    """Samples a second, at the slowest subscriber."""
    latency_ms: float
    """The median, from the call that sends until the subscriber has read every byte."""
    cpu_ms: float
    """For a sample, in all processes."""


def run(transport: type[Transport], load: Load, bus_port: int, bus: psutil.Process) -> Result:
    ports = [bus_port, *(free_port() for _ in range(load.subscribers))]
    with ExitStack() as running:
        pipes, processes = [], [bus]
        for role, number in *((_subscribe, n) for n in range(load.subscribers)), (_publish, 0):
            pipe, process = running.enter_context(started(role, transport, load, ports, number))
            pipes.append(pipe)
            processes.append(process)
        cpu = -cpu_seconds(processes)
        pipes[-1].send("go")
        answers = [hear(pipe) for pipe in pipes[:-1]]
        cpu += cpu_seconds(processes)
        pipes[-1].send("all have arrived")
        checksum = hear(pipes[-1])
    if any(crc != checksum for crc, _, _ in answers):
        raise RuntimeError(f"{transport.__name__} did not deliver what was sent")
    rate = load.count / max(seconds for _, seconds, _ in answers)
    return Result(rate, answers[0][2], 1000 * cpu / (load.count + load.warm_up))


def _publish(kind: type[Transport], load: Load, ports: list[int], _: int, pipe: Connection) -> None:
    total, rows = load.warm_up + load.count, ROWS_A_CALL if load.how == "send_many" else 1
    random = np.random.default_rng(0)
    tables = random.integers(0, 256, (DISTINCT_PAYLOADS, rows, np.prod(load.shape)), np.uint8)
    small = len(load.shape) == 1 and not load.period
    payloads: list[Any] = [(bytes if small else bytearray)(table.data) for table in tables]
    order = [n % DISTINCT_PAYLOADS for n in range(total // rows)]

    def stamp(buffer: Any) -> None:
        STAMP.pack_into(buffer, 0, time.monotonic_ns())

    with ExitStack() as resources:
        transport = kind(ports, resources)
        send = transport.open(load.shape)
        pipe.send("ready")
        pipe.recv()
        if load.how == "send_many":
            for n in order:
                transport.send_many(send, tables[n])
        elif load.how == "send" and not load.period:
            for n in order:
                send(payloads[n])
        else:
            for n in order:
                if load.how == "render":
                    transport.render(send, payloads[n], stamp)
                else:
                    stamp(payloads[n])
                    send(payloads[n])
                if load.period:
                    time.sleep(load.period)
        pipe.recv()
    checksum = 0
    for n in order:
        checksum = crc32c(memoryview(payloads[n])[load.skipped_bytes :], checksum)
    pipe.send(checksum)


def _subscribe(
    kind: type[Transport], load: Load, ports: list[int], number: int, pipe: Connection
) -> None:
    with ExitStack() as resources:
        payloads = kind(ports, resources).subscribe(number)
        if load.how == "send_many" and not issubclass(kind, Ours):
            payloads = chain.from_iterable(map(_cutter(load.shape[0]), payloads))
        pipe.send("ready")
        checksum, _ = _read(islice(payloads, load.warm_up), load, 0)
        begun = time.perf_counter()
        checksum, latencies = _read(islice(payloads, load.count), load, checksum)
        seconds = time.perf_counter() - begun
        pipe.send((checksum, seconds, statistics.median(latencies or [0]) / 1e6))
        pipe.poll(TIMEOUT_SECONDS)


def _read(payloads: Iterator[Buffer], load: Load, checksum: int) -> tuple[int, list[int]]:
    latencies = []
    if not load.skipped_bytes:
        for payload in payloads:
            checksum = crc32c(payload, checksum)
    for payload in payloads:
        checksum = crc32c(memoryview(payload)[STAMP.size :], checksum)
        latencies.append(time.monotonic_ns() - STAMP.unpack_from(payload)[0])
    return checksum, latencies


def _cutter(size: int) -> Callable[[Buffer], list[Buffer]]:
    return lambda message: [message[at : at + size] for at in range(0, len(message), size)]
