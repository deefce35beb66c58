"""Faults of the link and of the sensor's clock, which need not know what a payload is."""

import numpy as np

from sensorloop.batch import MISSED, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.cues import ELAPSED, RANK
from sensorloop_replay.faults.effect import (
    Effect,
    Files,
    PayloadEffect,
    Strike,
    number,
    uniform,
)

MAX_DELAY_US = 60e6
MAX_OFFSET_US = 1e15
MAX_DRIFT_PPM = 500_000
MAX_BITS = 1 << 16


class Delay(Effect):
    takes = ("delay_us", "jitter_us")
    needs = "delay_us"

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._delay_us, self._jitter_us = (
            number(fault, name, 0, MAX_DELAY_US, None if name == self.needs else 0)
            for name in self.takes
        )

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        delays_us = (self._delay_us + self._jitter_us * uniform(strike.keys)) * strike.hit
        batch.rows[:, ELAPSED] += np.rint(delays_us * 1e3).astype(np.int64)
        self.mark(batch.rows, strike.hit)
        return [batch]


class Jitter(Delay):
    needs = "jitter_us"


class ClockOffset(Effect):
    takes = ("offset_us", "drift_ppm")
    needs = "offset_us"

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._offset_us, self._drift_ppm = (
            number(fault, name, -limit, limit, None if name == self.needs else 0)
            for name, limit in zip(self.takes, (MAX_OFFSET_US, MAX_DRIFT_PPM), strict=True)
        )

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        drifts_ns = np.rint(self._drift_ppm * 1e3 * strike.seconds).astype(np.int64)
        batch.rows[:, TIME] += (round(self._offset_us * 1e3) + drifts_ns) * strike.hit
        self.mark(batch.rows, strike.hit)
        return [batch]


class ClockDrift(ClockOffset):
    needs = "drift_ppm"


class Drop(Effect):
    """The next sample reports the loss, which also keeps video from giving wrong pictures."""

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        rows, kept = batch.rows, np.flatnonzero(~strike.hit)
        lost = self.lost + np.cumsum((rows[:, MISSED] + 1) * strike.hit)
        rows[kept, MISSED] += np.diff(lost[kept], prepend=0)
        self.lost = int(lost[-1] - lost[kept[-1:]].sum())
        self.struck += len(rows) - len(kept)
        return [batch.take(kept)] if len(kept) else []


class _OfWholeSamples(Effect):
    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        if channel.encoding in VIDEO:
            raise InvalidError(
                f"{channel.name} holds {channel.encoding}, whose packets decode only in order, "
                "and each once"
            )


class Freeze(Effect):
    """The last good payload comes again, with each sample's own time and number."""

    _last: memoryview | None = None

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        payloads = {}
        for index, hit in enumerate(strike.hit.tolist()):
            if hit and self._last is not None:
                payloads[index] = self._last
            elif hit or index + 1 == len(batch.rows) or strike.hit[index + 1]:
                self._last = batch.take(slice(index, index + 1)).payloads()
        return self.replaced(batch, payloads)

    def flush(self) -> list[Batch]:
        self._last = None
        return []


class Duplicate(_OfWholeSamples):
    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        originals = np.repeat(np.arange(len(batch.rows)), 1 + strike.hit)
        batch, copies = batch.take(originals), np.diff(originals, prepend=-1) == 0
        batch.rows[copies, MISSED] = 0
        self.mark(batch.rows, copies)
        return [batch]


class Reorder(_OfWholeSamples):
    """A sample comes just after the next one, which is itself left in place."""

    _held: Batch | None = None

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        pieces, done = [], 0
        for index in [*[-1] * self.owes, *np.flatnonzero(strike.hit).tolist()]:
            if index >= done:
                pieces.append(batch.take(slice(done, index)))
                self._held, done = batch.take(np.array([index])), index + 1
            elif index >= 0:
                continue
            if self._held and done < len(batch.rows):
                self._held.rows[0, [ELAPSED, RANK]] = batch.rows[done, [ELAPSED, RANK]]
                self.mark(self._held.rows, np.ones(1, bool))
                pieces += [batch.take(slice(done, done + 1)), *self.flush()]
                done += 1
        return [piece for piece in [*pieces, batch.take(slice(done, None))] if len(piece.rows)]

    @property
    def owes(self) -> bool:
        return self._held is not None

    def flush(self) -> list[Batch]:
        held, self._held = self._held, None
        return [held] if held else []


class BitFlip(PayloadEffect):
    takes = ("bits",)

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._bits = int(number(fault, "bits", 1, MAX_BITS, 1))

    def alter(self, payload: memoryview, key: int, seconds: float) -> memoryview | None:
        if not (size := 8 * len(payload)):
            return None
        data = np.frombuffer(payload, np.uint8).copy()
        bits = np.random.default_rng(key).choice(size, min(self._bits, size), replace=False)
        np.bitwise_xor.at(data, bits >> 3, (1 << (bits & 7)).astype(np.uint8))
        return data.data
