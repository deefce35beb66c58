"""A lidar's packets, gathered into whole turns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sensorloop.channel import Channel
from sensorloop.lidar.packets import Lidar
from sensorloop.messages.clouds import Packets, VelodyneScan
from sensorloop.messages.decoder import decoder_of
from sensorloop.messages.native import MISFITS, wrapping_of
from sensorloop.sample import Sample

# No lidar turns slower than 5 Hz, or sends more packets in a turn. One that stands still would.
MAX_SWEEP_NS, MAX_PACKETS = 300_000_000, 4096


def sweeps(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Gives one sample of points for each turn of a lidar, with the stamps of its first packet.

    The first and the last turn may be incomplete. Samples of other channels pass as they are.
    """
    sweepers: dict[str, tuple[Channel, Sweeper | None]] = {}
    for sample in samples:
        channel, sweeper = sweepers.get(sample.channel, (None, None))
        if channel is not sample.info:
            yield from sweeper.finish() if sweeper else ()
            sweeper = Sweeper(sample.info) if holds_packets(sample.info) else None
            sweepers[sample.channel] = sample.info, sweeper
        yield from sweeper.add(sample) if sweeper else (sample,)
    for _, sweeper in sweepers.values():
        yield from sweeper.finish() if sweeper else ()


def holds_packets(channel: Channel) -> bool:
    """Whether it holds a lidar's packets, as datagrams or in ROS messages."""
    if channel.encoding == "raw":
        return channel.metadata.get("packets") in ("velodyne", "ouster")
    # Ouster's driver sends its IMU's packets in the same type of message.
    return isinstance(wrapping_of(channel), Packets) and not channel.name.endswith("imu_packets")


class PacketSource:
    """The packets in the samples of a channel that `holds_packets`, and their lidar."""

    def __init__(self, channel: Channel) -> None:
        decoder: Any = decoder_of(channel)
        self._decoder = decoder
        self._wrapping: Packets | None = getattr(decoder, "wrapping", None)
        self.gathered = isinstance(self._wrapping, VelodyneScan)
        """Whether each sample is a whole turn."""
        self.lidar: Lidar = self._wrapping.lidar if self._wrapping else decoder.lidar

    def packets(self, payload: memoryview) -> list[memoryview]:
        if not self._wrapping:
            return [payload]
        try:
            return self._wrapping.packets(self._decoder.message(payload))
        except MISFITS as error:
            raise self._wrapping.refusal(error) from None

    def with_packets(self, payload: memoryview, packets: Sequence[memoryview]) -> bytes:
        """The payload with as many other packets in the place of its own."""
        if not self._wrapping:
            return bytes(packets[0])
        message = self._decoder.message(payload)
        return bytes(self._decoder.written(message, self._wrapping.with_packets(message, packets)))


class Sweeper(PacketSource):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._first: Sample | None = None
        self._packets: list[memoryview] = []
        self._missed = self._flags = 0

    def add(self, sample: Sample) -> list[Sample]:
        """The turn that `sample` ends, if any. What cannot be decoded raises, and is left out."""
        if self.gathered:
            return [sample.native()]
        (packet,) = self.packets(sample.payload)
        # A copy, so that a turn never pins shared memory.
        packet, first, ended = memoryview(bytes(packet)), self._first, []
        turned = self.lidar.starts_sweep(self._packets[-1] if first else packet, packet)
        late = first and abs(sample.time_ns - first.time_ns) > MAX_SWEEP_NS
        if turned or late or len(self._packets) >= MAX_PACKETS:
            ended = self.finish()
        self._first = self._first or sample._replace(payload=packet)
        self._packets.append(packet)
        self._missed, self._flags = self._missed + sample.missed, self._flags | sample.flags
        return ended

    def finish(self) -> list[Sample]:
        first, packets, missed, flags = self._first, self._packets, self._missed, self._flags
        self._first, self._packets, self._missed, self._flags = None, [], 0, 0
        if not first:
            return []
        decoder, payload = self.lidar.native(packets, first.time_ns)
        return [first._replace(payload=payload, decoder=decoder, missed=missed, flags=flags)]
