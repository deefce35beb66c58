"""There is no peer: a feature's time at ten times the size stands beside its time at 1x.

The ratio is ten times the latter by the former, so below 1 it grows faster than its job. Each
figure is of one run, after one at a small size.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.rows import Case, Row
from benchmarks.scale import files, recordings, sensing, serving
from benchmarks.scale.bench import Bench

World = Callable[[Bench, int], None]
FACTOR = 10


def scaled(world: World, usual: int, case: str) -> Iterator[Row]:
    def run(size: int) -> dict[str, float]:
        scratch = tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp"))
        with scratch as folder, ExitStack() as stack:
            world(bench := Bench(Path(folder), stack, warming_up=size < usual), size)
            return bench.seconds

    _, once, tenfold = map(run, (max(usual // FACTOR, 2), usual, FACTOR * usual))
    for feature, seconds in tenfold.items():
        at_10x, at_1x = (float(f"{1e3 * s:.3g}") for s in (seconds, once[feature]))
        ratio = round(FACTOR * once[feature] / seconds, 2)
        yield Row(f"{case}: {feature}", "ms at 10x", at_10x, at_1x, f"1x: {usual:,}", ratio)


WORLDS: dict[str, tuple[World, int]] = {
    "seconds": (recordings.long, 30),
    "channels": (recordings.wide, 100),
    "segments": (recordings.segmented, 100),
    "marks": (recordings.marked, 1000),
    "recordings": (serving.library, 100),
    "jobs": (serving.jobs, 20),
    "cameras": (serving.cameras, 4),
    "subscribers": (serving.subscribers, 4),
    "faults": (serving.faults, 10),
    "objects": (sensing.objects, 200),
    "sensors": (sensing.sensors, 6),
    "frames": (sensing.frames, 300),
    "kilopixels": (files.pictures, 400),
    "kilobytes": (files.formats, 300),
}
CASES: dict[str, Case] = {name: partial(scaled, *world) for name, world in WORLDS.items()}
