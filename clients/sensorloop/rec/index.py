"""Index entries: one for each block, and summed up for each index block."""

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import ARRIVAL, TIME
from sensorloop.rec import samples_block
from sensorloop.rec.format import ENTRY, U64, Block, BlockFlag, Entry, Type

Entries = NDArray[np.void]
Mask = NDArray[np.bool_]


def entry_of(block: Block) -> Entry:
    """Raises `ValueError` for a body that is malformed."""
    if block.type == Type.SAMPLES:
        rows, payload_bytes, _ = samples_block.decode(block)
        times, arrival = rows[:, TIME], int(rows[:, ARRIVAL].min())
        span, counts = (int(times.min()), int(times.max())), (len(rows), payload_bytes)
        return Entry(block.offset, *span, arrival, *counts, block.channel, block.type, block.flags)
    if block.type == Type.GAP and len(block.body) < U64.size:
        raise ValueError("it is too short")
    count = U64.unpack_from(block.body)[0] if block.type == Type.GAP else 1
    at = block.time_ns
    return Entry(block.offset, at, at, 0, count, 0, block.channel, block.type, block.flags)


def as_entries(entries: list[Entry]) -> Entries:
    return np.array([tuple(entry) for entry in entries], ENTRY)


def carried(entries: Entries) -> Mask:
    mask: Mask = entries["flags"] & int(BlockFlag.CARRIED) != 0
    return mask


def summed(entries: Entries, offset: int) -> Entries:
    """A row for each type and channel in `entries`, pointing at `offset`. Carried ones go apart."""
    keys = (entries["type"].astype(np.int64) << 16 | entries["channel"]) << 1 | carried(entries)
    order = np.argsort(keys, kind="stable")
    entries = entries[order]
    _, starts = np.unique(keys[order], return_index=True)
    rows: Entries = entries[starts]
    rows["offset"] = offset
    if len(rows):
        for name, fold in (
            ("min_time_ns", np.minimum),
            ("max_time_ns", np.maximum),
            ("min_arrival", np.minimum),
            ("count", np.add),
            ("payload_bytes", np.add),
            ("flags", np.bitwise_or),
        ):
            rows[name] = fold.reduceat(entries[name], starts)
    return rows
