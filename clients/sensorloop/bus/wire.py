"""What the SDK and the bus agree on: limits, batches as protobuf, and frames on a Unix socket."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue

from sensorloop import batch as column
from sensorloop.batch import Batch, new_rows
from sensorloop.bus.payloads import NO_PAYLOADS, Payloads, serialized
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

_COLUMN_INDICES = {
    SampleBatch.DESCRIPTOR.fields_by_name[name].number: index
    for index, name in enumerate(COLUMN_NAMES)
}
_COLUMN_TAGS = [bytes([number << 3 | 2]) for number in _COLUMN_INDICES]
_BUFFER_BYTES = 256 << 10


class Position(NamedTuple):
    """A place in one publisher's samples."""

    epoch: int
    counter: int


def fill(message: SampleBatch, batch: Batch) -> None:
    """Writes a batch's columns, and not its payloads, into `message`."""
    if len(batch.rows) == 1:
        for index, value in enumerate(batch.rows.tolist()[0][: column.OFFSET]):
            if value or index <= column.PUBLISH:
                getattr(message, COLUMN_NAMES[index]).append(value)
        return
    for index, values in enumerate(batch.rows.T[: column.OFFSET]):
        if index <= column.PUBLISH or values.any():
            # On the wire a packed column is a bytes field, which spares converting each number.
            field = BytesValue(value=values.tobytes()).SerializeToString()
            message.MergeFromString(_COLUMN_TAGS[index] + field[1:])


def to_batch(message: SampleBatch, channel: Channel, data: memoryview) -> Batch:
    """The batch in a message that has passed `complete`."""
    count = len(message.time_ns)
    if count == 1:
        row = [0] * column.COLUMNS
        for field, values in message.ListFields():
            if (index := _COLUMN_INDICES.get(field.number)) is not None:
                row[index] = values[0]
        return Batch(channel, np.array([row], np.int64), data)
    rows = new_rows(count)
    for index, name in enumerate(COLUMN_NAMES):
        if values := getattr(message, name):
            rows[:, index] = values
    return Batch.packed(channel, rows, data)


def complete(message: SampleBatch, channel: Channel, size: int, counter: int, now_ns: int) -> None:
    """Checks a batch from outside with `size` bytes of payload, and fills in absent columns."""
    count = len(message.time_ns)
    if count > MAX_BATCH_SAMPLES:
        raise LimitError(
            f"{channel.name}: {count} samples a batch; the limit is {MAX_BATCH_SAMPLES}"
        )
    columns = {f.name: values for f, values in message.ListFields() if f.number in _COLUMN_INDICES}
    for name, values in columns.items():
        if len(values) != count:
            raise InvalidError(
                f"{channel.name}: {count} times, but {len(values)} entries in {name}"
            )
    if count and "size" not in columns:
        message.size.extend([size // count] * count)
    sizes = message.size[:]
    for distinct in set(sizes):
        channel.check_size(distinct)
    if (total := sum(sizes)) != size:
        raise InvalidError(f"{channel.name}: {size} bytes of payload, but the sizes add to {total}")
    if "missed" in columns and min(message.missed) < 0:
        raise InvalidError(f"{channel.name}: missed cannot be negative")
    if "sequence" not in columns:
        message.sequence.extend(range(counter, counter + count))
    if "publish_ns" not in columns:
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


def frame(message: Message, payloads: Payloads = NO_PAYLOADS) -> bytes:
    body = serialized(message, payloads)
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
