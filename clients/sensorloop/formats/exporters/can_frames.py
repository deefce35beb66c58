"""The CAN frames of all buses, as one table in time order."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import SIZE, Batch, Ints
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.layouts import frame_flags


class Frames(NamedTuple):
    buses: Ints
    """Places among the names that were asked for."""
    times_ns: Ints
    ids: Ints
    lengths: Ints
    flags: Ints
    data: NDArray[np.uint8]


def bus_numbers(names: Sequence[str]) -> list[int]:
    """From 0: those in which the names end, as can0 and can1 do, if that tells them apart."""
    ends = [int(end[0]) for name in names if (end := re.search(r"(?<!\d)\d{1,3}$", name))]
    fit = len(set(ends)) == len(names) and max(ends, default=0) < 255
    return ends if fit else list(range(len(names)))


def frames_in(
    outflow: Outflow, batches: Sequence[Batch], names: Sequence[str], order: Ints | None
) -> Frames:
    """`order` sorts the samples of `batches`."""
    records = [np.frombuffer(batch.payloads(), batch.channel.dtype) for batch in batches]
    counts = np.concatenate(
        [b.rows[:, SIZE] // r.itemsize for b, r in zip(batches, records, strict=True)]
    )
    width = min(64, max(some["data"].shape[1] for some in records))
    data = [
        np.pad(r["data"][:, :width], ((0, 0), (0, max(0, width - r["data"].shape[1]))))
        for r in records
    ]
    frames = Frames(
        np.repeat([names.index(b.channel.name) for b in batches], list(map(len, records))),
        np.repeat(np.concatenate([outflow.times_of(batch) for batch in batches]), counts),
        np.concatenate([some["id"].astype(np.int64) & 0x1FFFFFFF for some in records]),
        np.concatenate([some["length"].astype(np.int64).clip(0, width) for some in records]),
        np.concatenate([frame_flags(some) for some in records]),
        np.concatenate(data),
    )
    if order is None:
        return frames
    by_time = np.argsort(np.repeat(np.argsort(order), counts), kind="stable")
    return Frames._make(column[by_time] for column in frames)


def each_frame(
    outflow: Outflow, names: Sequence[str]
) -> Iterator[tuple[int, int, int, int, int, bytes]]:
    for group in outflow.groups(*names):
        *columns, data = frames_in(outflow, group.batches, names, group.order)
        whole = data.view(f"V{data.shape[1]}")[:, 0].tolist()
        yield from zip(*(column.tolist() for column in columns), whole, strict=True)
