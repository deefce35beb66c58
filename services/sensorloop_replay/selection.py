"""What a replay plays."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from sensorloop.channel import Channel, as_patterns, checked_name, matches
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.rec.recording import Recording
from sensorloop.services import recording_folder
from sensorloop.v1.bus_pb2 import ListChannelsResponse, SubscriberStatus
from sensorloop.v1.replay_pb2 import ReplayJob


def locate(data_folder: Path, recording: str, what: str = "recording") -> Path:
    """The recording of that name, or at that path. Nothing outside the data folder is served."""
    if not recording or "\0" in recording:
        raise InvalidError(f"a replay needs the name or the path of a {what}")
    candidates = recording_folder(data_folder, recording), data_folder / recording
    with file_errors(recording):
        paths = [path.resolve() for path in candidates]
        inside = [path for path in paths if path.is_relative_to(data_folder)]
        found = next((path for path in inside if path.exists()), None)
    if not found and inside != paths:
        raise InvalidError(f"{recording} is outside the data folder {data_folder}; move it there")
    if not found:
        raise NotFoundError(f"there is no {what} {recording!r} in {data_folder}")
    with file_errors(recording):
        links = [path for path in found.iterdir() if path.is_symlink()] if found.is_dir() else []
        for link in links:
            if not link.resolve().is_relative_to(data_folder):
                raise InvalidError(f"{link} leads outside the data folder {data_folder}")
    return found


def opened(data_folder: Path, name: str) -> Recording:
    """Raises at once where it is encrypted, and the service does not have its key."""
    recording = Recording(locate(data_folder, name))
    for segment in recording.segments:
        if segment.header and segment.header.encrypted:
            segment.opener.check_key()
    return recording


def derived_afresh(
    channels: Iterable[Channel], subscribers: Iterable[SubscriberStatus]
) -> list[str]:
    """The channels that a running job makes again, from another one that is replayed."""
    by_name = {channel.name: channel for channel in channels}
    jobs = [subscriber.start for subscriber in subscribers if subscriber.start.outputs]
    return [
        name
        for name, channel in by_name.items()
        if channel.source in by_name
        and any(matches(channel.source, j.patterns) and matches(name, j.outputs) for j in jobs)
    ]


def derived_from(names: Iterable[str], bus: ListChannelsResponse) -> set[str]:
    """The channels that jobs publish now, and make of those or of one another."""
    jobs = {subscriber.start.client for subscriber in bus.subscribers if subscriber.start.outputs}
    sources = {c.channel.name: c.channel.source for c in bus.channels if c.publisher in jobs}
    found: set[str] = set()
    inputs = set(names)
    while inputs := {name for name, source in sources.items() if source in inputs} - found:
        found |= inputs
    return found


def prefix_of(job: ReplayJob) -> str:
    return job.prefix + "/" * job.prefix[-1:].isalnum()


def published_names(job: ReplayJob, recorded: Iterable[str]) -> dict[str, str]:
    """What each recorded channel is called on the bus."""
    prefix = prefix_of(job)
    names = {name: checked_name(prefix + job.rename.get(name, name)) for name in recorded}
    if unknown := job.rename.keys() - names.keys():
        raise NotFoundError(f"cannot rename {min(unknown)}: {job.recording} has no such channel")
    return names


def as_published(channel: Channel, names: Mapping[str, str]) -> Channel:
    """Its description under the names on the bus."""
    name, source = (names.get(each, each) for each in (channel.name, channel.source))
    return replace(channel, name=name, source=source)


def descriptions(recording: Recording, job: ReplayJob) -> list[Channel]:
    """Every description that the job's channels have had, the first ones first."""
    patterns = as_patterns(list(job.channels))
    found = (channel for segment in recording.segments for channel in segment.channels.values())
    chosen = [channel for channel in dict.fromkeys(found) if matches(channel.name, patterns)]
    if not chosen:
        raise NotFoundError(f"{job.recording} has no channel that matches {', '.join(patterns)}")
    return chosen
