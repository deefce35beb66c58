"""Checks of the data disk."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from sensorloop.errors import file_errors
from sensorloop.rec.disk import BUFFER_BYTES, Appender, Buffers
from sensorloop.rec.space import spare_bytes
from sensorloop_cli.doctor.finding import Finding, Patient, Verdict
from sensorloop_cli.output import size_text

# What a test vehicle with four RAW cameras and a lidar makes.
VEHICLE_GB_PER_S = 1.2
LOW_SPACE_SECONDS = 600
ELSEWHERE = "put the data folder on a local NVMe disk with ext4 or XFS, with --data"
# A verdict, what an option does, and its cure.
Remark = tuple[Verdict, str, str]

_IN_MEMORY = ("tmpfs", "ramfs")
_SUITED = ("ext4", "xfs")
_UNSAFE: Remark = "problem", "lets a loss of power take acknowledged data", "remount with barrier"
_OPTIONS: dict[str, Remark] = {
    "nobarrier": _UNSAFE,
    "barrier=0": _UNSAFE,
    "data=journal": ("advice", "writes everything twice", "mount with data=ordered"),
    "sync": ("advice", "makes each write wait for the medium", "remount with async"),
    "discard": (
        "advice",
        "can stall writes after a deletion",
        "remount with nodiscard; use fstrim",
    ),
}


def free_space(patient: Patient) -> Iterator[Finding]:
    with file_errors(data := patient.settings.data):
        spare, floor = spare_bytes(_nearest(data), patient.settings.recorder.min_free_bytes)
    rate = patient.needed_gb_per_s or VEHICLE_GB_PER_S
    seconds = max(spare, 0) / rate / 1e9
    free = f"{data} has {size_text(spare + floor)} free"
    detail = f"{free}: {seconds / 60:.1f} min at {rate:g} GB/s"
    cure = "delete recordings, set recorder.retention, or choose a larger disk with --data"
    if spare <= 0:
        yield Finding("free space", "problem", f"{free}, below the {size_text(floor)} floor", cure)
    elif seconds < LOW_SPACE_SECONDS:
        yield Finding("free space", "advice", detail, cure)
    else:
        yield Finding("free space", "ok", detail)


def mount_options(patient: Patient) -> Iterator[Finding]:
    if not (mount := _mount_of(patient)):
        yield Finding("mount", "advice", "the mount table cannot be read", "mount /proc")
        return
    place, kind, options = mount
    detail = f"{place} is {kind}, with {','.join(options)}"
    if "ro" in options:
        yield Finding("mount", "problem", detail, "remount it with rw")
    elif kind in _IN_MEMORY:
        yield Finding("mount", "problem", f"{detail}: nothing there outlasts the power", ELSEWHERE)
    elif kind not in _SUITED:
        yield Finding("mount", "advice", detail, ELSEWHERE)
    else:
        yield Finding("mount", "ok", detail)
    for option in filter(_OPTIONS.__contains__, options):
        verdict, effect, cure = _OPTIONS[option]
        yield Finding("mount", verdict, f"{option} {effect}", cure)


def speed(patient: Patient) -> Iterator[Finding]:
    """Writes as the recorder does, into a file without a name."""
    if not patient.disk_seconds:
        return
    with file_errors(patient.settings.data):
        folder = _nearest(patient.settings.data)
    with file_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
        spare, _ = spare_bytes(folder, patient.settings.recorder.min_free_bytes)
        out = Appender(folder / "a trial file", Buffers(), fd=os.dup(file.fileno()))
        rates, seconds = _write(out, patient.disk_seconds, spare // 2)
    mean, need = out.size / seconds / 1e9, patient.needed_gb_per_s
    # A disk's cache makes the start look good.
    sustained = min(mean, min(rates, default=mean))
    detail = f"{mean:.2f} GB/s over {seconds:.1f} s, {sustained:.2f} in the slowest second"
    detail += ", with direct I/O" if out.direct else "; it has no direct I/O"
    if sustained >= (need or VEHICLE_GB_PER_S):
        yield Finding("disk speed", "ok", detail)
    else:
        cure = f"for {need or VEHICLE_GB_PER_S:g} GB/s, {ELSEWHERE}; or stripe several"
        yield Finding("disk speed", "problem" if need else "advice", detail, cure)


def _write(out: Appender, seconds: float, most_bytes: int) -> tuple[list[float], float]:
    """GB/s in each whole second, and the time taken."""
    # Some disks compress.
    noise, rates = os.urandom(BUFFER_BYTES), []
    started = since = time.monotonic()
    before = 0
    try:
        while not out.size or (time.monotonic() - started < seconds and out.size < most_bytes):
            out.check()
            out.reserve(len(noise))
            out.append(noise)
            if (now := time.monotonic()) - since >= 1:
                rates.append((out.written - before) / (now - since) / 1e9)
                since, before = now, out.written
                out.sync()
    finally:
        closed = out.close()
    closed.result()
    return rates, time.monotonic() - started


def _nearest(path: Path) -> Path:
    """`up` makes the data folder, so it may not be there yet."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _mount_of(patient: Patient) -> tuple[Path, str, list[str]] | None:
    found = None
    for line in patient.read("proc/mounts").splitlines():
        _, escaped, kind, options, *_ = line.split()
        place = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        # A later mount hides the earlier ones at and below its place.
        if patient.settings.data.is_relative_to(place):
            found = place, kind, options.split(",")
    return found
