"""What all faults share: their random numbers, their files, and the shapes that they come in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import COLUMNS, FLAGS, OFFSET, SEQUENCE, SIZE, Batch, Ints
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.rec.recording import Recording
from sensorloop.sample import Flag
from sensorloop.splitmix import GOLDEN, mixed
from sensorloop.v1.replay_pb2 import Fault

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Keys = NDArray[np.uint64]

INJECTED = int(Flag.INJECTED)
RECORDED = COLUMNS
"""A further column while faults have a sample: its time in the recording, on its own clock."""
# A body is somewhere on Earth, and slower than sound.
MAX_POSITION, MAX_SIZE, MAX_SPEED = 1e8, 1e3, 1e3


class Files(NamedTuple):
    """Where a fault finds what it refers to."""

    data_folder: Path
    recording: Recording | None
    """None for a simulator."""


class Strike(NamedTuple):
    """For each sample of a batch: whether the fault strikes it, its key, and its time."""

    hit: Bools
    keys: Keys
    """Random bits that follow from the seed and the sample alone, whatever else is played."""
    seconds: Floats
    """Since the fault began."""


def keys_of(seed: int, rows: Ints) -> Keys:
    times, sequences = (rows[:, column].astype(np.uint64) for column in (RECORDED, SEQUENCE))
    return scrambled(scrambled(times ^ np.uint64(seed)) ^ sequences)


def scrambled(keys: Keys) -> Keys:
    return cast(Keys, mixed(keys + GOLDEN))


def uniform(keys: Keys) -> Floats:
    """From 0 to below 1."""
    return (keys >> np.uint64(11)) / float(1 << 53)


def number(fault: Fault, name: str, low: float, high: float, default: float | None = None) -> float:
    """A parameter within its limits. One without a default has to be given."""
    if not fault.HasField(name):  # type: ignore[arg-type]
        if default is None:
            raise InvalidError(f"it needs {name}")
        return default
    value: float = getattr(fault, name)
    if not low <= value <= high:
        raise InvalidError(f"{name} is from {low:,.10g} to {high:,.10g}, not {value:g}")
    return value


class Body(NamedTuple):
    """A box that moves in a straight line."""

    position: Floats
    size: Floats
    velocity: Floats

    @classmethod
    def of(cls, fault: Fault, size: tuple[float, float, float]) -> "Body":
        vectors = []
        for name, default, low, high in (
            ("position", (), -MAX_POSITION, MAX_POSITION),
            ("size", size, 0, MAX_SIZE),
            ("velocity", (0, 0, 0), -MAX_SPEED, MAX_SPEED),
        ):
            values = list(getattr(fault, name) or default)
            if len(values) != 3 or not all(low <= value <= high for value in values):
                raise InvalidError(f"it needs {name} as three numbers from {low:g} to {high:g}")
            vectors.append(np.array(values, np.float64))
        return cls(*vectors)

    def at(self, seconds: float) -> Floats:
        return self.position + self.velocity * seconds

    @property
    def yaw(self) -> float:
        return math.atan2(self.velocity[1], self.velocity[0])


class Effect(ABC):
    """One fault on one channel. Its constructor raises if the two do not fit."""

    takes: ClassVar[tuple[str, ...]] = ()
    """The fields of `Fault` that it reads."""
    work_ns = 0
    """How long a sample can take it. All are sent so much further ahead, and stay on time."""
    on_own_clock = False
    """Whether its seconds are the sensor's, and not those of the clock that sets the pace."""
    becomes: Channel | None = None
    """The description of all that it lets through, if that is another. Then it comes last."""

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        self.channel = channel
        self.struck = 0
        self.lost = 0
        """Samples that it has dropped since the last one that it let through."""

    @abstractmethod
    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        """What becomes of the channel's next samples, hit or not. It may write to their rows."""

    @property
    def owes(self) -> bool:
        """Whether the next sample concerns it, even once the fault has been removed."""
        return bool(self.lost)

    def flush(self) -> list[Batch]:
        """Gives up the samples that it holds, and forgets those before."""
        return []

    def mark(self, rows: Ints, which: Bools) -> None:
        rows[which, FLAGS] |= INJECTED
        self.struck += int(np.count_nonzero(which))

    def replaced(self, batch: Batch, payloads: Mapping[int, bytes | memoryview]) -> list[Batch]:
        """The batch with other payloads for the samples at some indices."""
        if not payloads:
            return [batch]
        channel, rows, data = batch
        places = rows[:, [OFFSET, SIZE]].tolist()
        parts = [payloads.get(n, data[at : at + size]) for n, (at, size) in enumerate(places)]
        rows[:, SIZE] = list(map(len, parts))
        channel.check_size(int(rows[:, SIZE].max()))
        self.mark(rows, np.isin(np.arange(len(rows)), list(payloads)))
        whole = parts[0] if len(parts) == 1 else b"".join(parts)
        return [Batch.packed(channel, rows, memoryview(whole))]


class PayloadEffect(Effect):
    """Alters one payload at a time. One that cannot be decoded passes as it is."""

    @abstractmethod
    def alter(self, payload: memoryview, key: int, seconds: float) -> bytes | memoryview | None:
        """The new payload, or None to leave it."""

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        payloads = {}
        for index in np.flatnonzero(strike.hit).tolist():
            payload = batch.take(slice(index, index + 1)).payloads()
            with suppress(DecodeError):
                altered = self.alter(payload, strike.keys.item(index), strike.seconds.item(index))
                if altered is not None:
                    payloads[index] = altered
        return self.replaced(batch, payloads)


class RecordEffect(Effect):
    """Alters the records of many samples at once, in a copy."""

    @abstractmethod
    def alter(self, records: NDArray[Any], hit: Bools, seconds: Floats) -> Bools:
        """Writes to some of the records that are `hit`, and says to which."""

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        if not strike.hit.any():
            return [batch]
        data = bytearray(batch.payloads())
        records = np.frombuffer(data, self.channel.dtype)
        samples = np.repeat(np.arange(len(batch.rows)), batch.rows[:, SIZE] // records.itemsize)
        altered = np.zeros(len(batch.rows), bool)
        altered[samples[self.alter(records, strike.hit[samples], strike.seconds[samples])]] = True
        self.mark(batch.rows, altered)
        return [Batch.packed(batch.channel, batch.rows, memoryview(data))]
