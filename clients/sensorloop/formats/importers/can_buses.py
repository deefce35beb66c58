"""CAN frames from any sort of log, into a channel for each bus."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensorloop.batch import Ints
from sensorloop.channel import Channel
from sensorloop.formats.importers.intake import Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.layouts import CAN, CAN_FD, CanFlag

STEP_FRAMES = 32768

# The bus, the time, the id, the length, the flags and the data.
Frame = tuple[int, int, int, int, int, bytes]


def can_frames(
    ids: ArrayLike, lengths: ArrayLike, flags: ArrayLike, data: NDArray[np.uint8]
) -> NDArray[np.void]:
    frames = np.zeros(len(data), CAN_FD if data.shape[1] > 8 else CAN)
    frames["id"], frames["length"], frames["flags"] = ids, lengths, flags
    frames["data"][:, : data.shape[1]] = data[:, :64]
    return frames


class Buses:
    """A bus has the short records until a CAN FD frame comes."""

    def __init__(self, source: Source, intake: Intake) -> None:
        self._source, self._intake = source, intake
        self._inlets: dict[str, Inlet] = {}

    def add_each(self, frames: Iterable[Frame]) -> int:
        """Returns their number."""
        frames, count = iter(frames), 0
        # One flat list: tuples that last would keep the garbage collector busy.
        while some := list[Any](chain.from_iterable(islice(frames, STEP_FRAMES))):
            buses, times, ids, lengths, flags, data = (some[n::6] for n in range(6))
            width = 64 if max(map(len, data)) > 8 else 8
            table = np.array(data, f"S{width}").view(np.uint8).reshape(-1, width)
            self.add(np.array(buses), np.array(times), can_frames(ids, lengths, flags, table))
            count += len(data)
        return count

    def add(self, buses: NDArray[np.generic], times_ns: Ints, frames: NDArray[np.void]) -> None:
        """`buses` has a name or a number for each frame."""
        names, ids = np.unique(buses, return_inverse=True)
        self.add_numbered(list(map(str, names)), ids, times_ns, frames)

    def add_numbered(
        self, names: list[str], ids: Ints, times_ns: Ints, frames: NDArray[np.void]
    ) -> None:
        """`ids` has each frame's place among the `names`."""
        fd = (frames["flags"] & CanFlag.FD != 0) | (frames["length"] > 8)
        frames["flags"] |= fd * np.uint8(CanFlag.FD)
        inlets = {n: self._inlet(bus, fd[ids == n].any()) for n, bus in enumerate(names)}
        sizes = [np.dtype(inlet.channel.dtype).itemsize for inlet in inlets.values()]
        if max(sizes, default=0) > frames.itemsize:
            wide = np.pad(frames["data"], ((0, 0), (0, 56)))
            frames = can_frames(frames["id"], frames["length"], frames["flags"], wide)
        # A short record is the start of a long one.
        self._intake.add_records(inlets, times_ns, frames, ids, np.array(sizes, np.int64)[ids])

    def _inlet(self, bus: str, fd: bool | np.bool_) -> Inlet:
        if bus not in self._inlets:
            name = self._source.named(f"can{bus}" if bus.isdecimal() else bus)
            self._inlets[bus] = self._intake.inlet(Channel(name, "struct", kind="can", dtype=CAN))
        inlet = self._inlets[bus]
        if fd and inlet.channel.dtype != CAN_FD:
            inlet.channel = replace(inlet.channel, dtype=CAN_FD)
        return inlet
