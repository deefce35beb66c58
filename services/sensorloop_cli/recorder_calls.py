"""`recordings` and its commands, which ask the recorder service."""

import mimetypes
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import sensorloop
from sensorloop.drafts import drafted, sync_folder
from sensorloop.errors import ConflictError, DamagedError, UnavailableError, file_errors
from sensorloop.protobuf import as_dict
from sensorloop.rec.annotations import MAX_ATTACHED_BYTES
from sensorloop.rec.mapped import numbered_segments, rec_files
from sensorloop.rec.parts import OWN_TAG, is_part_file, missing_text
from sensorloop_cli import recording_report as report
from sensorloop_cli.output import print_json, print_table, printable, progress, size_text


def list_recordings(address: str | None, query: Mapping[str, Any], as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        found = loop.recordings.list(**query)
    if as_json:
        print_json([report.brief(info) for info in found])
        return
    print_table(
        [
            *["host"] * query["all_hosts"],
            "name",
            "started",
            ">seconds",
            ">samples",
            ">size",
            ">marks",
            "state",
            "tags",
        ],
        [
            (
                *[info.host] * query["all_hosts"],
                *(info.name, report.date_text(info.start_time_ns), f"{info.seconds:.1f}"),
                *(info.samples, size_text(info.size), info.mark_count),
                ": ".join(
                    filter(
                        None,
                        [
                            report.state_text(info) + " (a part)" * (OWN_TAG in info.tags),
                            info.problem,
                        ],
                    )
                ),
                report.tags_text(info.tags),
            )
            for info in found
        ],
    )


def reindex(address: str | None) -> None:
    with sensorloop.connect(address) as loop:
        print(f"recordings of this host in the catalog: {loop.recordings.rebuild_catalog()}")


def describe(address: str | None, name: str, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        report.show(loop.recordings.describe(name), None, as_json)


def download(address: str | None, name: str, out: Path | None, force: bool) -> None:
    with sensorloop.connect(address) as loop:
        size = next((info.size for info in loop.recordings.list() if info.name == name), None)
        if size is None or loop.hosts()[1:]:
            # One that is damaged has no description, and can still be had.
            with suppress(DamagedError):
                size = loop.recordings.describe(name).size
        out = out or Path(name)
        with file_errors(out):
            old = set(rec_files(out) if out.is_dir() else ())
            unnumbered = old and old.difference(numbered_segments(out))
            if others := [path for path in unnumbered if not is_part_file(path)]:
                raise ConflictError(
                    f"{out} holds another recording, {min(others).name}; name a new folder"
                )
            if out.is_file() or (old and not force):
                cure = "it is a file" if out.is_file() else "--force replaces its segments"
                raise ConflictError(f"{out} exists already; {cure}")
        with drafted(out, force) as scratch, progress(name, size) as advance:
            files = list(loop.recordings.download(name, scratch / name, advance).iterdir())
            with file_errors(out):
                for file in files:
                    file.rename(scratch / file.name)
    with file_errors(out):
        for stale in old - {out / file.name for file in files}:
            stale.unlink()
        sync_folder(out)
    print(printable(str(out)))
    with suppress(DamagedError), sensorloop.Recording(out) as recording:
        if recording.missing_parts:
            raise UnavailableError(missing_text(recording.missing_parts))


def mark(
    address: str | None, name: str, event: str, details: Mapping[str, str], as_json: bool
) -> None:
    with sensorloop.connect(address) as loop:
        keeper = loop.recordings.place_mark(name, event, details)
    if as_json:
        print_json({"recording": keeper})
    elif keeper != name:
        print(f"saving as {keeper}")


def attach(address: str | None, name: str, path: Path) -> None:
    with file_errors(path), path.open("rb") as file:
        if len(content := file.read(MAX_ATTACHED_BYTES + 1)) > MAX_ATTACHED_BYTES:
            raise sensorloop.LimitError(f"{path} is over the limit of {MAX_ATTACHED_BYTES} bytes")
    with sensorloop.connect(address) as loop:
        loop.recordings.attach(name, path.name, content, mimetypes.guess_type(path)[0] or "")


def status(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        now = loop.recordings.status()
    if as_json:
        print_json(as_dict(now))
        return
    print(f"disk: {size_text(now.free_bytes)} free; recordings end at {size_text(now.floor_bytes)}")
    print(f"flush: every {now.flush_seconds:g} s; seal: {size_text(now.seal_backlog_bytes)} behind")
    report.print_host_clock(now.host_clock)
    for active in now.recordings:
        print(
            f"\n{active.name}: {active.samples} samples, {active.durable_samples} on the disk, "
            f"{size_text(active.written_bytes)}"
        )
        report.print_clocks(active.clocks)
