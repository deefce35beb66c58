"""A batch on its way through the bus. Its columns stay protobuf, and its payload stays put."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from sensorloop.bus.wire import COLUMN_NAMES
from sensorloop.sender import ROW_BYTES
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_bus.pool import Slot

if TYPE_CHECKING:
    from sensorloop_bus.stream import Stream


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

    def last(self) -> "Parcel":
        return next(self.parts([self.samples - 1, self.samples]))

    def last_copied_out(self) -> "Parcel":
        last = self.last()
        if last.slot:
            last.message.payload = last.slot.read(last.start, last.size)
        return Parcel(self.stream, last.message, last.size)
