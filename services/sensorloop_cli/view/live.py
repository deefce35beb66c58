"""The bus's channels on a stage."""

import threading
import time

from sensorloop.batch import interleave
from sensorloop.bus.receiver import Receiver
from sensorloop.sample import Sample, Unpacker
from sensorloop_cli.view.stage import Stage

POLL_SECONDS = 0.05
# Enough for every lidar packet and CAN frame while a picture is converted, and for no old picture.
KEEP_BYTES = 2 << 20
MAX_STEP_NS, MAX_STANDSTILL_SECONDS = 5 * 10**9, 1.0


class _Clock:
    """Channels may be on any clocks. The viewer's follows one of them, until that stands still."""

    def __init__(self) -> None:
        self.time_ns, self._moved_at = 0, -MAX_STANDSTILL_SECONDS

    def follow(self, sample: Sample) -> int:
        now = time.monotonic()
        goes_on = 0 <= sample.time_ns - self.time_ns < MAX_STEP_NS
        if not sample.info.latched and (goes_on or now - self._moved_at > MAX_STANDSTILL_SECONDS):
            self.time_ns, self._moved_at = sample.time_ns, now
        return self.time_ns


def follow(receiver: Receiver, stage: Stage, stop: threading.Event) -> None:
    unpacker, clock, announced_at = Unpacker(), _Clock(), 0.0
    while not stop.is_set():
        batches = receiver.receive(POLL_SECONDS)
        if not batches or time.monotonic() - announced_at > POLL_SECONDS:
            # So that a channel is on offer before its first sample.
            announced_at = time.monotonic()
            for channel in receiver.channels():
                stage.announce(channel)
        stage.greet()
        for sample in unpacker.merged(batches, interleave(batches)) if batches else ():
            stage.tick(clock.follow(sample))
            stage.show(sample, sample.time_ns)
