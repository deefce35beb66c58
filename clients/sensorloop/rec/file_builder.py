"""What one ADAS-REC file holds: its header, descriptions, samples and annotations."""

import secrets
import time
from concurrent.futures import Future
from typing import NamedTuple

from sensorloop.batch import ARRIVAL, FLAGS, TIME, Batch
from sensorloop.channel import CLOCKS, Channel
from sensorloop.errors import InvalidError, LimitError
from sensorloop.rec import codec, samples_block
from sensorloop.rec import format as rec
from sensorloop.rec.blocks import Blocks
from sensorloop.rec.clocks import Reading
from sensorloop.rec.disk import Appender
from sensorloop.rec.format import NO_CHANNEL, BlockFlag, Entry, Feature, Header, Type
from sensorloop.sample import Flag

_KEYFRAME = int(Flag.KEYFRAME)


class Identity(NamedTuple):
    """What a header says of its file's place in the world."""

    sync_source: str = "internal"
    recording_id: bytes = b""
    segment: int = 0
    start_time_ns: int | None = None


def checked_sync_source(name: str) -> str:
    if name not in rec.SYNC_SOURCES:
        raise InvalidError(f"sync_source is one of {', '.join(rec.SYNC_SOURCES)}, not {name!r}")
    return name


class FileBuilder:
    """Not thread-safe. The header goes out with the first block, and lists the channels so far."""

    def __init__(
        self, out: Appender, identity: Identity, compress: bool, key: bytes | None
    ) -> None:
        self.out = out
        file_id, salt = secrets.token_bytes(16), secrets.token_bytes(codec.SALT_BYTES * bool(key))
        cipher, key_check = codec.derive(key, salt) if key else (None, b"")
        self.header = Header(
            magic=rec.MAGIC,
            version=rec.VERSION,
            channel_count=0,
            start_time_ns=identity.start_time_ns or time.time_ns(),
            sync_source=rec.SYNC_SOURCES.index(identity.sync_source),
            features=Feature.COMPRESSION * bool(compress) | Feature.ENCRYPTION * bool(key),
            seal=b"",
            file_id=file_id,
            recording_id=identity.recording_id or file_id,
            segment=identity.segment,
            cipher=codec.AES_256_GCM * bool(key),
            salt=salt,
            key_check=key_check,
            descriptors_crc=0,
        )
        self._packer = codec.Packer(compress, cipher)
        self._blocks = Blocks(out, file_id)
        self._channels: list[Channel] = []
        self._numbers: dict[str, int] = {}
        self._described = 0
        self.clocks: dict[str, Reading] = {}

    def number(self, channel: Channel) -> int:
        """The channel's id, which is a new one if its name had another description before."""
        number = self._numbers.get(channel.name)
        if number is not None and self._channels[number] is channel:
            return number
        if number is None or self._channels[number] != channel:
            if (number := len(self._channels)) >= NO_CHANNEL:
                raise LimitError(f"{self.out.path} has {NO_CHANNEL} channels, the limit")
            self._numbers[channel.name] = number
        self._channels[number : number + 1] = [channel]
        return number

    def relate_clock(self, clock: str, reading: Reading) -> None:
        """Stores the first reading of each clock."""
        if clock not in self.clocks:
            self._begin()
            self._clock(clock, reading)
            self.clocks[clock] = reading

    def samples(self, batch: Batch, carried: bool = False) -> None:
        """Stores a packed batch as one block. Its rows have their arrivals and positions."""
        number, (_, rows, payloads) = self.number(batch.channel), batch
        self._begin()
        columns, lows, highs = samples_block.encode(rows, len(payloads))
        keyframe = bool((lows[FLAGS] or highs[FLAGS]) and (rows[:, FLAGS] & _KEYFRAME).any())
        entry = Entry(
            self.out.size, lows[TIME], highs[TIME], lows[ARRIVAL], len(rows), len(payloads), number,
            Type.SAMPLES, BlockFlag.KEYFRAME * keyframe | BlockFlag.CARRIED * carried,
        )  # fmt: skip
        self._blocks.add(*self._packer.pack(entry, payloads, columns), columns)

    def gap(self, channel: Channel | None, count: int, time_ns: int) -> None:
        number = self.number(channel) if channel else NO_CHANNEL
        self._begin()
        entry = self._entry(Type.GAP, number, time_ns)._replace(count=count)
        self._blocks.add(entry, rec.U64.pack(count))

    def annotation(self, kind: Type, host_ns: int, body: bytes, carried: bool = False) -> None:
        """A MARK, an ATTACHMENT, or a NOTE, which stays readable without a key."""
        self._begin()
        entry = self._entry(kind, NO_CHANNEL, host_ns)._replace(flags=BlockFlag.CARRIED * carried)
        self._blocks.add(*((entry, body) if kind == Type.NOTE else self._packer.pack(entry, body)))

    def flush(self) -> Future[None]:
        """Done when all blocks so far are on the disk."""
        self._begin()
        return self._blocks.flush()

    def finish(self, neighbours: int = 0) -> Future[None]:
        """Done when the file is closed. After an error of the disk, that is all it does."""
        if self.out.error:
            return self.out.close()
        self._describe()
        # Second copies, so that one damaged block cannot cost a whole channel.
        for number in range(len(self._channels)):
            self._channel(number)
        for clock, reading in self.clocks.items():
            self._clock(clock, reading)
        return self._blocks.finish(neighbours)

    def _begin(self) -> None:
        self.out.check()
        self._describe()

    def _describe(self) -> None:
        """Writes what has to come before the next block."""
        if not self.out.size:
            descriptors = b"".join(rec.descriptor(*item) for item in enumerate(self._channels))
            count, crc = len(self._channels), rec.crc32c(descriptors)
            self.out.append(self.header._replace(channel_count=count, descriptors_crc=crc).pack())
            self.out.append(descriptors)
        while self._described < len(self._channels):
            self._channel(self._described)
            self._described += 1

    def _channel(self, number: int) -> None:
        body = self._channels[number].to_proto().SerializeToString(deterministic=True)
        self._blocks.add(self._entry(Type.CHANNEL, number, 0), body)

    def _clock(self, clock: str, reading: Reading) -> None:
        body = rec.CLOCK.pack(reading[1], CLOCKS.index(clock) + 1)
        self._blocks.add(self._entry(Type.CLOCK, NO_CHANNEL, reading[0]), body)

    def _entry(self, kind: Type, channel: int, time_ns: int) -> Entry:
        return Entry(self.out.size, time_ns, time_ns, 0, 1, 0, channel, kind, 0)
