"""What the SDK and the bus agree on: limits, batches as protobuf, and frames on a Unix socket."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message

from sensorloop import batch as column
from sensorloop.batch import Batch, new_rows
from sensorloop.channel import Channel
from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import InvalidError, LimitError
from sensorloop.v1.sample_pb2 import SampleBatch

T = TypeVar("T")

MAX_MESSAGE_BYTES = MAX_PAYLOAD_BYTES + (16 << 20)
MAX_BATCH_SAMPLES = 1 << 16
# How far one publisher may run ahead of the bus's acknowledgements.
WINDOW_BYTES = 16 << 20
DEFAULT_QUEUE_BYTES = 128 << 20
MAX_QUEUE_BYTES = 1 << 30

# SampleBatch's columns, in the order of Batch.rows.
COLUMN_NAMES = (
    "sequence", "time_ns", "publish_ns", "exposure_ns", "flags", "missed", "due_ns", "size",
)  # fmt: skip
LENGTH = struct.Struct("<I")
# On a lease's socket: n releases slot n, and -n releases every slot from n on, for good.
RELEASE = struct.Struct("<q")

_BUFFER_BYTES = 256 << 10


def fill(message: SampleBatch, batch: Batch) -> None:
    """Writes a batch's columns, and not its payloads, into `message`."""
    columns = batch.rows[:, : column.OFFSET].T.tolist()
    for index, values in enumerate(columns):
        if index <= column.PUBLISH or any(values):
            getattr(message, COLUMN_NAMES[index]).extend(values)


def to_batch(message: SampleBatch, channel: Channel, data: memoryview) -> Batch:
    """The batch in a message that has passed `complete`."""
    count = len(message.time_ns)
    rows = new_rows(count)
    for index, name in enumerate(COLUMN_NAMES):
        if values := getattr(message, name):
            rows[:, index] = values if count > 1 else values[0]
    return Batch.packed(channel, rows, data)


def complete(message: SampleBatch, channel: Channel, size: int, counter: int, now_ns: int) -> None:
    """Checks a batch from outside with `size` bytes of payload, and fills in absent columns."""
    count = len(message.time_ns)
    if count > MAX_BATCH_SAMPLES:
        raise LimitError(
            f"{channel.name}: {count} samples a batch; the limit is {MAX_BATCH_SAMPLES}"
        )
    for name in COLUMN_NAMES:
        if (length := len(getattr(message, name))) not in (0, count):
            raise InvalidError(f"{channel.name}: {count} times, but {length} entries in {name}")
    if count and not message.size:
        message.size.extend([size // count] * count)
    sizes = message.size[:]
    for distinct in set(sizes):
        channel.check_size(distinct)
    if sum(sizes) != size:
        raise InvalidError(
            f"{channel.name}: {size} bytes of payload, but sizes add to {sum(sizes)}"
        )
    if message.missed and np.min(message.missed) < 0:
        raise InvalidError(f"{channel.name}: missed cannot be negative")
    if not message.sequence:
        message.sequence.extend(range(counter, counter + count))
    if not message.publish_ns:
        message.publish_ns.extend([now_ns] * count)


def in_messages(items: Iterable[T], cost: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of `items`, each of which fits one message."""
    run: list[T] = []
    total = 0
    for item in items:
        size = cost(item)
        if run and total + size > MAX_PAYLOAD_BYTES:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return LENGTH.pack(len(body)) + body


class Frames:
    """Finds the length-prefixed messages in a stream of bytes that is read into `space()`."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0
        self._needed = LENGTH.size

    def space(self) -> memoryview:
        held = self._end - self._start
        if self._start + self._needed > len(self._buffer) or not held:
            rest = self._buffer[self._start : self._end]
            if self._needed > len(self._buffer) or len(self._buffer) > WINDOW_BYTES:
                self._buffer = memoryview(bytearray(max(self._needed, _BUFFER_BYTES)))
            self._buffer[:held] = rest
            self._start, self._end = 0, held
        return self._buffer[self._end :]

    def filled(self, size: int) -> None:
        self._end += size

    def take(self) -> memoryview | None:
        """The next whole message, valid until `space` is called. Take all before calling that."""
        self._needed = LENGTH.size
        if self._end - self._start < LENGTH.size:
            return None
        (size,) = LENGTH.unpack_from(self._buffer, self._start)
        if size > MAX_MESSAGE_BYTES:
            raise LimitError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        self._needed += size
        if self._end - self._start < self._needed:
            return None
        self._start += self._needed
        return self._buffer[self._start - size : self._start]
