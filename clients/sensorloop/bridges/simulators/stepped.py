"""Simulators that take a step when they are told to."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sensorloop.bridges.capture import POLL_SECONDS
from sensorloop.bridges.simulators.feed import Feed, Outlet, Reading
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS
from sensorloop.sample import Sample

# Even a simulator that is behind its time takes commands for a moment.
LEAST_WAIT_SECONDS = 0.001


class Step(NamedTuple):
    time_ns: int
    readings: Sequence[Reading]
    """What was measured since the step before, and in this one."""
    answerable: bool = True
    """False where a controller has nothing to steer, so that lockstep does not wait for it."""


class Stepped(ABC):
    """An adapter. It runs on the caller's thread alone."""

    step_ns: int
    channels: Sequence[Channel] = ()
    """Taken before the first step."""
    inputs: Sequence[str] = ()
    """Patterns of the channels that `receive` is to get."""
    ending = ""
    """Why the drive is over, where it can tell."""

    @abstractmethod
    def steps(self) -> Iterator[Step]:
        """Advances the simulator for each item but the first, and ends when that has ended."""

    def receive(self, sample: Sample, feed: Outlet) -> bool:
        """Acts on an input. True if it answers the last step, which lockstep waits for."""
        return False


def drive(
    simulator: Stepped,
    feed: Feed,
    stop: threading.Event,
    *,
    seconds: float | None = None,
    speed: float = 1.0,
    lockstep: bool = False,
) -> None:
    """Runs for `seconds` of simulation time, at `speed` times real time or else in lockstep."""
    if not speed > 0:
        raise InvalidError(f"the speed has to be above 0, not {speed:g}")
    if lockstep and not simulator.inputs:
        raise InvalidError("this simulator takes no commands, so lockstep would wait for ever")
    inputs = feed.loop.subscribe(simulator.inputs) if simulator.inputs else None
    for channel in simulator.channels:
        feed.open(channel)

    def answered(wait: float) -> bool | None:
        """None if nothing came."""
        if inputs is None:
            time.sleep(wait)
        elif inputs.wait(wait):
            sample = next(inputs)
            try:
                return simulator.receive(sample, feed)
            except InvalidError as error:
                feed.note(f"{sample.channel} is skipped: {error}")
                return False
        return None

    started, first_ns = 0.0, None
    try:
        for time_ns, readings, answerable in simulator.steps():
            if first_ns is None:
                started, first_ns = time.monotonic(), time_ns
            for reading in readings:
                feed.publish(reading)
            next_ns = time_ns + simulator.step_ns - first_ns
            if seconds is not None and next_ns >= seconds * 1e9 - JITTER_NS:
                return
            if lockstep:
                while answerable and not (stop.is_set() or answered(POLL_SECONDS)):
                    pass
            elif speed == math.inf:
                until = time.monotonic() + POLL_SECONDS
                while inputs and answered(0) is not None and time.monotonic() < until:
                    pass
            else:
                until = max(started + next_ns / 1e9 / speed, time.monotonic() + LEAST_WAIT_SECONDS)
                while not stop.is_set() and (left := until - time.monotonic()) > 0:
                    answered(min(left, POLL_SECONDS))
            if stop.is_set():
                return
    finally:
        if inputs:
            inputs.close()
