"""ROS 2 bags in SQLite, in the order of their rows, so that one that is cut off gives its start."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from sensorloop.channel import Schema
from sensorloop.errors import InvalidError
from sensorloop.formats.importers.intake import CUT_OFF, Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.topics import QOS, Topic, channel_of
from sensorloop.messages.ros_types import known_schema

_ROWS_A_REPORT = 256
_COPY = "whole-pages"


def read(source: Source, intake: Intake) -> None:
    path = _whole_pages(source.path, intake).absolute()
    # A recorder that died has left its last messages in the write-ahead log.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as bag:
            # Otherwise SQLite refuses a file that is shorter than its header says.
            bag.execute("PRAGMA writable_schema = ON")
            inlets = {
                number: intake.inlet(channel_of(topic, source.named(topic.name)), shared=True)
                for number, topic in _topics(bag).items()
            }
            _read_messages(bag, inlets, intake)
    except (sqlite3.Error, KeyError, UnicodeDecodeError, TypeError, AttributeError) as error:
        raise InvalidError(
            f"{source.path} is no ROS 2 bag, or its topics are lost: {error}"
        ) from None
    finally:
        (intake.scratch / _COPY).unlink(missing_ok=True)


def _whole_pages(path: Path, intake: Intake) -> Path:
    """SQLite would fill a page that is cut off with zeros, and give those as messages."""
    with path.open("rb") as file:
        page = int.from_bytes(file.read(18)[16:])
    size = path.stat().st_size
    if not (rest := size % (page if page > 1 else 1 << 16)):
        return path
    intake.skip(CUT_OFF, rest)
    copy = Path(shutil.copyfile(path, intake.scratch / _COPY))
    os.truncate(copy, size - rest)
    return copy


def _topics(bag: sqlite3.Connection) -> dict[int, Topic]:
    schemas = {}
    if bag.execute("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone():
        schemas = {
            row["topic_type"]: Schema(row["topic_type"], row["encoding"], definition.encode())
            for row in _rows(bag, "message_definitions")
            if (definition := row["encoded_message_definition"])
        }
    return {
        row["id"]: Topic(
            row["name"],
            row["serialization_format"],
            schemas.get(row["type"]) or _standard_schema(row["type"]),
            {QOS: row.get(QOS) or ""}
            | ({"topic_type_hash": h} if (h := row.get("type_description_hash")) else {}),
        )
        for row in _rows(bag, "topics")
    }


def _rows(bag: sqlite3.Connection, table: str) -> list[dict[str, Any]]:
    cursor = bag.execute(f"SELECT * FROM {table}")
    return [dict(zip([c[0] for c in cursor.description], row, strict=True)) for row in cursor]


def _standard_schema(name: str) -> Schema:
    """Bags from before Iron hold no definitions. That of a custom type stays empty."""
    return known_schema(name, "ros2msg") or Schema(name, "ros2msg")


def _read_messages(bag: sqlite3.Connection, inlets: dict[int, Inlet], intake: Intake) -> None:
    query = "SELECT topic_id, timestamp, CAST(data AS BLOB) FROM messages ORDER BY id"
    count = size = 0
    try:
        for count, (number, time_ns, data) in enumerate(bag.execute(query), 1):
            if (inlet := inlets.get(number)) and data is not None and type(time_ns) is int:
                intake.add(inlet, time_ns, data)
                size += len(data)
            else:
                intake.skip("messages of no known channel")
            if not count % _ROWS_A_REPORT:
                intake.reached(size)
    except sqlite3.DatabaseError:
        intake.note(f"it is cut off or damaged after {count} messages")
        intake.skip("bytes that could not be read, at most", intake.path.stat().st_size - size)
