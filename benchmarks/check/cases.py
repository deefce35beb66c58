"""What a check costs, beside the same run made by hand. docs/speed.md has the method."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

import sensorloop
from benchmarks.rows import Case, Row, against_best
from sensorloop_runtime.host import free_port

ROUNDS, SWEPT = 3, 10
COMMAND = str(Path(sys.executable).with_name("sensorloop"))
ALGORITHM = Path(__file__).with_name("algorithm.py")
EXAMPLES = Path(__file__).parents[2] / "clients" / "examples"
BY_HAND = "up, record and {} --lockstep"
JOBS = [
    {"name": "radar", "sense": {"channel": "truth", "rig": {"sensors": [{"name": "radar"}]}}},
    {"name": "scene", "encode": {"channels": ["camera"]}},
    {"name": "clean", "preprocess": {"channels": ["camera"]}},
]


def _check(folder: Path, case: Path, *options: str) -> list[dict[str, Any]]:
    command = [COMMAND, "check", str(case), "--json", *options]
    environment = os.environ | {"SENSORLOOP_DATA": str(folder)}
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return list(json.loads(said)["cases"][0]["runs"])


def _by_hand(folder: Path, algorithm: Path, drive: list[str], runs: int, answers: int) -> None:
    """As a script would do it, with services that stay up. It judges nothing."""
    port = str(free_port())
    environment = os.environ | {"SENSORLOOP_ADDRESS": f"127.0.0.1:{port}"}
    up = [COMMAND, "up", "--port", port, "--http-port", "0", "--data", str(folder)]
    quietly: dict[str, Any] = {"env": environment, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(up, stdout=subprocess.PIPE, **quietly) as services:
        try:
            assert services.stdout
            services.stdout.readline()
            with sensorloop.connect(environment["SENSORLOOP_ADDRESS"]) as loop:
                for _ in range(runs):
                    loop.recordings.start("run", "answer", "truth", "truth/radar", "traffic/*")
                    program = [sys.executable, str(algorithm)]
                    with subprocess.Popen(program, stdout=subprocess.PIPE, **quietly) as running:
                        assert running.stdout
                        if drive[0] == "simulate":
                            running.stdout.readline()
                        subprocess.run([COMMAND, *drive], stdout=subprocess.DEVNULL, **quietly)
                    outputs = loop.recordings.stop("run").outputs
                    assert max(output.samples for output in outputs.values()) >= answers
                    loop.recordings.delete("run")
        finally:
            services.terminate()


def _seconds(*sides: Callable[[], object]) -> list[float]:
    def timed(side: Callable[[], object]) -> float:
        started = time.perf_counter()
        side()
        return time.perf_counter() - started

    rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def _recorded(samples: int, jobs: list[dict[str, Any]]) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with sensorloop.Writer(folder / "drive.rec") as out:
            payloads = [bytes(64)] * (samples - 1) + [b"last"]
            out.channel("imu", encoding="raw").send_many(payloads, np.arange(samples) * 10**6)
        fields = {
            "recording": "drive.rec",
            "jobs": jobs,
            "command": ["python", str(ALGORITHM)],
            "assertions": {"count": "answer", "equals": samples},
        }
        (case := folder / "case.yaml").write_text(yaml.safe_dump(fields))
        play = ["play", "drive.rec", "--lockstep", "--wait-for-subscribers", "1"]
        return _seconds(
            partial(_check, folder, case), partial(_by_hand, folder, ALGORITHM, play, 1, samples)
        )


def fixed_cost(jobs: list[dict[str, Any]], case: str) -> Iterator[Row]:
    ours, peer = _recorded(1, jobs)
    yield against_best(case, "s", ours, {BY_HAND.format("play"): peer})


def long_drive(case: str, samples: int = 30_000) -> Iterator[Row]:
    ours, peer = _recorded(samples, [])
    yield against_best(case, "steps/s", samples / ours, {BY_HAND.format("play"): samples / peer})


def braking(runs: int, case: str) -> Iterator[Row]:
    delays = ",".join(str(1000 * n) for n in range(runs))
    simulate = ["simulate", "--truth-only", "--lockstep", "--seconds", "12"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, sweep = Path(scratch), f"--sweep=faults.0.delay_us={delays}"
        ours, peer = _seconds(
            partial(_check, folder, EXAMPLES / "braking.yaml", sweep),
            partial(_by_hand, folder, EXAMPLES / "emergency_braking.py", simulate, runs, 240),
        )
    row = against_best(case, "/s", 60 * runs / ours, {BY_HAND.format("simulate"): 60 * runs / peer})
    yield Row(case, "cases/min", row.ours, row.peer, row.peer_name, row.ratio)


CASES: dict[str, Case] = {
    "fixed-cost": partial(fixed_cost, []),
    "fixed-cost-jobs": partial(fixed_cost, JOBS),
    "braking": partial(braking, 1),
    "braking-sweep": partial(braking, SWEPT),
    "long-drive": long_drive,
}
