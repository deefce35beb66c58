"""A channel that is being written: its next block, and what a new segment has to repeat of it."""

import secrets
from collections.abc import Iterator

import numpy as np

from sensorloop.batch import COLUMNS, FLAGS, MISSED, PUBLISH, SEQUENCE, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.rec.file_builder import FileBuilder
from sensorloop.rec.samples_block import POSITION
from sensorloop.sample import Flag
from sensorloop.sender import BATCH_BYTES, LARGE_BYTES, cost, split

# Video whose keyframe lies further back than this is not carried into a new segment.
MAX_CARRIED_BYTES = 32 << 20


class _Gathered:
    """Copies of packed batches."""

    def __init__(self) -> None:
        self.rows, self.payloads = bytearray(), bytearray()

    def __len__(self) -> int:
        return len(self.rows) + len(self.payloads)

    def add(self, batch: Batch) -> None:
        self.rows += batch.rows.tobytes()
        self.payloads += batch.data

    def batch(self, channel: Channel) -> Batch:
        rows = np.frombuffer(bytearray(self.rows), np.int64).reshape(-1, COLUMNS)
        return Batch.packed(channel, rows, memoryview(self.payloads))


class Track:
    """Small samples are gathered into one block; large ones go to the file as they come."""

    def __init__(self, channel: Channel, carries: bool) -> None:
        self.channel = channel
        self.last_time_ns = 0
        # At random, so that no other writer's packets seem to follow these.
        self._position = secrets.randbits(56)
        self._waiting = _Gathered()
        self._carries = carries and (channel.latched or channel.encoding in VIDEO)
        self._carried = _Gathered()

    def add(self, batch: Batch, file: FileBuilder) -> int:
        """Takes a packed batch. Returns by how many bytes that has changed what waits."""
        before = len(self._waiting)
        self.last_time_ns = batch.rows.item(-1, TIME)
        if self._carries:
            self._remember(batch)
        if len(batch.data) + batch.rows.nbytes < LARGE_BYTES:
            self._waiting.add(batch)
            if len(self._waiting) >= BATCH_BYTES:
                self.write_waiting(file)
        else:
            self.write_waiting(file)
            self._write(batch, file)
        return len(self._waiting) - before

    def go_on_from(self, earlier: Batch, batch: Batch, file: FileBuilder) -> Batch:
        """The channel's first batch, less the `earlier` writer's latched sample, which is carried.

        The bus gives that once more to a recorder that has been started again.
        """
        first = batch.take(slice(1)).repacked()
        if _identity(first) != _identity(earlier):
            return batch
        self.carry(first, earlier.rows.item(POSITION), file)
        return batch.take(slice(1, None)).repacked()

    def carry(self, batch: Batch, position: int, file: FileBuilder) -> None:
        """Repeats a packed batch that an earlier writer has stored from `position` on."""
        self._position = position + len(batch.rows)
        if len(batch.rows):
            batch.rows[0, POSITION], self.last_time_ns = position, batch.rows.item(-1, TIME)
            self._remember(batch)
            file.samples(batch, carried=True)

    @property
    def next_position(self) -> int:
        return self._position + len(self._waiting.rows) // (8 * COLUMNS)

    def write_waiting(self, file: FileBuilder) -> None:
        if self._waiting:
            batch, self._waiting = self._waiting.batch(self.channel), _Gathered()
            self._write(batch, file)

    def carried(self) -> Iterator[Batch]:
        """The last latched sample, or video since its keyframe. Nothing may be waiting."""
        if self._carried:
            batch = self._carried.batch(self.channel)
            batch.rows[:, POSITION] = np.arange(-len(batch.rows), 0) + self._position
            yield from split(batch._replace(data=memoryview(bytes(batch.data))))

    def _write(self, batch: Batch, file: FileBuilder) -> None:
        if np.count_nonzero(batch.rows[:, MISSED]):
            for row in batch.rows[batch.rows[:, MISSED] > 0].tolist():
                file.gap(self.channel, row[MISSED], row[TIME])
        whole = len(batch.rows) == 1 or cost(batch) <= 2 * BATCH_BYTES
        for piece in [batch] if whole else split(batch):
            piece.rows[0, POSITION] = self._position
            file.samples(piece)
            self._position += len(piece.rows)

    def _remember(self, batch: Batch) -> None:
        if self.channel.encoding in VIDEO:
            starts = np.flatnonzero(batch.rows[:, FLAGS] & int(Flag.KEYFRAME)).tolist()
        else:
            starts = [-1]
        if starts:
            self._carried = _Gathered()
            self._carried.add(batch.take(slice(starts[-1], None)).repacked())
        elif len(self._carried) > MAX_CARRIED_BYTES:
            self._carried = _Gathered()
        elif self._carried:
            self._carried.add(batch)


def _identity(sample: Batch) -> tuple[object, ...]:
    return sample.channel, sample.rows[0, [SEQUENCE, TIME, PUBLISH]].tolist(), sample.payloads()
