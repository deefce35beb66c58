"""Writing beside foxglove-sdk's MCAP writer, reading beside the `mcap` reader, and the service."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from foxglove.mcap import MCAPCompression

import sensorloop
from benchmarks.recorder import files, vehicle
from benchmarks.recorder.files import Cost, Load, timed, write_mcap, write_ours
from benchmarks.rows import Case, Row, against_best
from sensorloop.sender import Sender
from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

ROUNDS = 5
FULL_HD, VGA, SMALL = 1920 * 1080 * 3, 640 * 480 * 3, 64
FOXGLOVE, MCAP, LIMIT = "foxglove-sdk", "mcap", "the limit"
SEEK_GB, SEEK_LIMIT_MS = 20, 5
VEHICLE_SECONDS, VEHICLE_LIMIT_MB = 30, 500

UNINDEXED = ", no chunks or index"

Write = Callable[[Path, Load], None]
PEERS: dict[str, Write] = {
    FOXGLOVE: write_mcap,
    FOXGLOVE + UNINDEXED: partial(write_mcap, use_chunks=False, calculate_data_section_crc=True),
}


@contextmanager
def _folder() -> Iterator[Path]:
    """On a disk, which /tmp often is not."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        yield Path(folder)


@contextmanager
def _services() -> Iterator[tuple[sensorloop.Connection, Path]]:
    with _folder() as data:
        settings = Settings(port=free_port(), data=data, log_level="error")
        with Cluster(settings), settings.connect() as loop:
            yield loop, data


def _median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _write(load: Load, sides: Mapping[str, Write]) -> dict[str, Cost]:
    """Runs the sides in turn, several times over, and reads each one's first file back."""
    expected = load.checksum
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    with _folder() as folder:
        for round_ in range(ROUNDS):
            for name, write in sides.items():
                files.prepare(min(load.size, 2 * 10**9))
                costs[name].append(timed(partial(write, path := folder / "file", load)))
                if not round_ and write is not files.write_bare:
                    read = files.read_mcap if name.startswith(FOXGLOVE) else files.read_ours
                    assert read(path) == expected
                path.unlink()
    return {name: _median(side) for name, side in costs.items()}


def _rate(
    case: str, unit: str, amount: float, costs: Mapping[str, Cost], ours: str, peer: str
) -> Row:
    """By the clock, or by CPU time if the unit says so, against the best side of that name."""
    field = "cpu_seconds" if "CPU" in unit else "seconds"
    rates = {name: amount / getattr(cost, field) for name, cost in costs.items()}
    peers = {n: r for n, r in rates.items() if n in (peer, f"{peer}{UNINDEXED}")}
    return replace(against_best(case, "/s", rates[ours], peers), unit=unit)


def _write_frames(size: int, count: int, case: str) -> Iterator[Row]:
    load, disk = Load.noise(size, count), "the disk, direct I/O"
    sides: dict[str, Write] = {
        "ours": write_ours,
        **PEERS,
        "sealed": partial(write_ours, seal=True),
    }
    costs, gb = _write(load, sides), load.size / 1e9
    yield _rate(case, "GB/CPU-s", gb, costs, "ours", FOXGLOVE)
    # The disk takes that load in a third of a second, which says little of what it sustains.
    longer = Load(load.payloads, 3 * count)
    sustained = _write(longer, {"ours": write_ours, disk: files.write_bare})
    yield _rate(f"{case}-disk", "GB/s", 3 * gb, sustained, "ours", disk)
    yield _rate(f"{case}-rate", "GB/s", gb, costs, "ours", FOXGLOVE)
    indexed = {name: costs[name] for name in ("ours", FOXGLOVE)}
    yield _rate(f"{case}-indexed-peer", "GB/CPU-s", gb, indexed, "ours", FOXGLOVE)
    yield _rate(f"{case}-sealed", "GB/CPU-s", gb, costs, "sealed", FOXGLOVE)
    yield _rate(f"{case}-sealed-rate", "GB/s", gb, costs, "sealed", FOXGLOVE)


