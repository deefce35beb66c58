"""Marks, tags and attachments as the API gives them."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError
from sensorloop.rec import annotations
from sensorloop.rec.annotations import ANY_CONTENT, Mark
from sensorloop.rec.keys import load_key
from sensorloop.rec.mapped import numbered_segments
from sensorloop.rec.recording import Recording
from sensorloop.rec.writer import Writer
from sensorloop.v1 import recorder_pb2 as pb


def check(added: pb.Annotations) -> None:
    """Raises for what `store` would refuse halfway."""
    for mark in added.marks:
        annotations.mark_body(mark.name, _details(mark), None)
    for file in added.attachments:
        annotations.attachment_body(file.name, file.media_type or ANY_CONTENT, b"")
    annotations.changed_tags({}, _tag_changes(added))


def store(writer: Writer, added: pb.Annotations) -> None:
    check(added)
    for file in added.attachments:
        writer.attach(file.name, file.content, file.media_type or ANY_CONTENT)
    if changes := _tag_changes(added):
        writer.tag(changes)
    for mark in added.marks:
        host_ns = mark.host_time_ns if mark.HasField("host_time_ns") else None
        writer.place_mark(mark.name, _details(mark), host_ns)


def amend(folder: Path, added: pb.Annotations) -> None:
    """Adds a segment to a finished recording, since a sealed file never changes."""
    check(added)
    with Recording(folder) as recording:
        annotations.changed_tags(recording.tags, _tag_changes(added))
        with _continued(recording, None) as writer:
            store(writer, added)


def add_marks(folder: Path, marks: Iterable[Mark], key: bytes | None) -> Path:
    """As `amend`, for marks with a place on the timeline. Returns the new segment."""
    with Recording(folder, key) as recording:
        if not recording.segments[-1].closed:
            raise InvalidError(f"{folder} has not been closed; -o OUT.rec marks a copy")
        with _continued(recording, key) as writer:
            for name, host_ns, time_ns, details in marks:
                writer.place_mark(name, details, host_ns, (recording.timeline or "", time_ns))
    return numbered_segments(folder)[-1]


def _continued(recording: Recording, key: bytes | None) -> Writer:
    if (last := recording.segments[-1].path) not in numbered_segments(recording.path):
        raise InvalidError(f"no segment can follow {last}; give it a name such as 000000.rec")
    if encrypted := [s for s in recording.segments if s.header and s.header.encrypted]:
        encrypted[-1].opener.check_key()
    key = (key or load_key()) if encrypted else None
    # No floor: a full disk is just when someone wants to say what has to be kept.
    return Writer(recording.path, append=True, segment_bytes=math.inf, key=key, min_free_bytes=0)


def _tag_changes(added: pb.Annotations) -> dict[str, str | None]:
    return {**dict.fromkeys(added.removed_tags), **added.tags}


def _details(mark: pb.Mark) -> dict[str, Any]:
    try:
        details = json.loads(mark.details_json or "{}")
    except (ValueError, RecursionError):
        details = None
    if not isinstance(details, dict):
        raise InvalidError(f"the details of the mark {mark.name!r:.300} are no JSON object")
    return details
