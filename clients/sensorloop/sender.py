"""Sending samples, the same way to the bus and to a file."""

import struct
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensorloop import batch as column
from sensorloop.batch import COLUMNS, ROW, Batch, Ints, new_rows
from sensorloop.channel import Channel
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.payload import Payload, as_bytes, as_column, as_table, view_of

# A payload of this size travels by itself, and is not copied into a batch first.
LARGE_BYTES = 64 << 10
# Where a batch of small samples is cut, in payload bytes and in samples.
BATCH_BYTES = 512 << 10
BATCH_SAMPLES = 4096
# What a sample counts for beside its payload, wherever a queue is bounded in bytes.
ROW_BYTES = BATCH_BYTES // BATCH_SAMPLES
MAX_DUE_AHEAD_SECONDS = 60


class Sink(ABC):
    """Where the senders of one connection or file put their samples.

    `lock` guards the sink and all its senders. Samples wait in their senders until `dispatch`
    emits those of all senders together, which keeps the order across channels.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: list[Sender] = []
        # Kept here, so that nothing is lost when Ctrl-C cuts a dispatch short.
        self._group: list[tuple[Sender, Batch]] = []
        self.eager = True
        """Whether a small sample leaves at once. A sink that clears it must dispatch later."""

    def dispatch(self, batches: Sequence[tuple["Sender", Batch]] = ()) -> None:
        """Emits what is waiting, and `batches` after it. Called with the lock held."""
        for sender in self.waiting:
            sender.hand_over(self._group)
        self.waiting.clear()
        self._group += batches
        self.emit(self._group)

    def put(self, batches: Sequence[tuple["Sender", Batch]], numbered: bool = True) -> None:
        """Sends packed batches together, all or none. Unless `numbered`, numbers their samples."""
        with self.lock:
            for sender, _ in batches:
                if sender.credit <= 0:
                    sender.wait_for_credit()
            for sender, batch in batches:
                sender.account(batch, numbered)
            self.dispatch(batches)

    @abstractmethod
    def emit(self, group: list[tuple["Sender", Batch]]) -> None:
        """Takes the packed batches out of `group`, under the lock. Their data may change later."""


class Sender(ABC):
    """Sends the samples of one channel. Any thread may call it.

    A call that raises has sent nothing, except that `send_many` keeps what it sent before a wait
    ran out. The caller's buffer is free for reuse as soon as a call returns.
    """

    def __init__(self, channel: Channel, sink: Sink, credit: int) -> None:
        self.channel = channel
        self.credit = credit
        """How many more bytes may be sent before `wait_for_credit` is asked."""
        self.error: Error | None = None
        self._sink = sink
        self._sequence = 0
        self._rows = bytearray()
        self._data = bytearray()
        self._checked_size = -1

    def send(
        self,
        payload: Payload,
        time_ns: int,
        *,
        sequence: int | None = None,
        exposure_ns: int = 0,
        flags: int = 0,
        missed: int = 0,
        due_ns: int = 0,
    ) -> None:
        """Sends one sample that was measured at `time_ns` on the channel's clock.

        `sequence` is by default one more than the last. `missed` counts samples lost upstream
        just before this one. `due_ns`, a `time.monotonic_ns()`, is when subscribers are to get it.
        """
        data = payload if type(payload) is bytes else as_bytes(self.channel, payload)
        size = len(data)
        if size != self._checked_size:
            self.channel.check_size(size)
            self._checked_size = size
        if missed or type(due_ns) is not int or due_ns:
            self._check_range(missed, due_ns)
        if size >= LARGE_BYTES:
            rows = self._row(size, time_ns, sequence, exposure_ns, flags, missed, due_ns)
            self._put(rows, self.stage(memoryview(data)), sequence is not None)
            return
        sink = self._sink
        with sink.lock:
            if self.credit <= 0:
                self.wait_for_credit()
            if sequence is None:
                sequence = self._sequence
            offset = len(self._data)
            try:
                row = ROW.pack(
                    sequence, time_ns, time.time_ns(), exposure_ns, flags, missed, due_ns, size,
                    offset,
                )  # fmt: skip
            except (struct.error, TypeError):
                raise self._not_integers(time_ns, sequence, exposure_ns, flags, due_ns) from None
            if not self._rows:
                sink.waiting.append(self)
            self._rows += row
            self._data += data
            self._sequence = sequence + 1
            self.credit -= size + ROW_BYTES
            if sink.eager or offset + len(self._rows) >= BATCH_BYTES:
                sink.dispatch()

    def send_many(
        self,
        payloads: NDArray[Any] | Sequence[Payload],
        times_ns: ArrayLike,
        *,
        sequences: ArrayLike | None = None,
        exposure_ns: ArrayLike = 0,
        flags: ArrayLike = 0,
        due_ns: ArrayLike = 0,
    ) -> None:
        """Sends a sample for each row of an array, or for each item of a sequence.

        `times_ns` and `sequences` have an integer for each sample; the others that, or one for all.
        """
        sizes, data = as_table(self.channel, payloads)
        rows = new_rows(len(sizes))
        rows[:, column.SIZE] = sizes
        rows[:, column.TIME] = as_column(self.channel, "times_ns", times_ns, len(rows))
        if sequences is not None:
            rows[:, column.SEQUENCE] = as_column(self.channel, "sequences", sequences, len(rows))
        for index, name, values in (
            (column.EXPOSURE, "exposure_ns", exposure_ns),
            (column.FLAGS, "flags", flags),
            (column.DUE, "due_ns", due_ns),
        ):
            rows[:, index] = as_column(self.channel, name, values, len(rows), or_one=True)
        self._check_range(0, int(rows[:, column.DUE].max(initial=0)))
        rows[:, column.PUBLISH] = time.time_ns()
        batch = Batch.packed(self.channel, rows, data)
        for piece in [batch] if 0 < cost(batch) <= 2 * BATCH_BYTES else split(batch):
            self._put(piece.rows, self.stage(piece.data), sequences is not None)

    @contextmanager
    def lend(
        self,
        time_ns: int,
        *,
        size: int | None = None,
        sequence: int | None = None,
        exposure_ns: int = 0,
        flags: int = 0,
        due_ns: int = 0,
    ) -> Iterator[NDArray[Any]]:
        """Lends a buffer to fill, and sends it without a copy when the block ends normally.

        It is a frame for a plain picture, and else `size` bytes, as records on a struct channel.
        It starts with arbitrary content, and must not be written after the block.
        """
        if size is None and not self.channel.sample_bytes:
            raise InvalidError(f"{self.channel.name}: payloads vary in size, so lend needs size=")
        size = self.channel.sample_bytes if size is None else size
        self.channel.check_size(size)
        self._check_range(0, due_ns)
        rows = self._row(size, time_ns, sequence, exposure_ns, flags, 0, due_ns)
        buffer = self.allocate(size)
        array = view_of(self.channel, buffer)
        yield array
        array.flags.writeable = False
        rows[0, column.PUBLISH] = time.time_ns()
        self._put(rows, buffer, sequence is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuses further samples."""
        with self._sink.lock:
            self.fail(InvalidError(f"{self.channel.name}: the sender is closed"))

    # What follows is between a sender and its sink.

    def allocate(self, size: int) -> memoryview:
        """A writable buffer that the sink can take as it is."""
        return memoryview(bytearray(size))

    def stage(self, data: memoryview) -> memoryview:
        """`data` in a form that the sink can take. Called without the lock."""
        return data

    @abstractmethod
    def wait_for_credit(self) -> None:
        """Returns when a sample may be sent, or raises. Called with the lock held."""

    def fail(self, error: Error) -> None:
        """Makes every later send raise. Called with the lock held."""
        self.error = self.error or error
        self.credit = 0

    def hand_over(self, group: list[tuple["Sender", Batch]]) -> None:
        if self._rows:
            rows = np.frombuffer(self._rows, np.int64).reshape(-1, COLUMNS)
            item = self, Batch(self.channel, rows, memoryview(self._data))
            self._rows, self._data = bytearray(), bytearray()
            group.append(item)

    def account(self, batch: Batch, numbered: bool) -> None:
        count = len(batch.rows)
        if not numbered:
            batch.rows[:, column.SEQUENCE] = np.arange(self._sequence, self._sequence + count)
        self._sequence = batch.rows.item(count - 1, column.SEQUENCE) + 1
        self.credit -= cost(batch)

    def _put(self, rows: Ints, data: memoryview, numbered: bool) -> None:
        self._sink.put([(self, Batch(self.channel, rows, data))], numbered)

    def _row(
        self,
        size: int,
        time_ns: int,
        sequence: int | None,
        exposure_ns: int,
        flags: int,
        missed: int,
        due_ns: int,
    ) -> Ints:
        fields = (sequence or 0, time_ns, time.time_ns(), exposure_ns, flags, missed, due_ns)
        try:
            return np.ndarray((1, COLUMNS), np.int64, bytearray(ROW.pack(*fields, size, 0)))
        except (struct.error, TypeError):
            raise self._not_integers(time_ns, sequence, exposure_ns, flags, due_ns) from None

    def _check_range(self, missed: int, due_ns: int) -> None:
        if not (isinstance(missed, int | np.integer) and missed >= 0):
            raise InvalidError(f"{self.channel.name}: missed is a count, not {missed!r}")
        if isinstance(due_ns, int | np.integer):
            check_due(self.channel, due_ns)

    def _not_integers(self, *values: object) -> InvalidError:
        given = ", ".join(
            f"{name}={value!r}"
            for name, value in zip(
                ("time_ns", "sequence", "exposure_ns", "flags", "due_ns"), values, strict=True
            )
        )
        return InvalidError(f"{self.channel.name}: these must be 64-bit integers: {given}")


def check_due(channel: Channel, due_ns: int) -> None:
    if (seconds := (due_ns - time.monotonic_ns()) / 1e9) > MAX_DUE_AHEAD_SECONDS:
        raise LimitError(
            f"{channel.name}: due_ns is {seconds:.0f} s ahead of the monotonic clock; "
            f"the limit is {MAX_DUE_AHEAD_SECONDS} s"
        )


def cost(batch: Batch) -> int:
    """What a packed batch counts for in a queue."""
    return len(batch.data) + ROW_BYTES * len(batch.rows)


def split(batch: Batch) -> Iterator[Batch]:
    """Packed batches of a handy size, with rows of their own. None is empty."""
    ends = np.cumsum(batch.rows[:, column.SIZE] + ROW_BYTES)
    start = 0
    while start < len(ends):
        limit = (ends[start - 1] if start else 0) + 2 * BATCH_BYTES
        stop = max(start + 1, int(np.searchsorted(ends, limit, side="right")))
        piece = batch.take(slice(start, stop))
        yield Batch.packed(batch.channel, piece.rows.copy("K"), piece.payloads())
        start = stop
