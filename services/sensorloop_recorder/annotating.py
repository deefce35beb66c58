"""Marks, tags and attachments as the API gives them."""

import json
import math
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError
from sensorloop.rec import annotations
from sensorloop.rec.annotations import ANY_CONTENT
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
        encrypted = [s for s in recording.segments if s.header and s.header.encrypted]
        annotations.changed_tags(recording.tags, _tag_changes(added))
        if (last := recording.segments[-1].path) not in numbered_segments(folder):
            raise InvalidError(f"no segment can follow {last}; give it a name such as 000000.rec")
    key = None
    if encrypted:
        encrypted[-1].opener.check_key()
        key = load_key()
    # No floor: a full disk is just when someone wants to say what has to be kept.
    with Writer(folder, append=True, segment_bytes=math.inf, key=key, min_free_bytes=0) as writer:
        store(writer, added)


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
