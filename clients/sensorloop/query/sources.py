"""A channel's batches as the fields that an expression asks for."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sensorloop.batch import OFFSET, SIZE, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.media.decode import Decoder
from sensorloop.messages.decoder import (
    GnssDecoder,
    MessageDecoder,
    ProtobufDecoder,
    RecordDecoder,
    RosDecoder,
    decoder_of,
)
from sensorloop.query.fields import Array, Field, Lists, Single, Taken, unknown
from sensorloop.query.messages import Objects, Protobuf, Ros, Sightings
from sensorloop.query.syntax import Path

if TYPE_CHECKING:
    from sensorloop.formats.osi_world import WorldStream

_WITH_OBJECTS = ("osi3.GroundTruth", "osi3.SensorView", "osi3.SensorData")


class Source(NamedTuple):
    """What has samples of its own, and so holds a value: a channel, or one signal on it."""

    channel: str
    signal: str = ""


class Piece(NamedTuple):
    """The samples that a source has in a batch."""

    field: Field
    samples: Ints | slice


class ChannelReader:
    """Takes one channel's batches in their order."""

    def __init__(self, channel: Channel, paths: Collection[Path], sightings: Sightings) -> None:
        self._sightings = sightings
        self._decoder = decoder_of(channel)
        self._worlds: WorldStream | None = None
        self._run: str | None = None
        self.remembers = False
        """Whether a sample may rely on any before it, as OSI's do on a host that is named once."""
        self.sources = {path: Source(channel.name, self._signal(path)) for path in paths}

    def _signal(self, path: Path) -> str:
        """MESSAGE.SIGNAL, if the path leads to something that only some samples have."""
        decoder, (message, signal, *_) = self._decoder, (*path.names, "", "")
        if isinstance(decoder, GnssDecoder) and message:
            return f"{message}.{signal}"
        if not (message and isinstance(decoder, RecordDecoder) and decoder.database):
            return ""
        members, messages = np.dtype(decoder.channel.dtype).names or (), decoder.database.names()
        if message in members:
            return ""
        if message not in messages:
            raise unknown(path.channel, "message or field", message, [*members, *messages])
        signals = [name.partition(".")[2] for name in messages[message]]
        if signal not in signals:
            raise unknown(f"{path.channel}.{message}", "signal", signal or "named", signals)
        return f"{message}.{signal}"

    def read(self, batch: Batch) -> Iterator[tuple[Source, Piece]]:
        name = batch.channel.name
        if batch.channel is not self._decoder.channel:
            self._decoder = decoder_of(batch.channel)
        signals = {source.signal for source in self.sources.values()}
        if "" in signals:
            yield Source(name), Piece(self._whole(batch), slice(None))
        if signals := signals - {""}:
            for signal, piece in self._signals(batch, signals).items():
                yield Source(name, signal), piece

    def _signals(self, batch: Batch, signals: set[str]) -> dict[str, Piece]:
        name, nothing = batch.channel.name, np.zeros(0, np.int64)
        found = {s: Piece(Array(f"{name}.{s}", np.zeros(0, bool)), nothing) for s in signals}
        loose = isinstance(self._decoder, GnssDecoder)
        wanted = (lambda _: True) if loose else signals.__contains__
        for table in self._decoder.tables(batch, wanted) if len(batch.rows) else ():
            for signal in signals if loose else ():
                self._sightings.ask(name, signal, table.columns)
            for signal in signals & table.columns.keys():
                values, samples = table.columns[signal], table.samples
                if np.ma.is_masked(values):
                    samples, values = samples[~np.ma.getmask(values)], np.ma.compressed(values)
                found[signal] = Piece(Array(f"{name}.{signal}", np.asarray(values)), samples)
        return found

    def _whole(self, batch: Batch) -> Field:
        decoder, channel, size = self._decoder, batch.channel, len(batch.rows)
        if channel.dtype is not None:
            records = Array(channel.name, np.frombuffer(batch.payloads(), channel.dtype))
            sizes = batch.rows[:, SIZE]
            if (sizes == channel.dtype.itemsize).all():
                return Single(np.ones(size, np.int64), records)
            return Lists(sizes // channel.dtype.itemsize, records)
        if not any(path.names for path in self.sources) and channel.encoding != "json":
            return Field(channel.name, size)
        if isinstance(decoder, RosDecoder):
            return Ros(channel.name, batch, decoder.codec.type, self._sightings)
        if isinstance(decoder, ProtobufDecoder):
            return self._protobuf(decoder, batch)
        if isinstance(decoder, MessageDecoder) and not isinstance(decoder, GnssDecoder):
            values = [m if type(m) is dict else {"value": m} for m in _messages(decoder, batch)]
            return Objects(channel.name, values, self._sightings)
        return Field(f"{channel.name} ({channel.encoding})", size)

    def _protobuf(self, decoder: ProtobufDecoder, batch: Batch) -> Field:
        name, size = batch.channel.name, len(batch.rows)
        descriptor = decoder.message(memoryview(b"")).DESCRIPTOR
        message = Protobuf(name, size, descriptor, lambda: _messages(decoder, batch))
        if descriptor.full_name not in _WITH_OBJECTS:
            return message
        from sensorloop.formats.osi_messages import COMPLETE, RUN, type_named
        from sensorloop.formats.osi_world import WorldStream
        from sensorloop.query.osi import with_objects

        metadata = batch.channel.metadata
        if not self._worlds or self._run != metadata.get(RUN):
            self._worlds, self._run = WorldStream(), metadata.get(RUN)
        complete = descriptor.name == "SensorData" or COMPLETE.items() <= metadata.items()
        self.remembers = not complete
        payloads = cache(lambda: list(map(bytes, payloads_of(batch))))
        return with_objects(message, type_named(descriptor.full_name), payloads, self._worlds)


def payloads_of(batch: Batch) -> list[memoryview]:
    return [batch.data[at : at + size] for at, size in batch.rows[:, [OFFSET, SIZE]].tolist()]


def _messages(decoder: Decoder, batch: Batch) -> list[Any]:
    return list(map(decoder.message, payloads_of(batch)))


def last_of(field: Field) -> Field:
    return Taken(field, np.array([field.size - 1]))
