"""Recordings that are spread over several hosts, each of which records its own channels."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sensorloop.bus import gathering
from sensorloop.bus.endpoint import Endpoint
from sensorloop.bus.hosts import away_text, named, on_each, reach
from sensorloop.bus.jobs import Jobs
from sensorloop.bus.recordings import OwnRecordings
from sensorloop.channel import as_patterns
from sensorloop.drafts import drafted_folder
from sensorloop.errors import Error, InvalidError, LimitError, NotFoundError, UnavailableError
from sensorloop.job import as_job
from sensorloop.rec import parts
from sensorloop.services import gathered_folder, recording_folder
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1.bus_pb2 import HostStatus
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED, JOB_STATE_RUNNING, Job, JobStatus

T = TypeVar("T")
# Given a host and the size of its part, it is told of each number of bytes that has come.
Watcher = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


class _Whole(NamedTuple):
    identity: str
    found: dict[str, pb.RecordingInfo]
    """By host, this one first."""
    missing: list[str]
    bystanders: list[str]
    """The hosts that have no recording of this name, and may have gathered it."""


class Recordings(OwnRecordings):
    """`Connection.recordings`. The name of a part stands for all of them, on any host."""

    def __init__(self, endpoint: Endpoint, jobs: Jobs) -> None:
        super().__init__(endpoint)
        self._jobs = jobs

    def start(
        self,
        name: str,
        *patterns: str | Iterable[str],
        hosts: str | Iterable[str] = (),
        all_hosts: bool = False,
        **settings: Any,
    ) -> JobStatus:
        """Records channels from the bus. `settings` are the other fields of `RecordJob`.

        One of `hosts` records on that host. Several, or `all_hosts`, each record what is published
        on them; then all start, or none does.
        """
        job = as_job({"name": name, "record": {"channels": as_patterns(patterns), **settings}})
        names = [hosts] if isinstance(hosts, str) else [*hosts]
        known = self._endpoint.hosts() if names or all_hosts else []
        wanted = known if all_hosts else [named(known, host) for host in names]
        if all_hosts and len(known) == 1:
            # It raises without Redis, when there may be hosts that this one has never heard of.
            self._endpoint.all_services()
        for away in (host for host in wanted if host.problem):
            hint = "; name the others to record without it" * all_hosts
            raise UnavailableError(f"nothing is recorded, since {away_text(away)}{hint}")
        offsets = {host.bus.host: _sure_offset(host) for host in wanted}
        identity, is_ring = secrets.token_hex(8), job.record.HasField("ring")
        if len(offsets) < 2:
            job.host = next(iter(offsets), "")
            if job.host and job.host != known[0].bus.host and not is_ring:
                # As a recording of one part, its name holds on this host too.
                job.record.tags.update(parts.tags_for({job.host: 0}, job.host, identity))
            return self._jobs.create(job)
        if is_ring:
            raise InvalidError("a ring records on one host")

        def start(host: str) -> JobStatus:
            part = Job(name=name, record=job.record, host=host, local=True)
            part.record.tags.update(parts.tags_for(offsets, host, identity))
            return self._jobs.create(part)

        started, errors = on_each(offsets, start)
        for host, error in errors.items():
            on_each(started, lambda host: self._jobs.stop(name, "recorder", host=host))
            self._each(started, lambda own: own.delete(name))
            raise type(error)(f"nothing is recorded, because of the host {host}: {error}")
        return _merged(started, {})

    def progress(self, name: str, host: str | None = None) -> JobStatus:
        """The status of its job, or of its parts' jobs together."""
        return self._of_jobs(name, host, self._jobs.status)

    def stop(self, name: str, host: str | None = None) -> JobStatus:
        """Returns when the recording is closed and sealed. Its message names absent hosts."""
        return self._of_jobs(name, host, self._jobs.stop)

    def describe(self, name: str) -> pb.RecordingInfo:
        if not (whole := self._whole(name)):
            return super().describe(name)
        return gathering.merged_infos(list(whole.found.values()), whole.missing)

    def download(
        self,
        name: str,
        folder: str | os.PathLike[str],
        progress: Callable[[int], None] = lambda _: None,
    ) -> Path:
        """As for one host. `Recording.missing_parts` then names the hosts that were away."""
        if not (whole := self._whole(name)):
            return super().download(name, folder, progress)
        with drafted_folder(Path(folder)) as draft:
            for host in whole.found:
                self._on(host, partial(gathering.copy_part, name, host, draft, progress))
        return Path(folder)

    def gather(
        self,
        name: str,
        fresh: bool = False,
        incomplete: bool = False,
        watch: Watcher = lambda *_: nullcontext(lambda _: None),
    ) -> Path | None:
        """Brings all parts into the data folder, for a program on the bus's host.

        Unless `fresh`, a part that is there is not copied again. Unless `incomplete`, it raises
        when a part cannot be had. None if it has no parts.
        """
        if not (whole := self._whole(name)):
            return None
        bus = self._endpoint.hosts()[0].bus
        data = Path(bus.data_folder)
        folder = gathered_folder(data, name)
        if not (data / "jobs").is_dir():
            raise NotFoundError(
                f"{name} is on other hosts; `sensorloop recordings download` gets it"
            )
        with gathering.gathering_in(folder, whole.identity):
            for host, info in whole.found.items():
                own = recording_folder(data, name)
                if host == bus.host and gathering.link_part(own, host, folder):
                    continue
                if fresh or not gathering.is_copied(info, host, folder):
                    self._check_room(host, info.size)
                    with watch(host, info.size) as progress:
                        self._on(host, partial(gathering.copy_part, name, host, folder, progress))
            lacking = [host for host in whole.missing if not gathering.sealed_copy(host, folder)]
        if not incomplete:
            gathering.refuse_without(lacking, folder)
        return folder

    def delete(self, name: str) -> None:
        """Where a host is away, it deletes the other parts, and raises."""
        if not (whole := self._whole(name)):
            return super().delete(name)
        self._each(whole.bystanders, lambda own: own.delete(name))
        self._all(whole, lambda own: own.delete(name))
        return None

    def place_mark(
        self, recording: str, name: str, details: Mapping[str, Any], host_time_ns: int | None = None
    ) -> str:
        """One part keeps it. The others get the tag `keep`, so that retention spares them too."""
        if not (whole := self._whole(recording)):
            return super().place_mark(recording, name, details, host_time_ns)
        first, *others = whole.found
        kept = self._on(first, lambda own: own.place_mark(recording, name, details, host_time_ns))
        untagged = [host for host in others if "keep" not in whole.found[host].tags]
        self._each(untagged, lambda own: own.tag(recording, {"keep": ""}))
        return kept

    def tag(self, recording: str, tags: Mapping[str, str | None]) -> None:
        if not (whole := self._whole(recording)):
            return super().tag(recording, tags)
        self._all(whole, lambda own: own.tag(recording, tags))
        return None

    def attach(self, recording: str, name: str, content: bytes, media_type: str = "") -> None:
        first = next(iter(whole.found)) if (whole := self._whole(recording)) else None
        self._on(first, lambda own: own.attach(recording, name, content, media_type))

    def flush(self, name: str) -> int:
        if not (whole := self._whole(name)):
            return super().flush(name)
        return sum(self._all(whole, lambda own: own.flush(name)))

    def _of_jobs(self, name: str, host: str | None, call: Callable[..., JobStatus]) -> JobStatus:
        hosts = parts.offsets_in(self._jobs.named(name, "recorder", host)[-1].job.record.tags)
        if not hosts:
            return call(name, "recorder", host=host)
        statuses, errors = on_each(hosts, lambda host: call(name, "recorder", host=host))
        if not statuses:
            raise next(iter(errors.values()))
        return _merged(statuses, errors)

    def _whole(self, name: str) -> _Whole | None:
        """None for a recording of one host, and without Redis."""
        own, *others = self._endpoint.hosts()
        if not own.bus.address:
            return None
        here, errors = self._each([own.bus.host], lambda own: own.describe(name))
        if here and not parts.offsets_in(here[own.bus.host].tags):
            return None
        elsewhere, more = self._each([h.bus.host for h in others], lambda own: own.describe(name))
        found = {h: info for h, info in (here | elsewhere).items() if parts.offsets_in(info.tags)}
        if not found:
            return None
        tags = next(iter(found.values())).tags
        identity, hosts = tags.get(parts.ID_TAG, ""), parts.offsets_in(tags)
        found = {
            h: i for h, i in found.items() if i.tags.get(parts.ID_TAG) == identity and h in hosts
        }
        missing = [host for host in hosts if host not in found]
        bystanders = [h for h, error in (errors | more).items() if isinstance(error, NotFoundError)]
        return _Whole(identity, found, missing, bystanders) if found else None

    def _check_room(self, host: str, size: int) -> None:
        """Or merely looking at a recording could end those that are being made."""
        disk = self.status()
        if size > (room := max(disk.free_bytes - disk.floor_bytes, 0)):
            raise LimitError(
                f"the part of the host {host} has {size:,} bytes, and the data folder room for "
                f"{room:,}; `sensorloop recordings download` puts it elsewhere"
            )

    def _on(self, host: str | None, call: Callable[[OwnRecordings], T]) -> T:
        with reach(self._endpoint, host) as endpoint:
            return call(OwnRecordings(endpoint))

    def _each(
        self, hosts: Iterable[str], call: Callable[[OwnRecordings], T]
    ) -> tuple[dict[str, T], dict[str, Error]]:
        return on_each(hosts, lambda host: self._on(host, call))

    def _all(self, whole: _Whole, call: Callable[[OwnRecordings], T]) -> Sequence[T]:
        results, errors = self._each(whole.found, call)
        for host, error in errors.items():
            raise type(error)(f"the host {host}: {error}")
        if whole.missing:
            raise UnavailableError(
                f"done on the other hosts, but {parts.missing_text(whole.missing)}"
            )
        return list(results.values())


def _sure_offset(host: HostStatus) -> int:
    """One within the error of its measurement is none: NTP or PTP may well have done better."""
    return host.clock_offset_ns * (abs(host.clock_offset_ns) > host.round_trip_ns)


def _merged(statuses: Mapping[str, JobStatus], errors: Mapping[str, Error]) -> JobStatus:
    """It runs while any part does, and has failed if any has."""
    first, *_ = statuses.values()
    states = {status.state for status in statuses.values()}
    state = next((s for s in (JOB_STATE_RUNNING, JOB_STATE_FAILED) if s in states), first.state)
    notes = [f"{host}: {status.message}" for host, status in statuses.items() if status.message]
    notes += [f"nothing is known of the part on {host}: {error}" for host, error in errors.items()]
    whole = JobStatus(job=first.job, state=state, message="; ".join(notes), host=first.host)
    for status in statuses.values():
        for channel, output in status.outputs.items():
            total = whole.outputs[channel]
            total.samples += output.samples
            total.payload_bytes += output.payload_bytes
            total.missed += output.missed
    return whole
