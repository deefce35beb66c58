"""`simulate`: the built-in simulator as a participant on the bus."""

import sys
import threading
import time
from collections.abc import Iterator

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

import sensorloop
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS, nanoseconds, osi_channel, parse
from sensorloop_cli.output import printable
from sensorloop_cli.signals import stop_signal
from sensorloop_sim.highway import HOST_ID, STEP_NS, Highway
from sensorloop_sim.simulator import TRUTH, Reading, Simulator, Step

# A channel has one publisher, so each program that commands takes a name that starts so.
COMMANDS = "traffic/command", "traffic/command/*"
UPDATE, ANSWER = "traffic/update", "traffic/command_update"
CHECK_SECONDS = 0.1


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
    highway = Highway(seed)
    channels = [osi_channel(UPDATE, TrafficUpdate), osi_channel(ANSWER, TrafficCommandUpdate)]
    if truth_only:
        channels.append(osi_channel(TRUTH, GroundTruth, rate_hz=1e9 / STEP_NS))
        steps = _truth(highway)
    else:
        simulator = Simulator(seed)
        channels += simulator.channels.values()
        steps = simulator.run(highway)
    with sensorloop.connect(address, name="the simulator") as loop:
        commands = loop.subscribe(COMMANDS)
        publishers = {channel.name: loop.publisher(channel) for channel in channels}
        print(f"the simulator is running; the host is vehicle {HOST_ID}", file=sys.stderr)

        def obey(wait: float) -> bool:
            """Carries out a command if one comes. True for the host's answer to the last frame."""
            if not commands.wait(wait):
                return False
            sample = next(commands)
            try:
                command = parse(TrafficCommand, bytes(sample.payload))
            except InvalidError as error:
                print(printable(f"{sample.channel} is skipped: {error}"), file=sys.stderr)
                return False
            if (answer := highway.command(command)).dismissed_action:
                publishers[ANSWER].send(answer.SerializeToString(), highway.time_ns)
            current = nanoseconds(command.timestamp) >= highway.time_ns - JITTER_NS
            return current and command.traffic_participant_id.value == HOST_ID

        started = time.monotonic()
        for time_ns, readings in steps:
            for name, measured_ns, payload in readings:
                publishers[name].send(payload, measured_ns)
            publishers[UPDATE].send(highway.update().SerializeToString(), time_ns)
            if seconds is not None and time_ns + STEP_NS >= seconds * 1e9 - JITTER_NS:
                return
            if lockstep:
                while not (stopping.is_set() or obey(CHECK_SECONDS)):
                    pass
            else:
                # Even a simulator that is behind its time takes commands for a moment.
                until = max(started + (time_ns + STEP_NS) / 1e9, time.monotonic() + 0.001)
                while (left := until - time.monotonic()) > 0:
                    obey(left)
            if stopping.is_set():
                return


def _truth(highway: Highway) -> Iterator[Step]:
    for truth in highway:
        yield Step(highway.time_ns, [Reading(TRUTH, highway.time_ns, truth.SerializeToString())])
