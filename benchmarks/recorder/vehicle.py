"""A test vehicle's sensors, through the bus and the recorder service."""

import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import sensorloop
from benchmarks.processes import cpu_seconds, hear, started

WATCH_SECONDS = 0.25
CHECK_EVERY_SECONDS = 10


class Sensor(NamedTuple):
    name: str
    size: int
    rate_hz: int

    def payload(self) -> bytearray:
        return bytearray(np.random.default_rng(list(self.name.encode())).bytes(self.size))


# 5 megapixels of 16 bits; 16 columns of 128 beams to a packet; CAN FD frames on a busy bus.
CAMERAS = [Sensor(f"camera{n}", 2880 * 1728 * 2, 30) for n in range(4)]
OTHERS = [
    Sensor("lidar", 24_832, 1280),
    Sensor("imu", 64, 1000),
    Sensor("gnss", 100, 10),
    *(Sensor(f"can{n}", 72, 3000) for n in range(4)),
]
GB_PER_S = sum(sensor.size * sensor.rate_hz for sensor in CAMERAS + OTHERS) / 1e9


class Result(NamedTuple):
    gb_per_s: float
    lost: int
    peak_mb: float
    """All that is resident, which includes the bus's shared memory that it has read."""
    own_mb: float
    cores: float
    backlog_gb: float
    stop_seconds: float


def drive(address: str, sensors: Sequence[Sensor], seconds: int, pipe: Connection) -> None:
    """Live publishers, which never wait for a subscriber. Each sample is a `send` of its own."""
    with sensorloop.connect(address) as loop:
        options = {"encoding": "raw", "live": True}
        senders = [loop.publisher(s.name, rate_hz=s.rate_hz, **options) for s in sensors]  # type: ignore[arg-type]
        payloads, sent = [sensor.payload() for sensor in sensors], [0] * len(sensors)
        pipe.send("ready")
        start_ns = pipe.recv()
        while any(count < s.rate_hz * seconds for count, s in zip(sent, sensors, strict=True)):
            elapsed = min((time.monotonic_ns() - start_ns) / 1e9, seconds)
            for n, (sensor, payload) in enumerate(zip(sensors, payloads, strict=True)):
                for number in range(sent[n], int(elapsed * sensor.rate_hz)):
                    payload[:8] = number.to_bytes(8, "little")
                    senders[n].send(payload, start_ns + (number + 1) * 10**9 // sensor.rate_hz)
                    sent[n] += 1
            time.sleep(0.001)
    pipe.send(time.monotonic_ns())


def run(loop: sensorloop.Connection, data: Path, seconds: int) -> Result:
    recorder = psutil.Process(loop.services()["recorder"].pid)
    peaks, done = [0.0, 0.0, 0.0], threading.Event()

    def watch() -> None:
        while not done.wait(WATCH_SECONDS):
            memory, backlog = recorder.memory_info(), loop.recordings.status().seal_backlog_bytes
            now = memory.rss / 1e6, (memory.rss - memory.shared) / 1e6, backlog / 1e9
            peaks[:] = map(max, peaks, now)

    watcher = threading.Thread(target=watch)
    with (
        started(drive, loop.address, CAMERAS, seconds) as (cameras, _),
        started(drive, loop.address, OTHERS, seconds) as (others, _),
    ):
        loop.recordings.start("vehicle")
        watcher.start()
        try:
            cpu, start_ns = cpu_seconds([recorder]), time.monotonic_ns()
            for pipe in cameras, others:
                pipe.send(start_ns)
            taken = (max(hear(pipe, 2 * seconds) for pipe in (cameras, others)) - start_ns) / 1e9
            cores = (cpu_seconds([recorder]) - cpu) / taken
            stopping = time.monotonic()
            loop.recordings.stop("vehicle")
        finally:
            done.set()
            watcher.join()
    stop_seconds = time.monotonic() - stopping
    lost, size = _check(data / "recordings" / "vehicle", seconds, start_ns)
    return Result(size / taken / 1e9, lost, *peaks[:2], cores, peaks[2], stop_seconds)  # type: ignore[call-arg]


def _check(folder: Path, seconds: int, start_ns: int) -> tuple[int, int]:
    """Counts every sample, and compares the bytes of a part. Gives the losses and the size."""
    sensors = {sensor.name: sensor for sensor in CAMERAS + OTHERS}
    payloads = {name: sensor.payload() for name, sensor in sensors.items()}
    with sensorloop.Recording(folder) as recording:
        totals = recording.summary()
        assert all(segment.sealed for segment in recording.segments)
        assert all(t.count + t.missed == sensors[t.channel.name].rate_hz * seconds for t in totals)
        assert len(totals) == len(sensors)
        for second in range(0, seconds, CHECK_EVERY_SECONDS):
            first = start_ns + second * 10**9
            for sample in recording.samples(start_ns=first, end_ns=first + 10**9 // 2):
                payloads[sample.channel][:8] = sample.sequence.to_bytes(8, "little")
                assert payloads[sample.channel] == sample.payload
    return sum(total.missed for total in totals), sum(total.payload_bytes for total in totals)
