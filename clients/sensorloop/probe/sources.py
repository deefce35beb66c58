"""Traces of a recording's channels, and of live ones."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING

from sensorloop.batch import Batch
from sensorloop.channel import as_patterns, matches
from sensorloop.probe.trace import Trace, Tracer
from sensorloop.rec.format import Type
from sensorloop.rec.recording import Recording

if TYPE_CHECKING:
    from sensorloop.bus.connection import Connection

CHECK_SECONDS = 0.05
# Responses that have been received and wait to be looked at. Beyond, they wait in the bus.
MAX_WAITING = 256


class _Tracers(dict[str, Tracer]):
    def __init__(self, decode: bool) -> None:
        self._decode = decode

    def add(self, batch: Batch, received_ns: int | None = None) -> None:
        if not (tracer := self.get(batch.channel.name)):
            tracer = self[batch.channel.name] = Tracer(batch.channel, self._decode)
        tracer.add(batch, received_ns)

    def finish(self, missed: dict[str, int]) -> list[Trace]:
        return [t for name in sorted(self) if (t := self[name].finish(missed.get(name, 0)))]


def of_recording(
    recording: Recording,
    *patterns: str | Iterable[str],
    decode: bool = True,
    progress: Callable[[int], None] = lambda _: None,
) -> list[Trace]:
    """In the order of the files, since reading by time would mend what has gone backwards.

    Without `decode`, pictures are compared as bytes, which shows no tear and no frozen video.
    """
    wanted, tracers = as_patterns(patterns), _Tracers(decode)
    for segment in recording.segments:
        numbers = {n for n, channel in segment.channels.items() if matches(channel.name, wanted)}
        blocks = segment.entries(lambda entries: entries["type"] == Type.SAMPLES)
        for number, offset, size in blocks[["channel", "offset", "payload_bytes"]].tolist():
            if number in numbers:
                tracers.add(segment.batch(offset))
            progress(size)
    return tracers.finish({total.channel.name: total.missed for total in recording.summary()})


def of_bus(
    loop: "Connection",
    *patterns: str | Iterable[str],
    seconds: float,
    decode: bool = True,
    stop: threading.Event | None = None,
) -> list[Trace]:
    """For `seconds`, or until `stop`. It is a lossless subscriber, and makes no gap itself."""
    tracers, stop = _Tracers(decode), stop or threading.Event()
    waiting: queue.Queue[tuple[list[Batch], int] | None] = queue.Queue(MAX_WAITING)

    def look() -> None:
        try:
            while item := waiting.get():
                for batch in item[0]:
                    tracers.add(batch, item[1])
        except BaseException:
            stop.set()
            while waiting.get():
                pass
            raise

    # A thread of its own, or decoding would count as time in transit.
    with closing(loop.batches(*patterns)) as receiver, ThreadPoolExecutor(1) as thread:
        started_ns, deadline = time.time_ns(), time.monotonic() + seconds
        looking = thread.submit(look)
        try:
            while not stop.is_set() and time.monotonic() < deadline:
                if batches := receiver.receive(CHECK_SECONDS):
                    waiting.put((batches, time.time_ns()))
        finally:
            waiting.put(None)
    looking.result()
    traces = tracers.finish(receiver.missed)
    for trace in traces:
        # What the bus has kept for late subscribers was not in transit all that time.
        trace.receipt_ns = trace.receipt_ns[trace.publish_ns >= started_ns]
    return traces
