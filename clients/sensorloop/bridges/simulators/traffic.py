"""Simulators whose vehicles obey OSI's TrafficCommand."""

from abc import abstractmethod

from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate

from sensorloop.bridges.simulators.feed import Outlet, Reading
from sensorloop.bridges.simulators.stepped import Stepped
from sensorloop.formats.osi_messages import JITTER_NS, nanoseconds, osi_channel
from sensorloop.protobuf import parse
from sensorloop.sample import Sample

TRUTH, UPDATE = "truth", "traffic/update"
ANSWERS = osi_channel("traffic/command_update", TrafficCommandUpdate)


class Traffic(Stepped):
    # A channel has one publisher, so each program that commands takes a name that starts so.
    inputs = "traffic/command", "traffic/command/*"
    host_id: int | None

    @abstractmethod
    def command(self, command: TrafficCommand) -> TrafficCommandUpdate:
        """Starts the actions from the last step on. The answer has that step's time."""

    def receive(self, sample: Sample, feed: Outlet) -> bool:
        command = parse(TrafficCommand, bytes(sample.payload))
        answer = self.command(command)
        now_ns = nanoseconds(answer.timestamp)
        if answer.dismissed_action:
            feed.announce(Reading(ANSWERS, now_ns, answer.SerializeToString()))
        current = nanoseconds(command.timestamp) >= now_ns - JITTER_NS
        return current and bool(command.traffic_participant_id.value == self.host_id)
