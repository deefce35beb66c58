"""`jobs`, and `record`, which is a job."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

import sensorloop
from sensorloop.errors import Error, InvalidError
from sensorloop.job import service_of
from sensorloop.protobuf import as_dict
from sensorloop.v1 import job_pb2 as pb
from sensorloop_cli.following import CHECK_SECONDS, Patience, print_ending, state_text, totals
from sensorloop_cli.output import note, print_json, print_table, progress, size_text
from sensorloop_cli.signals import stop_signal


def list_jobs(address: str | None, host: str | None, all_hosts: bool, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        _print_jobs(loop.jobs.list(host=host, all_hosts=all_hosts), as_json, all_hosts)
        for away in (other for other in loop.hosts() if all_hosts and other.problem):
            note(f"{away.bus.host} is away: {away.problem}")


def create(address: str | None, file: Path, host: str | None, as_json: bool) -> None:
    from sensorloop_runtime.config import load_settings

    if not (jobs := load_settings(file).jobs):
        raise InvalidError(f"{file} has no list `jobs`")
    with sensorloop.connect(address) as loop:
        started = []
        for job in jobs:
            try:
                started.append(loop.jobs.create(job | {"host": job.get("host") or host}))
            except Error as error:
                so_far = f" (the {len(started)} before it are running)" if started else ""
                raise Error(f"the job {job['name']!r}{so_far}: {error}") from None
    _print_jobs(started, as_json, any(status.job.host for status in started))


def stop(
    address: str | None, name: str, service: str | None, as_json: bool, host: str | None = None
) -> None:
    with sensorloop.connect(address) as loop:
        if {service_of(s.job) for s in loop.jobs.named(name, service, host)} == {
            "recorder"
        } and not host:
            _conclude(loop.recordings.stop(name), as_json)
        else:
            _conclude(loop.jobs.stop(name, service, host=host), as_json)


def record(
    address: str | None,
    name: str,
    settings: dict[str, Any],
    seconds: float | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Follows a new recording to its end, and stops it after `seconds` or at a signal."""
    interrupted = stop_signal()
    with sensorloop.connect(address) as loop:
        status = loop.recordings.start(name, settings.pop("channels") or [], **settings)
        if detach:
            _print_jobs([status], as_json)
            return
        # Parts are followed through whichever of them is there.
        host = None if status.job.local else status.host
        note(f"the recorder job {name} is running; Ctrl-C stops it")
        started, patience = time.monotonic(), Patience()
        with progress(name, seconds) as advance:
            while status.state == pb.JOB_STATE_RUNNING:
                ending = interrupted.wait(CHECK_SECONDS)
                ending |= seconds is not None and time.monotonic() - started >= seconds
                ask = loop.recordings.stop if ending else loop.recordings.progress
                with patience.asking():
                    status = ask(name, host)
                    advance(time.monotonic() - patience.answered)
    _conclude(status, as_json)


def _conclude(status: pb.JobStatus, as_json: bool) -> None:
    if as_json:
        print_json(_as_dict(status))
    else:
        print_table(
            ["channel", ">samples", ">payload", ">missed"],
            [
                (n, o.samples, size_text(o.payload_bytes), o.missed)
                for n, o in sorted(status.outputs.items())
            ],
        )
        print_ending(status)
    if status.state == pb.JOB_STATE_FAILED:
        raise Error(status.message)


def _print_jobs(statuses: Sequence[pb.JobStatus], as_json: bool, with_hosts: bool = False) -> None:
    jobs = [_as_dict(status) for status in statuses]
    if as_json:
        print_json(jobs)
        return
    hosts = ["host"] * with_hosts
    keys = [*hosts, "name", "service", "state", "samples", "missed", "message"]
    print_table(
        [*hosts, "job", "service", "state", ">samples", ">missed", "message"],
        [[job[key] for key in keys] for job in jobs],
    )


def _as_dict(status: pb.JobStatus) -> dict[str, Any]:
    return MessageToDict(status.job, preserving_proto_field_name=True) | {
        "service": service_of(status.job),
        "host": status.host,
        "state": state_text(status),
        "message": status.message,
        **totals(status),
        "outputs": {name: as_dict(output) for name, output in sorted(status.outputs.items())},
    }
