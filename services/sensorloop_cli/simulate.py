"""`simulate`: the built-in simulator as a participant on the bus."""

import threading

import sensorloop
from sensorloop.bridges.simulators.feed import Feed
from sensorloop.bridges.simulators.stepped import drive
from sensorloop_cli.output import note
from sensorloop_cli.signals import stop_signal
from sensorloop_sim.bridge import HighwayBridge


def simulate(
    address: str | None,
    seconds: float | None,
    seed: int,
    truth_only: bool,
    lockstep: bool,
    stopping: threading.Event | None = None,
) -> None:
    """Runs until `stopping` is set, which by default a signal does."""
    stopping = stopping or stop_signal()
    highway = HighwayBridge(seed, truth_only)
    with sensorloop.connect(address, name="the simulator") as loop:
        note(f"the simulator is running; the host is vehicle {highway.host_id}")
        drive(highway, Feed(loop, note, live=False), stopping, seconds=seconds, lockstep=lockstep)
