"""What a replay plays."""

from collections.abc import Iterable
from pathlib import Path

from sensorloop.channel import Channel, matches
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.services import recording_folder
from sensorloop.v1.bus_pb2 import SubscriberStatus


def locate(data_folder: Path, recording: str) -> Path:
    """The recording of that name, or at that path. Nothing outside the data folder is served."""
    if not recording or "\0" in recording:
        raise InvalidError("a replay needs the name or the path of a recording")
    candidates = recording_folder(data_folder, recording), data_folder / recording
    with file_errors(recording):
        paths = [path.resolve() for path in candidates]
        inside = [path for path in paths if path.is_relative_to(data_folder)]
        found = next((path for path in inside if path.exists()), None)
    if not found and inside != paths:
        raise InvalidError(f"{recording} is outside the data folder {data_folder}; move it there")
    if not found:
        raise NotFoundError(f"there is no recording {recording!r} in {data_folder}")
    return found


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
