"""What a recording holds beside samples: marks, attachments and notes, and their blocks' bodies."""

import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sensorloop.errors import InvalidError, LimitError

MAX_NAME_LENGTH = 255
MAX_MARK_BYTES = 64 << 10
MAX_ATTACHED_BYTES = 64 << 20
MAX_TAGS = 256
ANY_CONTENT = "application/octet-stream"
# The types of notes.
TAGS, CLOCK_HEALTH, ENDING, ORIGIN = "tags", "clock_health", "ending", "origin"
_LENGTH = struct.Struct("<I")

# A clock, and a time on it.
Place = tuple[str, int]


class Mark(NamedTuple):
    """An event."""

    name: str
    host_time_ns: int
    time_ns: int
    """Its place on the recording's timeline, which `start_ns` and `end_ns` use."""
    details: dict[str, Any]


class Attachment(NamedTuple):
    """A file that belongs to a recording, such as a DBC."""

    name: str
    media_type: str
    host_time_ns: int
    content: bytes


def mark_body(name: str, details: Mapping[str, Any], place: Place | None) -> bytes:
    fields = {"name": checked_text("a mark's name", name), "details": dict(details)}
    body = to_json(fields | (dict(zip(("clock", "time_ns"), place, strict=True)) if place else {}))
    if len(body) > MAX_MARK_BYTES:
        raise LimitError(f"the mark {name!r} has {len(body)} bytes; the limit is {MAX_MARK_BYTES}")
    return body


def parse_mark(body: memoryview) -> tuple[str, dict[str, Any], Place | None]:
    fields = from_json(body, name=str, details=dict)
    placed = isinstance(fields.get("clock"), str) and type(fields.get("time_ns")) is int
    place = (fields["clock"], fields["time_ns"]) if placed else None
    return fields["name"], fields["details"], place


def attachment_body(name: str, media_type: str, content: bytes) -> bytes:
    if not isinstance(content, bytes | bytearray | memoryview):
        raise InvalidError(f"an attachment's content is bytes, not {type(content).__name__}")
    if (size := memoryview(content).nbytes) > MAX_ATTACHED_BYTES:
        raise LimitError(f"{name!r:.300} has {size} bytes; the limit is {MAX_ATTACHED_BYTES}")
    head = to_json(
        {
            "name": checked_text("an attachment's name", name),
            "media_type": checked_text("a media type", media_type),
        }
    )
    return _LENGTH.pack(len(head)) + head + bytes(content)


def checked_total(attached_bytes: int) -> int:
    if attached_bytes > MAX_ATTACHED_BYTES:
        raise LimitError(
            f"attachments would come to {attached_bytes} bytes; the limit is {MAX_ATTACHED_BYTES}"
        )
    return attached_bytes


def parse_attachment(body: memoryview, host_time_ns: int) -> Attachment:
    end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    fields = from_json(body[_LENGTH.size : end], name=str, media_type=str)
    return Attachment(fields["name"], fields["media_type"], host_time_ns, bytes(body[end:]))


def note_body(kind: str, fields: Mapping[str, Any]) -> bytes:
    return to_json({**fields, "type": kind})


def tags_body(tags: Mapping[str, str]) -> bytes:
    return note_body(TAGS, {"tags": tags})


def tags_in(notes: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """From notes of that type, newest first. Each has all tags."""
    tags = next(iter(notes), {}).get("tags")
    return {name: str(value) for name, value in tags.items()} if isinstance(tags, dict) else {}


def changed_tags(tags: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    if not isinstance(changes, Mapping):
        raise InvalidError(f"tags are a mapping of text, not {changes!r:.200}")
    changed = {name: value for name, value in {**tags, **changes}.items() if value is not None}
    if len(changed) > MAX_TAGS:
        raise LimitError(f"that makes {len(changed)} tags; the limit is {MAX_TAGS}")
    for name, value in changed.items():
        checked_text("a tag's name", name)
        if value != "":
            checked_text(f"the value of the tag {name!r}", value)
    return changed


def checked_text(what: str, text: str) -> str:
    if not (isinstance(text, str) and 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()):
        raise InvalidError(
            f"{what} has 1 to {MAX_NAME_LENGTH} printable characters, not {text!r:.300}"
        )
    return text


def to_json(fields: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(fields, separators=(",", ":"), allow_nan=False, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"that cannot be stored as JSON: {error}") from None


def from_json(body: memoryview, **required: type) -> dict[str, Any]:
    """Raises `ValueError` unless it is an object whose `required` members have those types."""
    try:
        fields = json.loads(bytes(body))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    for name, kind in required.items():
        if not isinstance(fields, dict) or not isinstance(fields.get(name), kind):
            raise ValueError(f"it has no {name}")
    return dict(fields)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