def _write_packed(case: str) -> Iterator[Row]:
    """Pictures with four bits of noise on a gradient, which zstd makes about a third smaller."""
    noise = np.random.default_rng(0).integers(0, 16, (8, FULL_HD), np.uint8)
    load, zstd = (
        Load(noise + (np.arange(FULL_HD) // 30_000).astype(np.uint8), 160),
        f"{FOXGLOVE}, zstd",
    )
    sides: dict[str, Write] = {
        "zstd": partial(write_ours, compress=True),
        zstd: partial(write_mcap, compression=MCAPCompression.Zstd, compression_level=1),
        "aes": partial(write_ours, key=files.KEY),
        **PEERS,
    }
    costs = _write(load, sides)
    yield _rate(case, "GB/s", load.size / 1e9, costs, "zstd", zstd)
    yield _rate(f"{case}-encrypted", "GB/s", load.size / 1e9, costs, "aes", FOXGLOVE)


def _write_small(case: str) -> Iterator[Row]:
    load, batched = Load.noise(SMALL, 2_000_000), f"{FOXGLOVE}, 1000 a message"
    sides: dict[str, Write] = {
        "many": partial(write_ours, send=files.send_batches),
        "single": write_ours,
        **PEERS,
        batched: partial(write_mcap, batched=True),
        "sealed": partial(write_ours, seal=True),
    }
    costs = _write(load, sides)
    yield _rate(case, "samples/s", load.count, costs, "many", FOXGLOVE)
    yield _rate(f"{case}-single", "samples/s", load.count, costs, "single", FOXGLOVE)
    yield _rate(f"{case}-single-sealed", "samples/s", load.count, costs, "sealed", FOXGLOVE)
    yield _rate(f"{case}-batched-peer", "samples/s", load.count, costs, "many", batched)


def _read(size: int, count: int, case: str) -> Iterator[Row]:
    """Both check their CRCs, and the consumer reads every byte. First from the disk, then warm."""
    load = Load.noise(size, count)
    expected = load.checksum
    costs: dict[str, list[Cost]] = {}

    def check(read: Callable[[Path], int], path: Path) -> None:
        assert read(path) == expected

    with _folder() as folder:
        write_ours(folder / "ours", load)
        write_mcap(folder / MCAP, load)
        for _ in range(ROUNDS):
            for name, read in ("ours", files.read_ours), (MCAP, files.read_mcap):
                files.evict(folder / name)
                files.prepare(load.size)
                for side in f"{name}, cold", name:
                    costs.setdefault(side, []).append(timed(partial(check, read, folder / name)))
    medians = {name: _median(side) for name, side in costs.items()}
    unit, amount = ("samples/s", count) if size == SMALL else ("GB/s", load.size / 1e9)
    yield _rate(case, unit, amount, medians, "ours", MCAP)
    yield _rate(f"{case}-cold", unit, amount, medians, "ours, cold", f"{MCAP}, cold")


def _seek(case: str) -> Iterator[Row]:
    """Opens a recording of the vehicle's channels, and takes the first sample from some time on."""
    sensors = vehicle.CAMERAS + vehicle.OTHERS
    ticks = round(SEEK_GB / vehicle.GB_PER_S * 10)
    with _folder() as folder:
        with sensorloop.Writer(path := folder / "large.rec", seal=False) as out:
            senders = [out.channel(sensor.name, encoding="raw") for sensor in sensors]
            tenths = [np.zeros((s.rate_hz // 10, s.size), np.uint8) for s in sensors]
            for tick in range(ticks):
                for sender, rows in zip(senders, tenths, strict=True):
                    sender.send_many(rows, tick * 10**8 + np.arange(len(rows)) * 10**8 // len(rows))

        def seek(pattern: str, start_ns: int) -> float:
            started = time.perf_counter()
            with sensorloop.Recording(path) as recording:
                sample = next(recording.samples(pattern, start_ns=start_ns))
            assert 0 <= sample.time_ns - start_ns < 10**8
            return (time.perf_counter() - started) * 1000

        starts = np.random.default_rng(0).integers(0, (ticks - 1) * 10**8, 15).tolist()
        for suffix, pattern in ("", "*"), ("-camera", "camera0"):
            warm = [[seek(pattern, start_ns) for _ in range(2)][1] for start_ns in starts]
            yield against_best(case + suffix, "ms", statistics.median(warm), {LIMIT: SEEK_LIMIT_MS})


def _vehicle(case: str) -> Iterator[Row]:
    with _services() as (loop, data):
        result = vehicle.run(loop, data, VEHICLE_SECONDS)
    yield against_best(case, "GB/s", result.gb_per_s, {"the sensors": vehicle.GB_PER_S})
    yield Row(f"{case}-lost", "samples", result.lost, 0, LIMIT, float(not result.lost))
    for suffix, unit, value, limit in (
        ("memory", "MB", result.peak_mb, {LIMIT: VEHICLE_LIMIT_MB}),
        ("memory-own", "MB", result.own_mb, {LIMIT: VEHICLE_LIMIT_MB}),
        ("cpu", "cores", result.cores, {"this host": os.cpu_count() or 1}),
        ("seal-backlog", "GB", result.backlog_gb, {"all": vehicle.GB_PER_S * VEHICLE_SECONDS}),
        ("stop", "s", result.stop_seconds, {"the drive": VEHICLE_SECONDS}),
    ):
        yield against_best(f"{case}-{suffix}", unit, value, dict(limit))


def _calls(case: str) -> Iterator[Row]:
    """`Record` and `DownloadRecording`, over loopback. The peer writes in its own process."""
    frames, small = Load.noise(FULL_HD, 120), Load.noise(SMALL, 1_000_000)
    with _services() as (loop, data):

        def record(send: Callable[[Sender, Load], None], path: Path, load: Load) -> None:
            with loop.recordings.writer("call") as out:
                send(out.channel("data", encoding="raw"), load)
            (data / "recordings" / "call" / "000000.rec").rename(path)
            loop.recordings.delete("call")

        for suffix, unit, amount, load, send in (
            ("", "GB/s", frames.size / 1e9, frames, files.send_each),
            ("-small", "samples/s", small.count, small, files.send_batches),
        ):
            costs = _write(load, {"ours": partial(record, send), **PEERS})
            yield _rate(case + suffix, unit, amount, costs, "ours", FOXGLOVE)
        (stored := data / "recordings" / "stored").mkdir()
        write_ours(stored / "000000.rec", frames)
        copy = "a copy on the disk"
        costs = {
            "ours": timed(partial(loop.recordings.download, "stored", data / "download")),
            copy: timed(partial(_copy, stored, data / "copy")),
        }
        assert files.read_ours(data / "download") == frames.checksum
        yield _rate(f"{case}-download", "GB/s", frames.size / 1e9, costs, "ours", copy)


def _copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target)
    os.sync()


def _commands(case: str) -> Iterator[Row]:
    """From the disk, with the interpreter's start, beside the SHA-256 that each computes."""
    load, command = Load.noise(FULL_HD, 320), str(Path(sys.executable).with_name("sensorloop"))
    digest = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"
    with _folder() as folder:
        write_ours(source := folder / "source.rec", load, seal=True)
        out, costs = folder / "out.rec", {}
        for name, words in {
            "hashlib": [sys.executable, "-c", digest, source],
            "verify": [command, "verify", source],
            **{n: [command, n, source, "-o", out] for n in ("cut", "merge", "recover")},
        }.items():
            files.evict(source)
            costs[name] = timed(partial(subprocess.run, words, check=True, capture_output=True))
            if out.exists():
                assert files.read_ours(out) == load.checksum
                out.unlink()
            if name != "hashlib":
                yield _rate(f"{case}-{name}", "GB/s", load.size / 1e9, costs, name, "hashlib")


CASES: dict[str, Case] = {
    "write-frames": partial(_write_frames, FULL_HD, 240),
    "write-vga": partial(_write_frames, VGA, 1500),
    "write-small": _write_small,
    "write-packed": _write_packed,
    "read-frames": partial(_read, FULL_HD, 300),
    "read-small": partial(_read, SMALL, 1_000_000),
    "seek": _seek,
    "vehicle": _vehicle,
    "calls": _calls,
    "commands": _commands,
}
