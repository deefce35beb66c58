"""What plots and maps show: named values as JSON, and GNSS fixes."""

import json
import math
from typing import Any

import numpy as np
from foxglove.messages import LocationFix

from sensorloop.channel import Channel, Schema
from sensorloop.display.topic import Display, Shown, Topic, foxglove_topic, stamp
from sensorloop.messages.plain import plain
from sensorloop.messages.signals import Database
from sensorloop.sample import Sample

_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}


class Records(Display):
    """A message for each record of a struct."""

    def __init__(self, channel: Channel, dtype: np.dtype[Any]) -> None:
        self._names = dtype.names or ()
        members = {name: _json_type(dtype[name].base, dtype[name].ndim) for name in self._names}
        self.topics = [_json_topic(channel.name, channel.name, members)]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        records = (
            dict(zip(self._names, record, strict=True)) for record in sample.array().tolist()
        )
        return [Shown(self.topics[0], time_ns, _json(record)) for record in records]


class Signals(Display):
    """A topic for each message of the DBC."""

    def __init__(self, channel: Channel, database: Database) -> None:
        self._topics = {
            message: _json_topic(
                f"{channel.name}/{message}",
                message,
                {signal.partition(".")[2]: {"type": "number"} for signal in signals},
            )
            for message, signals in database.names().items()
        }
        self.topics, self._database = list(self._topics.values()), database

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        frames, shown = sample.array(), []
        for frame in frames.tolist():
            found: dict[str, dict[str, Any]] = {}
            members = dict(zip(frames.dtype.names or (), frame, strict=True))
            for name, value in self._database.values(members, {}).items():
                message, _, signal = name.partition(".")
                found.setdefault(message, {})[signal] = value
            shown += [Shown(self._topics[name], time_ns, _json(found[name])) for name in found]
        return shown


class Fixes(Display):
    """From a struct with a latitude and a longitude, or from a receiver's own messages."""

    def __init__(self, channel: Channel) -> None:
        self.topics = [foxglove_topic(f"{channel.name}/fix", LocationFix)]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        fields: dict[str, Any] = {"timestamp": stamp(time_ns), "frame_id": sample.channel}
        fixes = (
            LocationFix(latitude=latitude, longitude=longitude, altitude=altitude, **fields)
            for latitude, longitude, altitude in self._places(sample)
            if abs(latitude) <= 90 and abs(longitude) <= 180
        )
        return [Shown(self.topics[0], time_ns, fix.encode()) for fix in fixes]

    def _places(self, sample: Sample) -> list[tuple[float, float, float]]:
        if (dtype := sample.info.dtype) is None:
            from sensorloop.messages.gnss import position_in

            return list(filter(None, [position_in(sample.message())]))
        high = "altitude" in (dtype.names or ()) and not dtype["altitude"].shape
        return [
            (fix["latitude"], fix["longitude"], fix["altitude"] if high else math.nan)
            for fix in sample.array()
        ]


def _json_topic(name: str, schema: str, members: dict[str, Any]) -> Topic:
    definition = json.dumps({"type": "object", "properties": members}).encode()
    return Topic(name, "json", Schema(schema, "jsonschema", definition))


def _json_type(dtype: np.dtype[Any], axes: int) -> dict[str, Any]:
    if axes:
        return {"type": "array", "items": _json_type(dtype, axes - 1)}
    return {"type": _JSON_TYPES[dtype.kind]}


def _json(values: dict[str, Any]) -> bytes:
    return json.dumps(plain(values)).encode()
