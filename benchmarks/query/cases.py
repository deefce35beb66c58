"""`find` and `diff` beside `mcap` and NumPy, on files in the page cache. Results are compared."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.query import inputs, peers, triggers
from benchmarks.query.inputs import Input
from benchmarks.recorder.files import prepare
from benchmarks.rows import Case, Row, against_best
from sensorloop import Recording
from sensorloop.query import diff, events

ROUNDS = 3
# A side that takes longer runs once.
LONG_SECONDS = 5
MANY, FEW = 10_000_000, 10_000
BRAKING = "imu.accel.x < -4"
TOLERANCE = 0.01
MCAP, BATCHED = "mcap and NumPy", "mcap and NumPy, 1,000 samples a message"

Side = Callable[[], Any]


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        yield Path(folder)


def _race(case: str, count: int, ours: Side, theirs: dict[str, Side]) -> Iterator[Row]:
    sides, expected = {"ours": ours, **theirs}, json.dumps(ours())
    if expected == "[]":
        raise AssertionError(f"{case} finds nothing")
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, side in sides.items():
            if max(seconds[name], default=0) < LONG_SECONDS:
                prepare(100 * count)
                started, result = time.perf_counter(), side()
                seconds[name].append(time.perf_counter() - started)
                if json.dumps(result) != expected:
                    raise AssertionError(f"{case}: {name} has another result than ours")
    rates = {name: count / median(times) for name, times in seconds.items()}
    return (against_best(case, "samples/s", rates["ours"], {n: rates[n]}) for n in theirs)


def _printed(*arguments: object) -> Any:
    command = [sys.executable, "-m", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def _find(path: Path, expression: str) -> Any:
    with Recording(path) as recording:
        return list(events(recording, expression))


def _find_command(path: Path) -> Any:
    found = _printed("sensorloop_cli", "find", path, BRAKING, "--json")
    return [list(event.values()) for event in found["events"]]


def _outcome(result: dict[str, Any]) -> tuple[int, int]:
    return result["channels"][0]["different"], result["first"]["time_ns"]


def _diff(a: Path, b: Path, tolerance: float) -> Any:
    return _outcome(diff(a, b, tolerance=tolerance).as_dict())


def _diff_command(a: Path, b: Path) -> Any:
    return _outcome(_printed("sensorloop_cli", "diff", a, b, "--json"))


def _files(folder: Path, name: str, samples: Input) -> tuple[Path, dict[str, Path]]:
    theirs = {MCAP: samples.write_mcap(folder / f"{name}.mcap")}
    if samples.channel.dtype == peers.IMU:
        theirs[BATCHED] = samples.write_mcap(folder / f"{name}-batched.mcap", batched=True)
    return samples.record(folder / f"{name}.rec"), theirs


def finding(
    make: Callable[[int], Input],
    expression: str,
    peer: Callable[[Path], Any],
    count: int,
    case: str,
) -> Iterator[Row]:
    with _folder() as folder:
        path, files = _files(folder, "a", make(count))
        sides: dict[str, Side] = {name: partial(peer, file) for name, file in files.items()}
        yield from _race(case, count, partial(_find, path, expression), sides)
        if expression == BRAKING:
            script = partial(_printed, peers.__name__, peer.__name__)
            sides = {name: partial(script, file) for name, file in files.items()}
            yield from _race(f"{case}-command", count, partial(_find_command, path), sides)


def comparing(
    make: Callable[..., Input], peer: Callable[..., Any], tolerance: float, count: int, case: str
) -> Iterator[Row]:
    """One sample differs. With a tolerance, all the others do too, by less than that."""
    with _folder() as folder:
        a, of_a = _files(folder, "a", make(count))
        b, of_b = _files(folder, "b", make(count, tolerance / 2 or 1e-30))
        sides: dict[str, Side] = {n: partial(peer, of_a[n], of_b[n], tolerance) for n in of_a}
        yield from _race(case, count, partial(_diff, a, b, tolerance), sides)
        if not tolerance:
            script = partial(_printed, peers.__name__, peer.__name__)
            sides = {name: partial(script, of_a[name], of_b[name]) for name in of_a}
            yield from _race(f"{case}-command", count, partial(_diff_command, a, b), sides)


def triggering(case: str) -> Iterator[Row]:
    rates: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(ROUNDS + 1):
        for armed, found in rates.items():
            with _folder() as folder:
                found.append(triggers.frames_a_second(folder, triggers.TRIGGERS if armed else []))
    # The first round has loaded the kernels.
    ours, plain = (median(found[1:]) for found in rates.values())
    yield against_best(case, "frames/s", ours, {"the same without triggers": plain})


CASES: dict[str, Case] = {
    "triggers": triggering,
    "find": partial(finding, inputs.imu, BRAKING, peers.find_imu, MANY),
    "find-small": partial(finding, inputs.imu, BRAKING, peers.find_imu, FEW),
    "find-ros": partial(
        finding, inputs.ros, "imu.linear_acceleration.x < -4", peers.find_ros, 500_000
    ),
    "find-can": partial(finding, inputs.can, "can.WHEELS.SPEED > 650", peers.find_can, 500_000),
    "find-osi": partial(
        finding, inputs.osi, "any(truth.objects.distance < 10)", peers.find_osi, 20_000
    ),
    "diff": partial(comparing, inputs.imu, peers.diff_imu, 0, MANY),
    "diff-small": partial(comparing, inputs.imu, peers.diff_imu, 0, FEW),
    "diff-tolerance": partial(comparing, inputs.imu, peers.diff_imu, TOLERANCE, 1_000_000),
    "diff-ros": partial(comparing, inputs.ros, peers.diff_ros, TOLERANCE, 100_000),
}
