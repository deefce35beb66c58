"""Serialized ground truth in and serialized SensorData out, with occlusion and noise."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

import sensorloop
from benchmarks.osi import traffic
from benchmarks.osi.plain import PlainRig
from benchmarks.processes import services
from benchmarks.rows import Case, Row, against_best
from sensorloop.formats.osi_messages import TRUTHS
from sensorloop.formats.osi_trace import open_trace, write_trace
from sensorloop.formats.osi_world import WorldStream, columns, detected
from sensorloop.geometry import Pose
from sensorloop_osi.rig import as_rig, sensors_of
from sensorloop_osi.session import Session

PEER = "plain Python, no occlusion"
ROUNDS = 5
OBJECTS_A_ROUND = 40_000

Rig = dict[str, Any]
Run = Callable[[Rig, Sequence[bytes]], Iterator[bytes]]

ROOF = {"name": "roof", "preset": "lidar", "position": [1.2, 0, 1.6], "range": traffic.RANGE}
# From so high up nothing is hidden, and both sides report every object.
MAST = ROOF | {"position": [0, 0, 150], "fov_deg": [360, 180], "range": 4 * traffic.RANGE}
FRONT = {"name": "front", "preset": "radar", "position": [3.7, 0, 0.2]}
EIGHT = [
    ROOF | {"range": 120},
    FRONT,
    {"name": "windscreen", "preset": "camera", "position": [2, 0, 1.1], "reports": ["moving"]},
    {"name": "back", "preset": "camera", "orientation_deg": [0, 0, 180], "reports": ["moving"]},
    *(
        {"name": f"corner{yaw}", "preset": "radar", "orientation_deg": [0, 0, yaw], "range": 80}
        for yaw in (45, 135, 225, 315)
    ),
]


def in_process(rig: Rig, frames: Sequence[bytes]) -> Iterator[bytes]:
    sense = Session(rig).sense
    return (measurement.data for frame in frames for measurement in sense(frame))


def plainly(rig: Rig, frames: Sequence[bytes]) -> Iterator[bytes]:
    sense = PlainRig(sensors_of(as_rig(rig))).sense
    return (data for frame in frames for data in sense(frame))


def objects(count: int, name: str) -> Iterator[Row]:
    frames = traffic.frames(count, min(OBJECTS_A_ROUND // count, 1000))
    yield _compare(name, {"sensors": [ROOF]}, frames, in_process)
    yield _compare(f"{name}, none hidden", {"sensors": [MAST]}, frames, in_process)


def rig_of_eight(name: str) -> Iterator[Row]:
    yield _compare(name, {"sensors": EIGHT}, traffic.frames(200, 100), in_process)


def swarm(name: str) -> Iterator[Row]:
    """The peer works in the caller's process in each row, and for the command also on files."""
    rig = {"sensors": [FRONT]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        trace = Path(os.environ.get("SENSORLOOP_TEST_DATA", scratch), "osi/esmini_gt_swarm.osi.xz")
        if not trace.exists():
            name, trace = f"{name} (generated)", folder / "generated.osi.xz"
            with write_trace(trace) as write:
                for frame in traffic.frames(40, 1200):
                    write("truth", GroundTruth, frame)
        frames = list(open_trace(trace, TRUTHS).read())
        yield _compare(name, rig, frames, in_process)
        with services() as (port, _), sensorloop.connect(f"127.0.0.1:{port}") as loop:

            def over_grpc(rig: Rig, frames: Sequence[bytes]) -> Iterator[bytes]:
                return (measurement.sensor_data for measurement in loop.sense(frames, rig))

            yield _compare(f"{name}, gRPC", rig, frames, over_grpc)
        (folder / "rig.yaml").write_text(json.dumps(rig))

        def command(*start: str | Path) -> Run:
            def run(*_: object) -> Iterator[bytes]:
                files = trace, "--rig", folder / "rig.yaml", "-o", folder / "out.osi", "--force"
                subprocess.run(
                    [sys.executable, "-m", *start, *files], check=True, capture_output=True
                )
                return open_trace(folder / "out.osi", [SensorData]).read()

            return run

        ours, peer = command("sensorloop_cli", "osi", "sense"), command("benchmarks.osi.plain")
        yield _compare(f"{name}, command", rig, frames, ours, peer)


def _compare(name: str, rig: Rig, frames: Sequence[bytes], ours: Run, peer: Run = plainly) -> Row:
    times: dict[Run, list[float]] = {ours: [], peer: []}
    counts = {run: _check(rig, frames, list(run(rig, frames))) for run in times}
    for _ in range(ROUNDS):
        for run, seconds in times.items():
            started = time.perf_counter()
            sum(map(len, run(rig, frames)))
            seconds.append((time.perf_counter() - started) / len(frames) * 1e6)
    print(
        f"{name}: {counts[ours]:.0f} objects a frame, the peer {counts[peer]:.0f}", file=sys.stderr
    )
    median = statistics.median
    return against_best(name, "µs a frame", median(times[ours]), {PEER: median(times[peer])})


def _check(rig: Rig, frames: Sequence[bytes], outputs: list[bytes]) -> float:
    """Raises unless each detection is where its object is. Gives their mean number a frame."""
    sensors, worlds, count = sensors_of(as_rig(rig)), WorldStream(), 0
    if len(outputs) != len(frames) * len(sensors):
        raise RuntimeError(f"{len(outputs)} measurements for {len(frames)} frames")
    results = iter(outputs)
    for world in map(worlds.read, frames):
        rows = {number: row for row, number in enumerate(world.moving["id"].tolist())}
        for sensor, data in zip(sensors, results, strict=False):
            pose = world.vehicle_frame().then(Pose.mounted(sensor.position, sensor.orientation_deg))
            seen = detected(data, "moving_object")
            seen = seen[seen["labelled"] != 0]
            true = pose.to_local(columns(world.moving[[rows[i] for i in seen["id"]]], "x y z"))
            errors = np.linalg.norm(columns(seen, "x y z") - true, axis=1)
            if (errors > 1 + 0.25 * np.linalg.norm(true, axis=1)).any():
                raise RuntimeError(f"{sensor.name} has a detection that is {errors.max():g} m off")
            count += len(seen) + len(detected(data, "stationary_object"))
    if not count:
        raise RuntimeError("nothing was detected")
    return count / len(frames)


CASES: dict[str, Case] = {
    **{f"objects-{count}": partial(objects, count) for count in (10, 200, 2000)},
    "rig-of-eight": rig_of_eight,
    "swarm": swarm,
}
