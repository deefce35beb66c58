"""Samples, as subscribers and readers get them."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, repeat
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import ARRIVAL, FLAGS, MISSED, OFFSET, SEQUENCE, SIZE, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.media.decode import Decoder
from sensorloop.media.video import VideoTrack
from sensorloop.messages.decoder import decoder_of
from sensorloop.messages.native import holds_video
from sensorloop.messages.video import MessageTrack


class Flag(enum.IntFlag):
    """What `Sample.flags` can hold."""

    KEYFRAME = 1
    INVALID = 2
    INJECTED = 4


_KEYFRAME = int(Flag.KEYFRAME)
_CACHED_SLICES = 8192


class Sample(NamedTuple):
    """One measurement. Its payload stays intact for as long as anything refers to it."""

    channel: str
    sequence: int
    time_ns: int
    """When the sensor measured, on the channel's clock."""
    publish_ns: int
    """When it was published, since 1970 on the publisher's host."""
    exposure_ns: int
    flags: int
    missed: int
    """How many samples of this channel were lost just before this one."""
    due_ns: int
    """When it was to be handed over, as `time.monotonic_ns()`; 0 for at once."""
    payload: memoryview
    decoder: Decoder

    @property
    def info(self) -> Channel:
        """The description of its channel."""
        return self.decoder.channel

    def array(self) -> NDArray[Any]:
        """The decoded picture (colour is BGR), the records of a struct, or else the bytes.

        That goes for what a ROS message or a lidar's packet holds too. Where nothing has to be
        decoded this is a read-only view of the payload.
        """
        decoder, payload = self.decoder, self.payload
        if native := decoder.native(payload, self.time_ns):
            decoder, payload = native
        return decoder.array(payload)

    def message(self) -> Any:
        """A protobuf, ROS, JSON, UBX or NMEA payload, decoded by its channel's schema."""
        return self.decoder.message(self.payload)

    def values(self) -> dict[str, Any]:
        """A struct's members, a message's fields by their paths, or a CAN frame's signals."""
        return self.decoder.values(self.payload)

    def native(self) -> "Sample":
        """As one of our own channels would hold it: a ROS image as bgr8, packets as points."""
        if native := self.decoder.native(self.payload, self.time_ns):
            return self._replace(decoder=native.decoder, payload=native.payload)
        return self

    def __repr__(self) -> str:
        return (
            f"Sample({self.channel!r}, sequence={self.sequence}, time_ns={self.time_ns}, "
            f"{len(self.payload)} bytes)"
        )


class Unpacker:
    """Turns batches into samples. Those of a video channel have to be taken in order, and all."""

    def __init__(self) -> None:
        self._decoders: dict[str, Decoder] = {}

    def samples(self, batch: Batch) -> Iterator[Sample]:
        """Each sample is made when it is asked for, by iterators that never enter the interpreter.

        Making them all at once costs three times as much, most of it in the garbage collector.
        """
        channel, rows, data = batch
        decoder = self._decoders.get(channel.name)
        if decoder is None or decoder.channel is not channel:
            decoder = self._decoders[channel.name] = _follower_of(channel)
        if isinstance(decoder, MessageTrack):
            return (
                _sample(r, data, decoder, decoder.has_jumped(r[SEQUENCE])) for r in rows.tolist()
            )
        if len(rows) == 1 or isinstance(decoder, VideoTrack):
            return map(_sample, rows.tolist(), repeat(data), repeat(decoder))
        columns = rows.T[:ARRIVAL]
        constant = (columns == columns[:, :1]).all(axis=1).tolist()
        fields = [
            repeat(column.item(0)) if same else column.tolist()
            for column, same in zip(columns[:SIZE], constant, strict=False)
        ]
        payloads = map(getitem, repeat(data), _slices(columns[OFFSET], columns[SIZE]))
        values = zip(repeat(channel.name), *fields, payloads, repeat(decoder))
        return map(tuple.__new__, repeat(Sample), values)

    def merged(self, batches: Sequence[Batch], order: NDArray[Any] | None) -> Iterator[Sample]:
        """The samples of several batches, in an `order` that keeps each batch's own."""
        if len(batches) == 1:
            return self.samples(batches[0])
        sources = [self.samples(batch) for batch in batches]
        if order is None:
            return chain.from_iterable(sources)
        owners = np.repeat(np.arange(len(batches)), [len(batch.rows) for batch in batches])[order]
        return map(next, map(sources.__getitem__, owners.tolist()))


def _follower_of(channel: Channel) -> Decoder:
    if channel.encoding in VIDEO:
        return VideoTrack(channel)
    return MessageTrack(channel) if holds_video(channel) else decoder_of(channel)


def _sample(row: list[int], data: memoryview, decoder: Decoder, jumped: bool = False) -> Sample:
    payload = data[row[OFFSET] : row[OFFSET] + row[SIZE]]
    own = decoder.follow(payload, bool(row[FLAGS] & _KEYFRAME), jumped or row[MISSED] > 0)
    return tuple.__new__(Sample, (decoder.channel.name, *row[:SIZE], payload, own))


def _slices(offsets: Ints, sizes: Ints) -> Iterable[slice]:
    count, size = len(sizes), sizes.item(0)
    many = _CACHED_SLICES // 64 <= count <= _CACHED_SLICES
    if many and (sizes == size).all() and (offsets == np.arange(count) * size).all():
        return islice(_even_slices(size), count)
    return map(slice, offsets.tolist(), (offsets + sizes).tolist())


@lru_cache(maxsize=16)
def _even_slices(size: int) -> list[slice]:
    return [slice(n * size, (n + 1) * size) for n in range(_CACHED_SLICES)]
