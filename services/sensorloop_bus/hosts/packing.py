"""A link's responses: gathered and compressed on one side, and unpacked on the other."""

import asyncio
from collections import deque
from typing import NamedTuple

import zstandard

from sensorloop.bus.payloads import Payloads, parsed, serialized
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import DamagedError
from sensorloop.rec.codec import decompressed
from sensorloop.sender import LARGE_BYTES
from sensorloop.v1.link_pb2 import RelayResponse
from sensorloop_bus.parcel import Parcel

Change = RelayResponse.Change

# A response takes no further request's batches once it has this much.
RESPONSE_BYTES = 2 << 20
# Less is not worth a frame of zstd.
LEAST_COMPRESSED_BYTES = 256


class Cargo(NamedTuple):
    parcel: Parcel
    compress: bool
    urgent: bool
    turn: int
    """Those of one turn of the event loop interleave by their times, and so stay together."""


async def next_response(queue: deque[Change | Cargo]) -> tuple[bytes, int]:
    """Takes changes and then batches off the `queue`. Gives their bytes, and what they cost."""
    response, size = RelayResponse(), 0
    while queue and isinstance(change := queue[0], Change) and size < RESPONSE_BYTES:
        response.changes.append(change)
        size += change.ByteSize()
        queue.popleft()
    load: list[Cargo] = []
    while queue and isinstance(cargo := queue[0], Cargo):
        most = MAX_PAYLOAD_BYTES if load and cargo.turn == load[-1].turn else RESPONSE_BYTES
        if size and size + cargo.parcel.cost > most:
            break
        load.append(cargo)
        size += cargo.parcel.cost
        queue.popleft()
    if size >= LARGE_BYTES and any(cargo.compress for cargo in load):
        return await asyncio.to_thread(_packed, response, load), size
    return _packed(response, load), size


async def unpacked(data: bytes) -> tuple[RelayResponse, Payloads]:
    response, payloads = parsed(RelayResponse, data)
    if sum(sum(response.batches[index].size) for index in response.compressed) >= LARGE_BYTES:
        return response, await asyncio.to_thread(_decompressed, response, payloads)
    return response, _decompressed(response, payloads) if response.compressed else payloads


def _packed(response: RelayResponse, load: list[Cargo]) -> bytes:
    payloads = {}
    for index, (parcel, compress, urgent, _) in enumerate(load):
        message = response.batches.add()
        message.CopyFrom(parcel.message)
        # They were held until they were due, and the other host has another monotonic clock.
        message.ClearField("due_ns")
        response.urgent |= urgent
        compress &= parcel.size >= LEAST_COMPRESSED_BYTES
        if not (parcel.slot or compress):
            continue
        payload = (
            parcel.slot.view(parcel.start, parcel.size)
            if parcel.slot
            else memoryview(message.payload)
        )
        if compress and len(frame := zstandard.compress(payload, 1)) < parcel.size:
            payload = memoryview(frame)
            response.compressed.append(index)
        message.ClearField("data")
        payloads[index] = payload
    return serialized(response, payloads)


def _decompressed(response: RelayResponse, payloads: Payloads) -> Payloads:
    plain = dict(payloads)
    try:
        for index in response.compressed:
            frame = payloads.get(index) or response.batches[index].payload
            plain[index] = decompressed(frame, MAX_PAYLOAD_BYTES)
    except ValueError as error:
        raise DamagedError(f"a payload cannot be decompressed: {error}") from None
    return plain
