"""Streaming calls that take one channel's samples inline, and answer with what is made of them."""

import time
from collections.abc import AsyncIterator
from typing import Any, Protocol

from sensorloop.bus import wire
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.sample import Sample, Unpacker
from sensorloop.v1 import channel_pb2
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_runtime.transform import derived_flags


class Request(Protocol):
    @property
    def channel(self) -> channel_pb2.Channel: ...

    @property
    def batch(self) -> SampleBatch: ...

    def HasField(self, name: Any, /) -> bool: ...


def declared_channel(first: Request) -> Channel:
    if not first.HasField("channel"):
        raise InvalidError("the first request has to set channel")
    return Channel.from_proto(first.channel)


async def inline_samples(
    channel: Channel, first: Request, others: AsyncIterator[Request]
) -> AsyncIterator[Sample]:
    unpacker, counter = Unpacker(), 0
    request: Request | None = first
    while request:
        data = memoryview(request.batch.payload)
        wire.complete(request.batch, channel, len(data), counter, time.time_ns())
        batch = wire.to_batch(request.batch, channel, data)
        for sample in unpacker.samples(batch) if len(batch.rows) else ():
            yield sample
            counter += 1
        request = await anext(others, None)


def fill_derived(batch: SampleBatch, source: Sample, payload: bytes, flags: int = 0) -> None:
    """In place, as a message that is put into another is copied with its payload."""
    batch.time_ns.append(source.time_ns)
    batch.sequence.append(source.sequence)
    batch.publish_ns.append(time.time_ns())
    batch.exposure_ns.append(source.exposure_ns)
    batch.flags.append(derived_flags(source, flags))
    batch.missed.append(source.missed)
    batch.size.append(len(payload))
    batch.payload = payload
