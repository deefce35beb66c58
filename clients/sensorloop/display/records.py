"""What plots and maps show: named values as JSON, and GNSS fixes."""

import json
import math
from abc import abstractmethod
from typing import Any

import numpy as np
from foxglove.messages import LocationFix
from numpy.typing import NDArray

from sensorloop.batch import SIZE, Batch, Ints
from sensorloop.channel import Channel, Schema
from sensorloop.display.topic import Display, Shown, Topic, foxglove_topic, stamp
from sensorloop.messages.plain import json_of
from sensorloop.messages.signals import Database
from sensorloop.sample import Sample

_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}


class OfRecords(Display):
    """Of a struct channel. It keeps nothing between samples, so it can take many at once."""

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        records = sample.array()
        return self._show(records, [time_ns] * len(records))

    def show_all(self, batch: Batch, times_ns: Ints) -> list[Shown]:
        records = np.frombuffer(batch.payloads(), batch.channel.dtype)
        return self._show(
            records, times_ns.repeat(batch.rows[:, SIZE] // records.itemsize).tolist()
        )

    @abstractmethod
    def _show(self, records: NDArray[Any], times_ns: list[int]) -> list[Shown]: ...


class Records(OfRecords):
    """A message for each record."""

    def __init__(self, channel: Channel, dtype: np.dtype[Any]) -> None:
        self._names = dtype.names or ()
        members = {name: _json_type(dtype[name].base, dtype[name].ndim) for name in self._names}
        self.topics = [_json_topic(channel.name, channel.name, members)]

    def _show(self, records: NDArray[Any], times_ns: list[int]) -> list[Shown]:
        names, topic = self._names, self.topics[0]
        rows = zip(*(records[name].tolist() for name in names), strict=True)
        return [
            Shown(topic, time_ns, json_of(dict(zip(names, row, strict=True))))
            for time_ns, row in zip(times_ns, rows, strict=True)
        ]


class Signals(OfRecords):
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

    def _show(self, records: NDArray[Any], times_ns: list[int]) -> list[Shown]:
        names, shown = records.dtype.names or (), []
        for time_ns, frame in zip(times_ns, records.tolist(), strict=True):
            found: dict[str, dict[str, Any]] = {}
            members = dict(zip(names, frame, strict=True))
            for name, value in self._database.values(members, {}).items():
                message, _, signal = name.partition(".")
                found.setdefault(message, {})[signal] = value
            shown += [Shown(self._topics[name], time_ns, json_of(found[name])) for name in found]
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
