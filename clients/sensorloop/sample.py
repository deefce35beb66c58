"""Samples, as subscribers and readers get them."""

import enum
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sensorloop.batch import ARRIVAL, Batch
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.media.decode import Decoder
from sensorloop.media.video import VideoTrack


class Flag(enum.IntFlag):
    """What `Sample.flags` can hold."""

    KEYFRAME = 1
    INVALID = 2
    INJECTED = 4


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

        Where nothing has to be decoded this is a read-only view of the payload.
        """
        return self.decoder.array(self.payload)

    def __repr__(self) -> str:
        return (
            f"Sample({self.channel!r}, sequence={self.sequence}, time_ns={self.time_ns}, "
            f"{len(self.payload)} bytes)"
        )


class Unpacker:
    """Turns batches into samples. It has to see each video channel's packets in order."""

    def __init__(self) -> None:
        self._decoders: dict[str, Decoder] = {}

    def samples(self, batch: Batch) -> list[Sample]:
        channel, data = batch.channel, batch.data
        decoder = self._decoders.get(channel.name)
        if decoder is None or decoder.channel is not channel:
            decoder = (VideoTrack if channel.encoding in VIDEO else Decoder)(channel)
            self._decoders[channel.name] = decoder
        *columns, flags, missed, due, sizes, offsets = batch.rows[:, :ARRIVAL].T.tolist()
        payloads = [data[at : at + size] for at, size in zip(offsets, sizes, strict=True)]
        decoders: Iterable[Decoder] = repeat(decoder)
        if isinstance(decoder, VideoTrack):
            keyframes = (bool(bits & Flag.KEYFRAME) for bits in flags)
            decoders = map(decoder.append, payloads, keyframes, map(bool, missed))
        rows = zip(repeat(channel.name), *columns, flags, missed, due, payloads, decoders)
        # A third of the cost of calling Sample(...), which bounds the rate of small samples.
        return list(map(tuple.__new__, repeat(Sample), rows))  # type: ignore[arg-type]

    def merged(self, batches: Sequence[Batch], order: NDArray[Any] | None) -> list[Sample]:
        """The samples of several batches, in `order` if there is one."""
        samples: list[Sample] = []
        for batch in batches:
            samples += self.samples(batch)
        return samples if order is None else [samples[index] for index in order.tolist()]
