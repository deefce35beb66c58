"""The replay service's cases. docs/speed.md has the method."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import sensorloop
from benchmarks.processes import hear, services, started
from benchmarks.replay import drive, players
from benchmarks.replay.drive import Drive, Part
from benchmarks.rows import Case, Row, against_best
from sensorloop_runtime.host import free_port

ROUNDS = 3
IDLE_SECONDS = 5.0
SLEEPERS = {"sleep, then gRPC": "", "sleep, then gRPC, batched": "batched"}

Roles = tuple[Callable[..., None], Callable[..., None]]
OURS: Roles = players.our_player, players.our_subscriber
GRPC: Roles = players.grpc_player, players.grpc_subscriber
ZENOH: Roles = players.zenoh_player, players.zenoh_subscriber


class Stage(NamedTuple):
    drive: Drive
    port: int
    services: list[psutil.Process]


class Result(NamedTuple):
    rate: float
    """Samples a second, from the word to start until the subscriber has read the last."""
    p50_us: float
    p99_us: float
    cpu_percent: float
    """Of one core, in all processes."""


@contextmanager
def _staged(parts: list[Part]) -> Iterator[Stage]:
    with services() as (port, processes):
        with sensorloop.connect(f"127.0.0.1:{port}") as loop:
            folder = Path(loop.services()["replay"].data_folder)
        yield Stage(drive.write(folder, parts), port, [processes["bus"], processes["replay"]])


def _cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """From each process's CPU clock, since psutil counts in steps of 10 ms."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def _run(stage: Stage, roles: Roles, part: Part, variant: str = "") -> Result:
    run = players.Run(stage.drive, part, stage.port, free_port(), variant)
    with started(roles[1], run) as (heard_by, taker), started(roles[0], run) as (player, giver):
        processes = [taker, giver, *(stage.services if roles is OURS else ())]
        cpu, started_ns = -_cpu_seconds(processes), time.monotonic_ns()
        player.send("go")
        heard: players.Heard = hear(heard_by)
        cpu += _cpu_seconds(processes)
        player.send("all have arrived")
        origin_ns = hear(player) or 0
    count, checksum = part.expected(stage.drive)
    if heard.checksum != checksum:
        raise RuntimeError(f"{roles[0].__name__} did not deliver what was recorded")
    times, seconds = np.array(heard.times_ns or [0]), (heard.ended_ns - started_ns) / 1e9
    errors = np.array(heard.arrivals_ns or [0]) - origin_ns - (times - times.min()) / part.rate
    p50, p99 = np.percentile(np.abs(errors), [50, 99]) / 1e3
    return Result(count / seconds, p50, p99, 100 * cpu / seconds)


def _in_turn(parts: list[Part], peer: Roles, variants: dict[str, str]) -> dict[str, Result]:
    """The medians over a round for each part."""
    with _staged(parts) as stage:
        runs = [
            {"ours": _run(stage, OURS, part)}
            | {name: _run(stage, peer, part, variant) for name, variant in variants.items()}
            for part in parts
        ]
    return {
        name: Result(*map(statistics.median, zip(*(run[name] for run in runs), strict=True)))
        for name in runs[0]
    }


@cache
def _timed(rate: float, seconds: float) -> dict[str, Result]:
    """Each round plays another stretch of the minute."""
    parts = [Part(n * drive.SECONDS / ROUNDS, seconds, rate=rate) for n in range(ROUNDS)]
    return _in_turn(parts, GRPC, SLEEPERS)


def _timing(rate: float, seconds: float, figures: list[str], case: str) -> Iterator[Row]:
    results = _timed(rate, seconds)
    for figure in figures:
        field, unit = ("cpu_percent", "% of a core") if figure == "cpu" else (f"{figure}_us", "µs")
        name = case if figure == figures[0] else f"{case.removesuffix('-p50')}-{figure}"
        peers = {peer: getattr(results[peer], field) for peer in SLEEPERS}
        yield against_best(name, unit, getattr(results["ours"], field), peers)


def _unlimited(camera: bool, variants: dict[str, str], case: str) -> Iterator[Row]:
    results = _in_turn([Part(camera=camera, rate=math.inf)] * ROUNDS, ZENOH, variants)
    ours = results.pop("ours").rate
    for name in sorted(results, key=lambda name: -results[name].rate):
        yield against_best(case, "samples/s", ours, {name: results[name].rate})


def _lockstep(case: str) -> Iterator[Row]:
    part, peer = Part(seconds=5, rate=math.inf, lockstep=True), "gRPC, answer by answer"
    results = _in_turn([part] * ROUNDS, GRPC, {peer: ""})
    yield against_best(case, "steps/s", results["ours"].rate, {peer: results[peer].rate})


def _idle(case: str) -> Iterator[Row]:
    def cpu_percent() -> float:
        time.sleep(1)
        cpu = -_cpu_seconds(stage.services)
        time.sleep(IDLE_SECONDS)
        return 100 * (cpu + _cpu_seconds(stage.services)) / IDLE_SECONDS

    with (
        _staged([Part(seconds=10)]) as stage,
        sensorloop.connect(f"127.0.0.1:{stage.port}") as loop,
    ):
        without = cpu_percent()
        replay = loop.replays.start("drive.rec")
        time.sleep(1)
        replay.pause()
        yield against_best(case, "% of a core", cpu_percent(), {"no replay": without})
        replay.stop()


CASES: dict[str, Case] = {
    "timing-p50": partial(_timing, 1.0, 3.0, ["p50", "cpu"]),
    "timing-p99": partial(_timing, 1.0, 3.0, ["p99"]),
    "timing-10x-p50": partial(_timing, 10.0, 10.0, ["p50", "p99", "cpu"]),
    "unlimited": partial(
        _unlimited, True, {"mcap and Zenoh, shared-memory API, batched": "shared batched"}
    ),
    "unlimited-zenoh-defaults": partial(_unlimited, True, {"mcap and Zenoh": ""}),
    "unlimited-small": partial(
        _unlimited, False, {"mcap and Zenoh": "", "mcap and Zenoh, batched": "batched"}
    ),
    "lockstep": _lockstep,
    "paused": _idle,
}
