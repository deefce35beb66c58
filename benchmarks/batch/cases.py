"""`sensorloop batch` beside `xargs -P` over the same commands, both on all cores."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.rows import Case, Row, against_best
from sensorloop import Recording, Writer
from sensorloop_sim.highway import Highway
from sensorloop_sim.simulator import Simulator

ROUNDS = 3
BRAKING = "imu.accel.x < -0.05"
# Each has the number of its recordings, their frames and channels, its steps and their commands.
LOADS = {
    "many-small": (
        *(24, 100, ("imu", "gnss", "can")),
        ["verify", {"find": BRAKING}, {"export": {"format": "csv", "channel": "imu"}}],
        ['verify "$0"', f'find "$0" "{BRAKING}"', 'export "$0" -o "out/$0.csv" --channel imu'],
    ),
    "few-large": (
        *(4, 150, ("front/image", "front/depth", "lidar", "imu")),
        ["verify", "encode"],
        ['verify "$0"', 'encode "$0" -o "out/$0"'],
    ),
}


def compare(case: str) -> Iterator[Row]:
    count, frames, channels, steps, commands = LOADS[case]
    script = " && ".join(f"sensorloop {command}" for command in commands)
    lines = {
        "ours": "sensorloop batch pipeline.yaml *.rec -o out",
        "xargs": f"ls *.rec | xargs -P {len(os.sched_getaffinity(0))} -n 1 sh -c '{script}'",
    }
    seconds: dict[str, list[float]] = {"ours": [], "xargs": [], "again": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pipeline.yaml").write_text(json.dumps({"steps": steps}))
        _record(folder / "0.rec", frames, channels)
        for number in range(1, count):
            shutil.copy(folder / "0.rec", folder / f"{number}.rec")
        os.sync()
        for _ in range(ROUNDS):
            made = []
            for side, line in lines.items():
                seconds[side].append(_timed(line, folder))
                if side == "ours":
                    seconds["again"].append(_timed(line, folder))
                made.append(_outputs(folder / "out"))
                shutil.rmtree(folder / "out")
            if made[0] != made[1] or len(made[0]) != count:
                raise AssertionError("the batch and the commands have made different files")
    peer = {"xargs -P over the commands": median(seconds["xargs"])}
    yield against_best(case, "s", median(seconds["ours"]), peer)
    yield against_best(f"{case}, resumed when done", "s", median(seconds["again"]), peer)


def _record(path: Path, frames: int, channels: tuple[str, ...]) -> None:
    simulator = Simulator()
    simulator.cameras = {n: c for n, c in simulator.cameras.items() if f"{n}/image" in channels}
    with Writer(path) as out:
        senders = {name: out.channel(simulator.channels[name]) for name in channels}
        for step in simulator.run(islice(Highway(0), frames)):
            for name, time_ns, payload in step.readings:
                if name in senders:
                    senders[name].send(payload, time_ns=time_ns)


def _timed(line: str, folder: Path) -> float:
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    started = time.perf_counter()
    subprocess.run(line, shell=True, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - started


def _outputs(out: Path) -> list[int]:
    """A hash of the content of each."""
    tables = (path for path in out.rglob("*.csv") if path.name != "results.csv")
    recordings = (Recording(path) for path in out.rglob("*.rec") if path.is_file())
    return [hash(path.read_bytes()) for path in tables] + [
        hash(tuple(hash(bytes(sample.payload)) for sample in each.samples())) for each in recordings
    ]


CASES: dict[str, Case] = dict.fromkeys(LOADS, compare)
