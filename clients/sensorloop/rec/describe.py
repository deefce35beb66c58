"""What a recording holds, as the API tells it."""

import json
from contextlib import suppress

from google.protobuf import json_format

from sensorloop.errors import WrongKeyError
from sensorloop.rec import annotations
from sensorloop.rec.copied import sync_source_of
from sensorloop.rec.format import Feature, Type
from sensorloop.rec.recording import Recording
from sensorloop.rec.segment import Segment
from sensorloop.rec.selection import clamped
from sensorloop.v1 import recorder_pb2 as pb

MAX_MARKS_TOLD = 10_000


def describe(recording: Recording, details: bool = True) -> pb.RecordingInfo:
    """It reads no samples, and needs a key only for the marks and the attachments."""
    segments, headers, channels = recording.segments, recording.headers, recording.summary()
    start_ns, end_ns = recording.span() or (0, 0)
    # One without channels only adds annotations to a finished recording.
    recorded = [segment for segment in segments if segment.channels] or segments
    # A writer that ends early says why in its last note.
    last_note = next(recorded[-1].notes(), {})
    info = pb.RecordingInfo(
        name=recording.path.name.encode(errors="replace").decode(),
        start_time_ns=headers[0].start_time_ns if headers else 0,
        end_time_ns=clamped(_end_ns(recording, recorded[-1], start_ns, end_ns)),
        channel_names=recording.channels,
        first_ns=clamped(start_ns),
        seconds=(end_ns - start_ns) / 1e9,
        size=sum(segment.size for segment in segments),
        segments=len(segments),
        samples=sum(c.count for c in channels),
        missed=sum(c.missed for c in channels),
        interruptions=len(recording.interruptions()),
        closed=all(segment.closed for segment in segments),
        sealed=all(segment.sealed for segment in segments),
        crashed=any(segment.crash_offset for segment in segments),
        compressed=any(header.features & Feature.COMPRESSION for header in headers),
        encrypted=any(header.encrypted for header in headers),
        sync_source=sync_source_of([s.header for s in recorded if s.header]),
        tags=recording.tags,
        mark_count=recording.count(Type.MARK),
        problem=str(last_note.get("reason", "")),
    )
    if details:
        info.seals.extend(header.seal.hex() for header in headers if info.sealed)
        for c in channels:
            info.channels.add(**vars(c) | {"channel": c.channel.to_proto()})
        _add_annotations(info, recording)
    return info


def _end_ns(recording: Recording, last: Segment, first_ns: int, last_ns: int) -> int:
    """A channel's clock may have run at any speed, or begun anew after a restart."""
    if not (last.header and recording.headers):
        return 0
    return max(last.header.start_time_ns, recording.headers[0].start_time_ns + last_ns - first_ns)


def _add_annotations(info: pb.RecordingInfo, recording: Recording) -> None:
    if health := next(recording.notes(annotations.CLOCK_HEALTH), None):
        with suppress(json_format.ParseError):
            json_format.ParseDict(health, info.clock_health, ignore_unknown_fields=True)
    with suppress(WrongKeyError):
        for name, host_ns, time_ns, details in recording.marks[:MAX_MARKS_TOLD]:
            text = json.dumps(details)
            info.marks.add(
                name=name, host_time_ns=host_ns, time_ns=clamped(time_ns), details_json=text
            )
        for name, media_type, _, content in recording.attachments:
            info.attachments.add(name=name, media_type=media_type, size=len(content))
