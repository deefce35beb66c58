"""The built-in simulator as an adapter for the bridge core."""

from collections.abc import Iterator
from dataclasses import replace

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

from sensorloop.bridges.simulators.feed import Reading
from sensorloop.bridges.simulators.stepped import Step
from sensorloop.bridges.simulators.traffic import ANSWERS, TRUTH, UPDATE, Traffic
from sensorloop.formats.osi_messages import osi_channel
from sensorloop_sim.highway import HOST_ID, STEP_NS, Highway
from sensorloop_sim.simulator import Simulator


class HighwayBridge(Traffic):
    step_ns, host_id = STEP_NS, HOST_ID

    def __init__(self, seed: int, truth_only: bool) -> None:
        self._highway = Highway(seed)
        self._sensors = None if truth_only else Simulator(seed)
        channels = [osi_channel(UPDATE, TrafficUpdate), osi_channel(TRUTH, GroundTruth)]
        channels += self._sensors.channels.values() if self._sensors else ()
        self._named = {c.name: replace(c, rate_hz=c.rate_hz or 1e9 / STEP_NS) for c in channels}
        self.channels = [ANSWERS, *self._named.values()]

    def command(self, command: TrafficCommand) -> TrafficCommandUpdate:
        return self._highway.command(command)

    def steps(self) -> Iterator[Step]:
        highway, named = self._highway, self._named
        for readings in self._readings():
            update = Reading(named[UPDATE], highway.time_ns, highway.update().SerializeToString())
            yield Step(highway.time_ns, [*readings, update])

    def _readings(self) -> Iterator[list[Reading]]:
        highway, named = self._highway, self._named
        if self._sensors:
            for _, readings in self._sensors.run(highway):
                yield [Reading(named[name], time_ns, data) for name, time_ns, data in readings]
        else:
            for truth in highway:
                yield [Reading(named[TRUTH], highway.time_ns, truth.SerializeToString())]
