"""Sending samples, the same way to the bus and to a file."""

import copy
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

# A row of which only TIME, PUBLISH and SIZE are not zero.
_plain_row = struct.Struct("=8x2q32xq16x").pack
_now_ns = time.time_ns
# Identity is the quickest test, and any other zero only takes the longer way.
_ZERO = 0
# Until a pending sample has its place in a batch, this column says that its sequence was given.
_NUMBERED = column.OFFSET


class Sink(ABC):
    """Where the senders of one connection or file put their samples.

    `lock` guards the sink and all its senders, except that a small sample is added without it.
    Samples wait in their senders until `dispatch` emits those of all senders together, which keeps
    the order across channels.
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
        self._collect()
        self._group += batches
        self.emit(self._group)

    def put(self, batches: Sequence[tuple["Sender", Batch]], numbered: bool = True) -> None:
        """Sends packed batches together, all or none. Unless `numbered`, numbers their samples."""
        with self.lock:
            for sender, _ in batches:
                if sender.credit <= 0:
                    sender.wait_for_credit()
            self._collect()
            for sender, batch in batches:
                sender.account(batch, numbered)
            self.dispatch(batches)

    @abstractmethod
    def emit(self, group: list[tuple["Sender", Batch]]) -> None:
        """Takes the packed batches out of `group`, under the lock. Their data may change later."""

    def _collect(self) -> None:
        for sender in self.waiting:
            sender.hand_over(self._group)
        self.waiting.clear()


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
        # Small samples that wait for a dispatch: a row, then its payload, and so on.
        self._pending: list[bytes] = []
        # How many more bytes may join them before the sink has to hear of it.
        self._room = 0
        self._announced = False
        # The last size that was found right, and small.
        self._small_size = -1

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
        if type(payload) is not bytes or (size := len(payload)) != self._small_size:
            data = payload if type(payload) is bytes else as_bytes(self.channel, payload)
            if (size := len(data)) != self._small_size:
                self.channel.check_size(size)
            if size >= LARGE_BYTES:
                rows = self._row(size, time_ns, sequence, exposure_ns, flags, missed, due_ns)
                self._put(rows, self.stage(memoryview(data)), sequence is not None)
                return
            payload, self._small_size = bytes(data), size
        if self.credit <= 0:
            with self._sink.lock:
                if self.credit <= 0:
                    self.wait_for_credit()
        if sequence is None and exposure_ns is flags is missed is due_ns is _ZERO:
            try:
                row = _plain_row(time_ns, _now_ns(), size)
            except (struct.error, TypeError):
                raise self._not_integers(time_ns, sequence, exposure_ns, flags, due_ns) from None
        else:
            row = self._packed(size, time_ns, sequence, exposure_ns, flags, missed, due_ns)
        # The lock would cost a third of the call. One step adds the sample, and `hand_over` takes
        # the room away before it takes the samples, so none is left behind unannounced.
        self._pending += row, payload
        self._room -= size + ROW_BYTES
        if self._room <= 0:
            self._announce(row)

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
            if values is not _ZERO:
                rows[:, index] = as_column(self.channel, name, values, len(rows), or_one=True)
        if due_ns is not _ZERO:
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
        self.credit = self._room = 0

    def hand_over(self, group: list[tuple["Sender", Batch]]) -> None:
        self._room, self._announced = 0, False
        if not (taken := self._pending[:]):
            return
        rows = np.frombuffer(bytearray().join(taken[::2]), np.int64).reshape(-1, COLUMNS)
        rows = np.asfortranarray(rows)
        _number(rows, self._sequence)
        batch = Batch.packed(self.channel, rows, memoryview(b"".join(taken[1::2])))
        count, sequence, price = len(taken), rows.item(-1, column.SEQUENCE) + 1, cost(batch)
        # No call comes between these, so an interrupt finds the samples in one place or the other.
        del self._pending[:count]
        self._sequence = sequence
        self.credit -= price
        group.append((self, batch))

    def account(self, batch: Batch, numbered: bool) -> None:
        count = len(batch.rows)
        if not numbered:
            batch.rows[:, column.SEQUENCE] = np.arange(self._sequence, self._sequence + count)
        self._sequence = batch.rows.item(count - 1, column.SEQUENCE) + 1
        self.credit -= cost(batch)

    def _announce(self, row: bytes) -> None:
        """Tells the sink of the pending samples, and has them dispatched if it is time."""
        sink = self._sink
        with sink.lock:
            if self.error:
                # It was closed during this very send, which fails unless its sample has gone out.
                for place in (n for n, item in enumerate(self._pending) if item is row):
                    del self._pending[place : place + 2]
                    raise copy.copy(self.error)
            if self.error or not self._pending:
                return
            full = self._announced and self._room <= 0
            if not self._announced:
                sink.waiting.append(self)
                self._announced, self._room = True, BATCH_BYTES
            if sink.eager or full:
                sink.dispatch()

    def _put(self, rows: Ints, data: memoryview, numbered: bool) -> None:
        self._sink.put([(self, Batch(self.channel, rows, data))], numbered)

    def _row(self, size: int, time_ns: int, sequence: int | None, *others: int) -> Ints:
        row = bytearray(self._packed(size, time_ns, sequence, *others))
        rows: Ints = np.ndarray((1, COLUMNS), np.int64, row)
        rows[0, _NUMBERED] = 0
        return rows

    def _packed(
        self,
        size: int,
        time_ns: int,
        sequence: int | None,
        exposure_ns: int,
        flags: int,
        missed: int,
        due_ns: int,
    ) -> bytes:
        if missed is not _ZERO or due_ns is not _ZERO:
            self._check_range(missed, due_ns)
        try:
            return ROW.pack(
                sequence or 0, time_ns, _now_ns(), exposure_ns, flags, missed, due_ns, size,
                sequence is not None,
            )  # fmt: skip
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


class UnlimitedSender(Sender):
    """For a sink that holds its senders back by itself, as it emits."""

    def __init__(self, channel: Channel, sink: Sink) -> None:
        super().__init__(channel, sink, credit=1 << 62)

    def wait_for_credit(self) -> None:
        if self.error:
            raise copy.copy(self.error)


def _number(rows: Ints, first: int) -> None:
    """Gives each row that has no sequence number one more than the row before."""
    if not rows.item(_NUMBERED):
        rows[0, column.SEQUENCE] = first
    if len(rows) > 1:
        places = np.arange(len(rows))
        if rows[1:, _NUMBERED].any():
            given = np.maximum.accumulate(places * rows[:, _NUMBERED])
            rows[:, column.SEQUENCE] = rows[given, column.SEQUENCE] + (places - given)
        else:
            rows[:, column.SEQUENCE] = places + rows.item(column.SEQUENCE)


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
        yield batch.take(slice(start, stop)).repacked()
        start = stop
