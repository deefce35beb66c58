"""The decoders of the channels whose payloads have named values."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from sensorloop.batch import OFFSET, SIZE, Batch
from sensorloop.channel import Channel, Schema
from sensorloop.errors import DecodeError
from sensorloop.media.decode import Decoder, Native
from sensorloop.messages.table import Table, columns_from

if TYPE_CHECKING:
    from sensorloop.lidar.packets import Lidar
    from sensorloop.messages.native import Wrapping
    from sensorloop.messages.ros import Codec
    from sensorloop.messages.signals import Database

Wanted = Callable[[str], bool]
# Each member's name repeats the path of its object.
MAX_JSON_PATH = 512


class RecordDecoder(Decoder):
    """Structs, and CAN frames with the signals of their DBC."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._names = np.dtype(channel.dtype).names or ()

    @cached_property
    def database(self) -> "Database | None":
        from sensorloop.messages.signals import database_of

        return database_of(self.channel)

    def values(self, payload: memoryview) -> dict[str, Any]:
        names, database = self._names, self.database
        records = np.frombuffer(payload, self.channel.dtype)
        if len(records) == 1:
            values = dict(zip(names, records.item()))  # noqa: B905
            return database.values(values, values) if database else values
        values = {name: records[name] for name in names}
        if database:
            for record in records.tolist():
                database.values(dict(zip(names, record, strict=True)), values)
        return values

    def tables(self, batch: Batch, wanted: Wanted) -> Iterator[Table]:
        records = np.frombuffer(batch.payloads(), self.channel.dtype)
        samples = np.repeat(np.arange(len(batch.rows)), batch.rows[:, SIZE] // records.itemsize)
        yield Table("", samples, {n: records[n] for n in self._names if wanted(n)})
        if self.database:
            yield from self.database.tables(records, samples, wanted)


class MessageDecoder(Decoder):
    """What takes a library or a schema is loaded by the first sample that is asked for it."""

    def _open(self) -> tuple[Callable[[memoryview], Any], Callable[[Any], dict[str, Any]]]:
        """What reads a payload, and what names the values in the result."""
        return _read_json, _json_values

    @cached_property
    def _steps(self) -> tuple[Callable[[memoryview], Any], Callable[[Any], dict[str, Any]]]:
        try:
            return self._open()
        except DecodeError as error:
            # Or a bad schema would be parsed again for each sample.
            return partial(_refuse, str(error)), dict

    @property
    def _schema(self) -> Schema:
        if not self.channel.schema:
            raise DecodeError(f"it has no schema to read its {self.channel.encoding} by")
        return self.channel.schema

    def message(self, payload: memoryview) -> Any:
        try:
            return self._steps[0](payload)
        except DecodeError as error:
            raise DecodeError(f"{self.channel.name}: {error}") from None

    def values(self, payload: memoryview) -> dict[str, Any]:
        message = self.message(payload)
        return self._steps[1](message)

    def tables(self, batch: Batch, wanted: Wanted) -> Iterator[Table]:
        rows = list(self._rows(_payloads(batch)))
        yield Table("", np.arange(len(rows)), columns_from(rows, wanted))

    def _rows(self, payloads: Iterator[memoryview]) -> Iterator[dict[str, Any]]:
        return map(self.values, payloads)


class WrappingDecoder(MessageDecoder, ABC):
    """Of messages that may have a sensor's data inside."""

    @cached_property
    def wrapping(self) -> "Wrapping | None":
        from sensorloop.messages.native import wrapping_of

        return wrapping_of(self.channel)

    def native(self, payload: memoryview, time_ns: int) -> Native | None:
        return self.wrapping.unwrap(self.message(payload), time_ns) if self.wrapping else None

    @abstractmethod
    def written(self, message: Any, changes: dict[str, Any]) -> bytes:
        """The payload of `message` with other values for some fields."""


class ProtobufDecoder(WrappingDecoder):
    def _open(self) -> tuple[Any, Any]:
        from sensorloop.messages import protobuf

        return partial(protobuf.read, protobuf.class_of(self._schema)), protobuf.values_of

    def _rows(self, payloads: Iterator[memoryview]) -> Iterator[dict[str, Any]]:
        from sensorloop.messages.protobuf import values_of_each

        return values_of_each(map(self.message, payloads))

    def written(self, message: Any, changes: dict[str, Any]) -> bytes:
        for name, value in changes.items():
            setattr(message, name, value.tobytes() if isinstance(value, np.ndarray) else value)
        return bytes(message.SerializeToString())


class RosDecoder(WrappingDecoder):
    @cached_property
    def codec(self) -> "Codec":
        from sensorloop.messages.ros import codec_of

        return codec_of(self._schema, self.channel.encoding)

    def _open(self) -> tuple[Any, Any]:
        from sensorloop.messages.ros_columns import values_of

        return self.codec.read, values_of

    def written(self, message: Any, changes: dict[str, Any]) -> bytes:
        return self.codec.write(message._replace(**changes))

    def tables(self, batch: Batch, wanted: Wanted) -> Iterator[Table]:
        from sensorloop.messages.ros_columns import columns_of

        try:
            columns = columns_of(self.codec, batch, wanted)
        except DecodeError as error:
            raise DecodeError(f"{self.channel.name}: {error}") from None
        if columns is None:
            yield from super().tables(batch, wanted)
        else:
            yield Table("", np.arange(len(batch.rows)), columns)


class GnssDecoder(MessageDecoder):
    def _open(self) -> tuple[Any, Any]:
        from sensorloop.messages import gnss

        return partial(gnss.read, self.channel.metadata["protocol"]), gnss.values_of

    def tables(self, batch: Batch, wanted: Wanted) -> Iterator[Table]:
        found: dict[str, dict[int, dict[str, Any]]] = {}
        for index, message in enumerate(map(self.message, _payloads(batch))):
            found.setdefault(message.identity, {})[index] = self._steps[1](message)
        for name, rows in found.items():
            yield Table(name, np.array(list(rows)), columns_from(list(rows.values()), wanted))


class PacketDecoder(Decoder):
    """A lidar's datagrams."""

    @cached_property
    def lidar(self) -> "Lidar":
        from sensorloop.lidar.packets import lidar_of

        return lidar_of(self.channel, self.channel.metadata["packets"])

    def native(self, payload: memoryview, time_ns: int) -> Native:
        return self.lidar.native([payload], time_ns)


_BY_ENCODING: dict[str, type[Decoder]] = {
    "struct": RecordDecoder,
    "json": MessageDecoder,
    "protobuf": ProtobufDecoder,
    "cdr": RosDecoder,
    "ros1": RosDecoder,
}


def decoder_of(channel: Channel) -> Decoder:
    """For a channel whose samples stand alone."""
    if channel.encoding == "raw":
        if channel.metadata.get("packets") in ("velodyne", "ouster"):
            return PacketDecoder(channel)
        if channel.metadata.get("protocol") in ("ubx", "nmea", "rtcm"):
            return GnssDecoder(channel)
    return _BY_ENCODING.get(channel.encoding, Decoder)(channel)


def _payloads(batch: Batch) -> Iterator[memoryview]:
    return (batch.data[at : at + size] for at, size in batch.rows[:, [OFFSET, SIZE]].tolist())


def _refuse(cause: str, payload: memoryview) -> NoReturn:
    raise DecodeError(cause)


def _read_json(payload: memoryview) -> Any:
    try:
        return json.loads(bytes(payload))
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"the payload is no JSON: {error!s:.200}") from None


def _json_values(message: Any) -> dict[str, Any]:
    values = {}
    pending = [("", message if isinstance(message, dict) else {"value": message})]
    for prefix, members in pending:
        if len(prefix) > MAX_JSON_PATH:
            raise DecodeError(f"a JSON object's path is longer than {MAX_JSON_PATH} characters")
        for name, value in members.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{name}.", value))
            else:
                values[prefix + name] = value
    return values
