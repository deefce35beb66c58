"""Faults of the pictures, points and readings inside ROS's and Foxglove's messages."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import islice

import numpy as np

from sensorloop.batch import OFFSET, SIZE, Batch
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, Error
from sensorloop.messages.decoder import WrappingDecoder, decoder_of
from sensorloop.messages.native import MISFITS
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Effect, Files, Strike

# How many of the first samples may be undecodable before the fault is refused.
SAMPLES_TRIED = 8


class Wrapped(Effect):
    """Lets another effect work on each message's content. No other field changes.

    Only a message says what its content is like. So the recording's first decides whether the
    fault fits, and a later one that it does not fit passes as it is.
    """

    def __init__(self, inner: type[Effect], fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self.work_ns, self.on_own_clock = inner.work_ns, inner.on_own_clock
        decoder = decoder_of(channel)
        assert isinstance(decoder, WrappingDecoder)
        assert decoder.wrapping
        self._decoder, self._wrapping = decoder, decoder.wrapping
        self._inner: Callable[[Channel], Effect] = lru_cache(maxsize=4)(
            lambda content: inner(fault, content, files)
        )
        self._try_on(files)

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        payloads = {}
        for index in np.flatnonzero(strike.hit).tolist():
            one = slice(index, index + 1)
            with suppress(Error, *MISFITS):
                payloads[index] = self._altered(
                    batch.take(one), Strike._make(s[one] for s in strike)
                )
        return self.replaced(batch, {n: new for n, new in payloads.items() if new is not None})

    def _altered(self, sample: Batch, strike: Strike) -> bytes | None:
        message = self._decoder.message(sample.payloads())
        decoder, content = self._wrapping.unwrap(message, 0)
        effect, rows = self._inner(decoder.channel), sample.rows.copy()
        rows[0, OFFSET], rows[0, SIZE], before = 0, len(content), effect.struck
        (altered,) = effect.apply(Batch(decoder.channel, rows, content), strike)
        if effect.struck == before:
            return None
        return self._decoder.written(message, self._wrapping.changes(message, altered.payloads()))

    def _try_on(self, files: Files) -> None:
        assert files.recording
        samples = files.recording.samples(self.channel.name)
        failure = None
        for sample in islice((s for s in samples if s.info == self.channel), SAMPLES_TRIED):
            try:
                content = sample.native()
            except DecodeError as error:
                failure = error
                continue
            self._inner(content.info)
            self._wrapping.changes(sample.message(), content.payload)
            return
        if failure:
            raise failure
