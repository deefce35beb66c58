"""Jobs that read channels from the bus and publish what they make of each sample."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from prometheus_client import Histogram

from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel
from sensorloop.digest import Digest
from sensorloop.errors import Error, UnavailableError, WaitError
from sensorloop.sample import Flag, Sample, Unpacker
from sensorloop_runtime.job_context import JobContext

LATENCY = Histogram(
    "sensorloop_job_latency_seconds",
    "From the publication of a job's input to that of its output.",
    ["name", "channel"],
    buckets=[0.0005 * 2 ** (n / 2) for n in range(24)],
)


class Session(Protocol):
    """Works on one input channel, and keeps what it needs from one sample to the next."""

    @property
    def outputs(self) -> Sequence[Channel]: ...

    def process(self, sample: Sample, after_gap: bool) -> Sequence[tuple[bytes, int]]:
        """A payload and its flags for each of `outputs`."""


def derived_flags(source: Sample, own: int) -> int:
    """What is made of an invalid or injected sample is so too."""
    return own | source.flags & (Flag.INVALID | Flag.INJECTED)


@dataclass
class _Input:
    channel: Channel
    session: Session | None = None
    publishers: list[Publisher] = field(default_factory=list)
    # Lost upstream or refused here, and not yet reported with an output.
    missed: int = 0


class Transform:
    """A sample that a session refuses becomes a gap and a note; the other channels go on."""

    def __init__(
        self,
        context: JobContext,
        inputs: Sequence[str],
        outputs: Sequence[str],
        open_session: Callable[[Channel], Session],
        wanted: Callable[[Channel], bool] = lambda _: True,
    ) -> None:
        self._context, self._open_session, self._wanted = context, open_session, wanted
        self._receiver = context.loop.batches(*inputs, outputs=outputs)
        self._inputs: dict[str, _Input] = {}

    def run(self) -> None:
        unpacker = Unpacker()
        try:
            for batches in self._context.receive(self._receiver):
                for batch in batches:
                    if self._wanted(batch.channel):
                        for sample in unpacker.samples(batch):
                            self._handle(sample)
        finally:
            for name in self._context.outputs:
                with suppress(KeyError):
                    LATENCY.remove(self._context.job.name, name)

    def _handle(self, sample: Sample) -> None:
        source = self._inputs.get(sample.channel)
        if source is None or source.channel is not sample.info:
            # Another publisher: nothing that the last one sent applies any more.
            for publisher in source.publishers if source else ():
                with suppress(Error):
                    publisher.close()
            source = self._inputs[sample.channel] = _Input(sample.info)
        source.missed += sample.missed
        try:
            self._publish(source, sample)
            source.missed = 0
        except (WaitError, UnavailableError):
            raise
        except Error as error:
            source.missed += 1
            self._context.note(f"{sample.channel} is being skipped: {error}")

    def _publish(self, source: _Input, sample: Sample) -> None:
        context = self._context
        session = source.session = source.session or self._open_session(source.channel)
        for channel in session.outputs[len(source.publishers) :]:
            source.publishers.append(context.insist(partial(context.loop.publisher, channel)))
        results = session.process(sample, after_gap=source.missed > 0)
        for publisher, (payload, flags) in zip(source.publishers, results, strict=True):
            send = partial(
                publisher.send,
                payload,
                sample.time_ns,
                sequence=sample.sequence,
                exposure_ns=sample.exposure_ns,
                flags=derived_flags(sample, flags),
                missed=source.missed,
            )
            context.insist(send)
            name = publisher.channel.name
            output = context.outputs[name]
            if context.job.digest:
                output.digest = output.digest or Digest()
                output.digest.add(sample.sequence, sample.time_ns, payload)
            output.samples += 1
            output.payload_bytes += len(payload)
            output.missed += source.missed
            latency = (time.time_ns() - sample.publish_ns) / 1e9
            LATENCY.labels(context.job.name, name).observe(latency)
