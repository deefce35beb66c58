"""The bus beside Zenoh, and beside plain protobuf over gRPC."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bus import trial
from benchmarks.bus.transports import (
    Ours,
    OursInline,
    PlainGrpc,
    Transport,
    Zenoh,
    ZenohShared,
    ZenohTcp,
)
from benchmarks.bus.trial import Load, Result
from benchmarks.processes import services
from benchmarks.rows import Case, Row, against_best

ROUNDS = 3
FULL_HD, VGA, UHD, SMALL = (1080, 1920, 3), (480, 640, 3), (2160, 3840, 3), (64,)
START_LIMIT_SECONDS = 0.3

Sides = Mapping[str, tuple[type[Transport], Load]]


def _medians(sides: Sides) -> dict[str, Result]:
    """Runs the sides in turn, several times over."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    with services() as (port, processes):
        for _ in range(ROUNDS):
            for name, (transport, load) in sides.items():
                results[name].append(trial.run(transport, load, port, processes["bus"]))
    return {n: Result(*map(statistics.median, zip(*r, strict=True))) for n, r in results.items()}


def _compare(
    ours: tuple[type[Transport], Load], peers: Mapping[str, Sides], case: str
) -> Iterator[Row]:
    """A row for each suffix in `peers`, against the best of its sides."""
    results = _medians(
        {"ours": ours} | {n: s for sides in peers.values() for n, s in sides.items()}
    )
    field, unit = ("latency_ms", "ms") if ours[1].period else ("rate", "samples/s")
    figures = {name: getattr(result, field) for name, result in results.items()}
    for suffix, sides in peers.items():
        yield against_best(case + suffix, unit, figures["ours"], {n: figures[n] for n in sides})
    if case == "frame-rate":
        cpu = {name: results[name].cpu_ms for name in peers[""]}
        yield against_best(f"{case}-cpu", "CPU-ms", results["ours"].cpu_ms, cpu)


def _frames(load: Load, ours: type[Transport] = Ours, grpc: bool = False) -> Case:
    slower = load if load.period else replace(load, count=load.count // 2)
    plain: Sides = {"Zenoh, defaults": (Zenoh, slower)}
    shared: Sides = {"Zenoh, shared-memory API": (ZenohShared, slower)}
    peers = {"": {**plain, **shared}, "-zenoh-defaults": plain}
    if ours is OursInline:
        peers = {"": {"Zenoh, TCP": (ZenohTcp, slower)}}
    if grpc:
        peers["-grpc"] = {
            "protobuf over gRPC": (PlainGrpc, replace(load, count=min(load.count, 150)))
        }
    return partial(_compare, (ours, load), peers)


def _small(load: Load, peer_count: int, grpc: bool = False) -> Case:
    one_by_one = replace(load, how="send", count=peer_count)
    peers: dict[str, Sides] = {"": {"Zenoh, defaults": (Zenoh, one_by_one)}}
    if load.how == "send_many":
        peers["-batched-peer"] = {"Zenoh, 1000 a message": (Zenoh, load)}
    if grpc:
        few = replace(one_by_one, count=min(peer_count, 10_000))
        peers["-grpc"] = {"protobuf over gRPC": (PlainGrpc, few)}
    return partial(_compare, (Ours, load), peers)


def _start(case: str) -> Iterator[Row]:
    command = str(Path(sys.executable).with_name("sensorloop"))
    for suffix, arguments in (
        ("", [sys.executable, "-c", "import sensorloop"]),
        ("-sdk", [sys.executable, "-c", "from sensorloop import connect, Recording, Writer"]),
        ("-help", [command, "--help"]),
    ):
        seconds = []
        for _ in range(9):
            started = time.perf_counter()
            subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - started)
        limit = {"the limit": START_LIMIT_SECONDS}
        yield against_best(case + suffix, "s", statistics.median(seconds), limit)


CASES: dict[str, Case] = {
    "frame-rate": _frames(Load(FULL_HD, 2000), grpc=True),
    "frame-rate-lent": _frames(Load(FULL_HD, 2000, "render")),
    "frame-latency": _frames(Load(FULL_HD, 150, period=0.01), grpc=True),
    "frame-latency-lent": _frames(Load(FULL_HD, 150, "render", period=0.01)),
    "frame-rate-four": _frames(Load(FULL_HD, 600, subscribers=4)),
    "frame-rate-vga": _frames(Load(VGA, 8000)),
    "frame-rate-4k": _frames(Load(UHD, 400)),
    "frame-rate-inline": _frames(Load(FULL_HD, 300), OursInline, grpc=True),
    "small-rate": _small(Load(SMALL, 2_000_000, "send_many"), 500_000, grpc=True),
    "small-rate-single": _small(Load(SMALL, 500_000), 500_000),
    "small-rate-four": _small(Load(SMALL, 1_000_000, "send_many", subscribers=4), 200_000),
    "small-latency": _small(Load(SMALL, 1000, period=0.001), 1000, grpc=True),
    "start": _start,
}
