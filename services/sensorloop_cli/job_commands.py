"""`jobs`, and `record`, which is a job."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

import sensorloop
from sensorloop.errors import Error, InvalidError, UnavailableError
from sensorloop.job import service_of
from sensorloop.v1 import job_pb2 as pb
from sensorloop_cli.output import print_json, print_table, printable, progress, size_text
from sensorloop_cli.signals import stop_signal

CHECK_SECONDS = 0.1
# How long a service may be away, being restarted, before a command that follows it gives up.
PATIENCE_SECONDS = 15.0


def list_jobs(address: str | None, host: str | None, all_hosts: bool, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        _print_jobs(loop.jobs.list(host=host, all_hosts=all_hosts), as_json, all_hosts)
        for away in (other for other in loop.hosts() if all_hosts and other.problem):
            print(printable(f"{away.bus.host} is away: {away.problem}"), file=sys.stderr)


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
        print(f"the recorder job {name} is running; Ctrl-C stops it", file=sys.stderr)
        started = answered = time.monotonic()
        with progress(name, seconds) as advance:
            while status.state == pb.JOB_STATE_RUNNING:
                ending = interrupted.wait(CHECK_SECONDS)
                ending |= seconds is not None and time.monotonic() - started >= seconds
                try:
                    status = (loop.recordings.stop if ending else loop.recordings.progress)(
                        name, host
                    )
                except UnavailableError:
                    if time.monotonic() - answered > PATIENCE_SECONDS:
                        raise
                    time.sleep(CHECK_SECONDS)
                else:
                    advance(time.monotonic() - answered)
                    answered = time.monotonic()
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
        print(printable(": ".join(filter(None, (status.job.name, _state(status), status.message)))))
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


def _state(status: pb.JobStatus) -> str:
    return pb.JobState.Name(status.state).removeprefix("JOB_STATE_").lower()


def _as_dict(status: pb.JobStatus) -> dict[str, Any]:
    fields = pb.JobStatus.Output.DESCRIPTOR.fields_by_name
    return MessageToDict(status.job, preserving_proto_field_name=True) | {
        "service": service_of(status.job),
        "host": status.host,
        "state": _state(status),
        "message": status.message,
        "samples": sum(output.samples for output in status.outputs.values()),
        "missed": sum(output.missed for output in status.outputs.values()),
        "outputs": {
            n: {f: getattr(o, f) for f in fields} for n, o in sorted(status.outputs.items())
        },
    }
