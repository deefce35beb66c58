"""All that the probe keeps of a channel: some 50 bytes a sample, in the order of arrival."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import EXPOSURE, FLAGS, MISSED, PUBLISH, SEQUENCE, TIME, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.probe.changes import ChangeMeter, Changes
from sensorloop.sample import Flag

# Pieces are joined when there are so many, since a lone sample's arrays are mostly overhead.
MAX_PIECES = 1024


@dataclass
class Trace:
    channel: Channel
    sequence: Ints
    time_ns: Ints
    publish_ns: Ints
    exposure_ns: Ints
    missed: Ints
    flags: NDArray[np.uint8]
    changes: Changes
    receipt_ns: Ints
    """From publication to receipt. Empty for a recording."""
    missed_at_end: int = 0

    def __len__(self) -> int:
        return len(self.time_ns)

    def has(self, flag: Flag) -> NDArray[np.bool_]:
        return np.asarray(self.flags & int(flag) != 0)

    @property
    def is_published(self) -> bool:
        """False for an imported channel, whose file had one time for each sample."""
        return not np.array_equal(self.time_ns, self.publish_ns)


class Tracer:
    def __init__(self, channel: Channel, decode: bool) -> None:
        self._channel, self._meter = channel, ChangeMeter(decode)
        self._pieces: list[list[NDArray[Any]]] = []
        self._joined = 0

    def add(self, batch: Batch, received_ns: int | None = None) -> None:
        if len(rows := batch.rows):
            columns = [rows[:, n].copy() for n in (SEQUENCE, TIME, PUBLISH, EXPOSURE, MISSED)]
            receipt = np.zeros(0, np.int64) if received_ns is None else received_ns - columns[2]
            flags = rows[:, FLAGS].astype(np.uint8)
            self._pieces.append([*columns, flags, receipt, *self._meter.measure(batch)])
            if len(self._pieces) - self._joined >= MAX_PIECES:
                self._join(self._joined)
                self._joined += 1

    def finish(self, missed: int) -> Trace | None:
        """`missed` is all that the channel has lost. None if it has had no sample."""
        if not self._pieces:
            return None
        self._join(0)
        sequence, time, publish, exposure, missed_each, flags, receipt, *changes = (
            self._pieces.pop()
        )
        trace = Trace(
            self._channel,
            sequence,
            time,
            publish,
            exposure,
            missed_each,
            flags,
            Changes(*changes),
            receipt,
        )
        trace.missed_at_end = max(0, missed - int(trace.missed.sum()))
        return trace

    def _join(self, start: int) -> None:
        columns = zip(*self._pieces[start:], strict=True)
        self._pieces[start:] = [list(map(np.concatenate, columns))]
