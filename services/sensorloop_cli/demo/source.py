"""What the demo publishes: the simulator's sensors, with real footage in front if there is any."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path

from sensorloop.formats.footage import Footage
from sensorloop.formats.osi_messages import JITTER_NS
from sensorloop.formats.osi_trace import read_ground_truth
from sensorloop_sim.highway import Highway
from sensorloop_sim.simulator import Simulator, Step


@dataclass(frozen=True)
class Drive:
    seconds: float
    seed: int = 0
    osi: Path | None = None
    video: Path | None = None
    labels: Path | None = None
    host_id: int | None = None


class Source:
    """Each iteration gives the same steps. Footage that runs out starts over; a trace ends."""

    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self._simulator = Simulator(drive.seed, drive.host_id)
        self.channels = dict(self._simulator.channels)
        paths = {"front/image": drive.video, "front/labels": drive.labels}
        self._footage = {name: Footage(path) for name, path in paths.items() if path}
        for name, footage in self._footage.items():
            self.channels[name] = replace(footage.channel(name), clock="simulation", rate_hz=0)
        # A bad trace shows here, before any service is started.
        next(iter(self))

    def __iter__(self) -> Iterator[Step]:
        drive = self._drive
        frames = read_ground_truth(drive.osi) if drive.osi else Highway(drive.seed)
        footage = {name: chain.from_iterable(repeat(f)) for name, f in self._footage.items()}
        end_ns = None
        for step in self._simulator.run(frames):
            if end_ns is None:
                end_ns = step.time_ns + round(drive.seconds * 1e9) - JITTER_NS
            if step.time_ns >= end_ns:
                return
            readings = [
                r._replace(payload=next(footage[r.channel]).pixels) if r.channel in footage else r
                for r in step.readings
            ]
            yield Step(step.time_ns, readings)
