"""Messages with `batches`, to bytes and back, with their large payloads kept outside of protobuf.

The bytes are plain protobuf. Its library copies a payload into a message, twice on the way out, and
again at each look; here one is copied once on the way out, and not at all on the way in.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from sensorloop.sender import LARGE_BYTES
from sensorloop.v1.sample_pb2 import SampleBatch

M = TypeVar("M", bound=Message)

Payloads = Mapping[int, memoryview]
"""By the index of their batch."""
NO_PAYLOADS: Payloads = {}

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# `batches` is field 2 of every message that has it.
_BATCH = 2 << 3 | _DELIMITED
_PAYLOAD = SampleBatch.PAYLOAD_FIELD_NUMBER << 3 | _DELIMITED
# A message with more fields for its size has no payloads that are worth the search.
_BYTES_A_FIELD = 2048


def serialized(message: Any, payloads: Payloads = NO_PAYLOADS) -> bytes:
    """With `payloads`, it takes the batches out of `message`."""
    if not payloads:
        whole: bytes = message.SerializeToString()
        return whole
    pieces: list[bytes | memoryview] = []
    for index, batch in enumerate(message.batches):
        columns, payload = batch.SerializeToString(), payloads.get(index, b"")
        columns += _head(_PAYLOAD, len(payload)) if index in payloads else b""
        pieces += _head(_BATCH, len(columns) + len(payload)), columns, payload
    message.ClearField("batches")
    return b"".join([message.SerializeToString(), *pieces])


def parsed(kind: type[M], data: bytes) -> tuple[M, Payloads]:
    """The message, and as views of `data` the payloads that it was spared."""
    if len(data) < LARGE_BYTES:
        return kind.FromString(data), NO_PAYLOADS
    pieces: list[bytes | memoryview] = []
    payloads, index = {}, 0
    try:
        for tag, field, value in _fields(memoryview(data)):
            inner = list(_fields(value)) if tag == _BATCH and len(value) >= LARGE_BYTES else []
            # Encoders write fields in the order of their numbers, and so as a rule this one last.
            if inner and inner[-1][0] == _PAYLOAD and len(inner[-1][2]) >= LARGE_BYTES:
                _, last, payloads[index] = inner[-1]
                columns = bytes(value[: -len(last)]) + _head(_PAYLOAD, 0)
                pieces += _head(_BATCH, len(columns)), columns
            else:
                pieces.append(field)
            index += tag == _BATCH
    except (LookupError, DecodeError):
        return kind.FromString(data), NO_PAYLOADS
    return kind.FromString(b"".join(pieces) if payloads else data), payloads


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each one's tag, all its bytes, and its value. Raises where protobuf had better do it."""
    end = 0
    for _ in range(len(data) // _BYTES_A_FIELD):
        if (start := end) == len(data):
            return
        tag, at = _varint(data, start)
        if tag & 7 == _VARINT:
            _, end = _varint(data, at)
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            end = at + size
        else:
            end = at + _FIXED_BYTES[tag & 7]
        if end > len(data):
            break
        yield tag, data[start:end], data[at:end]
    raise DecodeError


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError


def _head(tag: int, size: int) -> bytes:
    head = [tag]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])
