"""`import` beside a library that only reads the file, and `export` beside one that only writes it.

Ours does more: an import ends with a sealed recording on the disk, and an export reads one. Rates
are in MB of the library's file.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import sensorloop
from benchmarks.formats.libraries import FORMATS, write_foxglove
from benchmarks.formats.loads import Load
from benchmarks.recorder.files import checksum, prepare, timed
from benchmarks.rows import Case, Row, against_best
from sensorloop.formats.importers.walk import size_of

ROUNDS = 3
SMALL_BYTES, LARGE_BYTES = 1e6, 2e9
# The usual size, in bytes and in samples, whichever is less.
USUAL_BYTES, USUAL_SAMPLES = 300e6, 200_000

Side = Callable[[Path], object]


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        yield Path(folder)


def _race(sides: dict[str, Side], suffix: str, size: int, check: Side) -> dict[str, float]:
    """Each side's MB/s. It is given a new path, and what the first puts there is checked."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(ROUNDS + 1):
        for place, (name, side) in enumerate(sides.items()):
            with _folder() as folder:
                prepare(size)
                seconds[name].append(timed(partial(side, path := folder / f"out{suffix}")).seconds)
                if not number and not place:
                    check(path)
    # The first round has loaded the libraries.
    return {name: size / 1e6 / median(times[1:]) for name, times in seconds.items()}


def _check_recording(load: Load, path: Path) -> None:
    with sensorloop.Recording(path) as recording:
        batches = (batch for group in recording.groups() for batch in group.batches)
        if checksum(batch.payloads() for batch in batches) != load.checksum():
            raise AssertionError(f"{path} does not hold what was imported")


def _check_file(name: str, load: Load, path: Path) -> None:
    if (count := FORMATS[name].read(path)) != load.count:
        raise AssertionError(f"{path} holds {count} samples, not {load.count}")
    sensorloop.import_files(path, path.with_name("again.rec"), seal=False)
    _check_recording(load, path.with_name("again.rec"))


def _loads(name: str) -> dict[str, Load]:
    load = FORMATS[name].load()
    usual = min(USUAL_BYTES, USUAL_SAMPLES * len(load.pool[0]))
    return {"": load.of_bytes(usual), "-small": load.of_bytes(min(SMALL_BYTES, usual / 50))}


def _rows(case: str, rates: dict[str, float]) -> Iterator[Row]:
    ours = rates.pop("ours")
    return (against_best(case, "MB/s", ours, {name: rate}) for name, rate in rates.items())


def importing(case: str) -> Iterator[Row]:
    library, suffix, _, write, read, _ = FORMATS[name := case.removeprefix("import-")]
    for ending, load in _loads(name).items():
        with _folder() as folder:
            write(source := folder / f"in{suffix}", load)
            sides: dict[str, Side] = {
                "ours": partial(sensorloop.import_files, source),
                library: lambda _, source=source: read(source),  # type: ignore[misc]
            }
            size, check = size_of(source), partial(_check_recording, load)
            yield from _rows(case + ending, _race(sides, ".rec", size, check))


def exporting(case: str) -> Iterator[Row]:
    library, suffix, _, write, _, _ = FORMATS[name := case.removeprefix("export-")]
    for ending, load in _loads(name).items():
        with _folder() as folder:
            load.record(source := folder / "in.rec")
            write(theirs := folder / f"theirs{suffix}", load)
            sides: dict[str, Side] = {
                "ours": partial(sensorloop.export, source),
                library: partial(write, load=load),  # type: ignore[call-arg]
            }
            if suffix == ".mcap":
                sides["foxglove-sdk"] = partial(write_foxglove, load=load)
            size, check = theirs.stat().st_size, partial(_check_file, name, load)
            yield from _rows(case + ending, _race(sides, suffix, size, check))


def _command(*arguments: object) -> tuple[float, float]:
    """Its seconds, and its peak resident memory in MB."""
    # A child of this large process would start with its peak.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-m", "sensorloop_cli"]
    output: list[bytes] = []
    cost = timed(lambda: output.append(subprocess.check_output([*command, *map(str, arguments)])))
    return cost.seconds, int(output[0]) / 1e3


def _through_commands(name: str, load: Load) -> dict[str, tuple[float, float]]:
    """MB/s and memory by command. A file that we can write is the one that is imported."""
    _, suffix, _, write, _, exported = FORMATS[name]
    with _folder() as folder:
        path, rec, found = folder / f"a{suffix}", folder / "a.rec", {}
        if exported:
            load.record(rec)
            found["export"] = _command("export", rec, "-o", path)
            rec.unlink()
        else:
            write(path, load)
        os.sync()
        found["import"] = _command("import", path, "-o", rec)
        _check_recording(load, rec)
        size = size_of(path) / 1e6
    return {command: (size / seconds, peak) for command, (seconds, peak) in found.items()}


def large(case: str) -> Iterator[Row]:
    """The commands, once, on 2 GB and on a tenth of that, which should take as much memory."""
    _, suffix, _, write, _, _ = FORMATS[name := case.removeprefix("large-")]
    sample = _loads(name)["-small"]
    with _folder() as folder:
        write(path := folder / f"a{suffix}", sample)
        payload_share = sum(map(len, sample.payloads())) / size_of(path)
    tenth, whole = (
        _through_commands(name, sample.of_bytes(LARGE_BYTES * payload_share / n)) for n in (10, 1)
    )
    for command, (rate, peak) in whole.items():
        peer = "ours, on a tenth"
        yield against_best(f"{case}-{command}", "MB/s", rate, {peer: tenth[command][0]})
        yield against_best(f"{case}-{command}-memory", "MB", peak, {peer: tenth[command][1]})


CASES: dict[str, Case] = {
    **{f"import-{name}": importing for name in FORMATS},
    **{f"export-{name}": exporting for name, format_ in FORMATS.items() if format_.exported},
    **{f"large-{name}": large for name in FORMATS},
}
