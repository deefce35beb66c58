"""A batch on its way through the bus. Its columns stay protobuf, and its payload stays put."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from sensorloop.bus.wire import COLUMN_NAMES
from sensorloop.sample import Flag
from sensorloop.sender import ROW_BYTES
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus.pool import Slot

if TYPE_CHECKING:
    from sensorloop_bus.stream import Stream

# The most video that is kept since a keyframe, for a subscriber that has yet to get that keyframe.
MAX_RUN_BYTES = 32 << 20


class Parcel(NamedTuple):
    """`size` bytes of payload: in `message`, or from `start` on in `slot`."""

    stream: "Stream"
    message: SampleBatch
    size: int = 0
    slot: Slot | None = None
    start: int = 0

    @property
    def samples(self) -> int:
        return len(self.message.time_ns)

    @property
    def cost(self) -> int:
        return self.size + ROW_BYTES * self.samples

    def parts(self, bounds: Sequence[int]) -> Iterator["Parcel"]:
        """The samples between each two of `bounds`, in messages of their own."""
        whole = self.message
        payload, start = whole.payload, sum(whole.size[: bounds[0]])
        for first, stop in pairwise(bounds):
            message = SampleBatch(stream=whole.stream, counter=whole.counter + first)
            for name in COLUMN_NAMES:
                getattr(message, name).extend(getattr(whole, name)[first:stop])
            size = sum(message.size)
            if self.slot is None:
                message.payload = payload[start : start + size]
            yield Parcel(self.stream, message, size, self.slot, self.start + start)
            start += size

    def tail(self, first: int) -> "Parcel":
        return next(self.parts([first, self.samples]))

    def copied_out(self, first: int) -> "Parcel":
        """The samples from `first` on, in memory of their own."""
        tail = self.tail(first)
        if tail.slot:
            tail.message.payload = tail.slot.read(tail.start, tail.size)
        return Parcel(self.stream, tail.message, tail.size)

    def last_start(self) -> int | None:
        """The last sample that a subscriber can start with: in video, a keyframe."""
        if not self.stream.is_video:
            return self.samples - 1 if self.samples else None
        flags = enumerate(self.message.flags)
        return max((index for index, bits in flags if bits & Flag.KEYFRAME.value), default=None)


class Run:
    """A channel's last sample, with those before it that it cannot be decoded without."""

    def __init__(self) -> None:
        self.parcels: list[Parcel] = []
        self.cost = 0

    def add(self, parcel: Parcel, copy: bool, keep_bytes: int = 0) -> None:
        """With `copy` it holds no shared memory. Up to `keep_bytes`, it lets no sample go."""
        start = None if self.cost + parcel.cost <= keep_bytes else parcel.last_start()
        if start is not None or self.cost > MAX_RUN_BYTES:
            self.parcels, self.cost = [], 0
        if parcel.samples:
            self.parcels.append((parcel.copied_out if copy else parcel.tail)(start or 0))
            self.cost += self.parcels[-1].cost

    @property
    def can_start(self) -> bool:
        return bool(self.parcels) and self.parcels[0].last_start() is not None
