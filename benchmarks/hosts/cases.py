"""Two buses beside Zenoh over TCP. Ours has a bus on each side, and Zenoh goes straight across."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from benchmarks.bus import trial
from benchmarks.bus.cases import FULL_HD, ROUNDS, SMALL, VGA
from benchmarks.bus.transports import NAME, Buffer, Ours, Transport, ZenohTcp
from benchmarks.bus.trial import Load
from benchmarks.encoder import footage
from benchmarks.hosts import pictures
from benchmarks.processes import TIMEOUT_SECONDS, redis_server
from benchmarks.rows import Case, Row, against_best
from sensorloop_cli.cluster import Cluster
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

PEER = "Zenoh, TCP"


class Across(Ours):
    def subscribe(self, number: int) -> Iterator[Buffer]:
        there = self.resources.enter_context(self._connect().on("b"))
        return map(attrgetter("payload"), there.subscribe(NAME))


@contextmanager
def _two_hosts() -> Iterator[int]:
    """The port of the host a, once it and b have their links."""
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        running.enter_context(redis_server(redis_port := free_port()))
        shared = {"redis": f"127.0.0.1:{redis_port}", "log_level": "error"}
        hosts = [
            Settings.model_validate(
                shared | {"host_name": n, "port": free_port(), "data": folder / n}
            )
            for n in "ab"
        ]
        for settings in hosts:
            running.enter_context(Cluster(settings))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for settings in hosts:
            with settings.connect() as loop:
                while [host.problem for host in loop.hosts()] != ["", ""]:
                    if time.monotonic() > deadline:
                        raise TimeoutError("the hosts have not found each other")
                    time.sleep(0.1)
        yield hosts[0].port


def _medians(sides: Mapping[str, Callable[[int], float]]) -> dict[str, float]:
    with _two_hosts() as port:
        rounds = [{name: run(port) for name, run in sides.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in sides}


def _trial(transport: type[Transport], load: Load, port: int) -> float:
    result = trial.run(transport, load, port, psutil.Process())
    return result.latency_ms if load.period else result.rate


def _plain(load: Load, case: str) -> Iterator[Row]:
    sides = {"ours": partial(_trial, Across, load)}
    peers = {"": (PEER, load)}
    if load.how == "send_many":
        peers = {"": (PEER, replace(load, how="send", count=300_000))}
        peers["-batched-peer"] = f"{PEER}, 1000 a message", load
    figures = _medians(
        sides | {name: partial(_trial, ZenohTcp, own) for name, own in peers.values()}
    )
    for suffix, (name, _) in peers.items():
        unit = "ms" if load.period else "samples/s"
        yield against_best(case + suffix, unit, figures["ours"], {name: figures[name]})


def _packed(
    how: Literal["compress", "encode"], count: int, period: float, case: str
) -> Iterator[Row]:
    name = f"{PEER}, {'x264' if how == 'encode' else 'zstd'}"
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        scenes = footage.Clip.make(FULL_HD[1::-1]).scenes
        # To and fro, so that it never cuts.
        np.save(file.name, np.concatenate([scenes, scenes[-2:0:-1]]))
        load = pictures.Load(how, file.name, count, period)
        sides: dict[str, type[pictures.Ours | pictures.Peer]] = {
            "ours": pictures.Ours,
            name: pictures.Peer,
        }
        figures = _medians({key: partial(pictures.run, side, load) for key, side in sides.items()})
    yield against_best(case, "ms" if period else "frames/s", figures["ours"], {name: figures[name]})


CASES: dict[str, Case] = {
    "frame-rate": partial(_plain, Load(FULL_HD, 300)),
    "frame-rate-four": partial(_plain, Load(FULL_HD, 150, subscribers=4)),
    "frame-rate-vga": partial(_plain, Load(VGA, 2000)),
    "frame-latency": partial(_plain, Load(FULL_HD, 50, period=0.02)),
    "compressed-rate": partial(_packed, "compress", 50, 0),
    "compressed-latency": partial(_packed, "compress", 20, 0.07),
    "encoded-rate": partial(_packed, "encode", 100, 0),
    "encoded-latency": partial(_packed, "encode", 30, 0.04),
    "small-rate": partial(_plain, Load(SMALL, 1_000_000, "send_many")),
    "small-latency": partial(_plain, Load(SMALL, 1000, period=0.001)),
}
