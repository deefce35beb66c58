"""A simulator as a drive: it is stepped here, so that faults lie between it and the algorithm."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate

from sensorloop.batch import PUBLISH, TIME, Batch
from sensorloop.bridges.simulators.feed import Outlet, Reading
from sensorloop.bridges.simulators.stepped import Stepped
from sensorloop.bridges.simulators.traffic import ANSWERS, Traffic
from sensorloop.channel import Channel, matches
from sensorloop.errors import Error, InvalidError
from sensorloop.formats.osi_messages import JITTER_NS
from sensorloop.rec.recording import Recording
from sensorloop.rec.writer import Writer
from sensorloop.sample import Sample, Unpacker
from sensorloop.sender import Sender, Sink, UnlimitedSender
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_cli.check.conductor import Conductor
from sensorloop_cli.check.drive import Drive
from sensorloop_cli.check.scenario import Event, Simulated
from sensorloop_replay.cues import POSITION, Cues
from sensorloop_replay.timeline import Axis, after

# The host time at which every simulation begins: 2000-01-01, so that no run differs by its date.
EPOCH_NS = 946_684_800 * 10**9


class _Readings(Outlet, Sink):
    """Keeps what a simulator publishes as batches, in that order."""

    def __init__(self) -> None:
        Outlet.__init__(self, note=lambda _: None)
        Sink.__init__(self)
        self.channels: list[Channel] = []
        self.batches: list[Batch] = []
        self.refusal = ""
        """Why the first action that it has dismissed was."""

    def announce(self, event: Reading) -> None:
        super().announce(event)
        if event.channel is ANSWERS and not self.refusal:
            answer = TrafficCommandUpdate.FromString(bytes(event.payload))
            self.refusal = answer.dismissed_action[0].failure_reason

    def sender(self, channel: Channel, old: Sender | None) -> Sender:
        self.channels.append(channel)
        return UnlimitedSender(channel, self)

    def emit(self, group: list[tuple[Sender, Batch]]) -> None:
        self.batches += [batch._replace(data=memoryview(bytes(batch.data))) for _, batch in group]
        group.clear()


class SimulatedDrive(Drive):
    def __init__(
        self, scenario: Simulated, folder: Path, path: Path, faults: Sequence[Fault], seed: int
    ) -> None:
        """The scenario's files are found from `folder`, and the drive is recorded at `path`."""
        self._scenario, self._seed, self._readings = scenario, seed, _Readings()
        self._commands: list[Sample] = []
        self._unpacker, self._commanded = Unpacker(), False
        with ExitStack() as stack:
            self._simulator = _started(scenario, folder, seed, stack)
            self.inputs = self._simulator.inputs
            for channel in self._simulator.channels:
                self._readings.open(channel)
            self.channels = list(self._readings.channels)
            self.names = {channel.name: channel.name for channel in self.channels}
            steps = self._simulator.steps()
            if not (first := next(steps, None)):
                raise InvalidError(f"{scenario.type} has ended before its first step")
            self._steps, self.start_ns = chain([first], steps), first.time_ns
            last_ns = after(first.time_ns, scenario.seconds, "seconds") - JITTER_NS - 1
            self.axis = Axis(first.time_ns, last_ns, {})
            self.offsets = {"simulation": EPOCH_NS}
            self.inject(faults, seed, None)
            pictures = any(channel.width for channel in self.channels)
            self._writer = stack.enter_context(Writer(path, compress=pictures))
            self._writer.relate_clock("simulation", 0, EPOCH_NS)
            self._writer.declare(self.channels)
            self._stack = stack.pop_all()

    def recording(self) -> Recording:
        self._writer.close()
        return self._stack.enter_context(Recording(self._writer.path))

    def notes(self) -> list[str]:
        """A host that nobody steers has a driver of its own, who brakes well."""
        if not self._commanded:
            return [f"nothing came on {self.inputs[0]}, so the simulator drove the host itself"]
        refusal = self._readings.refusal
        return [f"the simulator has dismissed an action: {refusal}"] if refusal else []

    def describe(self) -> dict[str, Any]:
        return {"simulator": self._scenario.type}

    def close(self) -> None:
        self._stack.close()

    def _play(self, conductor: Conductor, channels: Sequence[Channel]) -> None:
        played, floor_ns = {channel.name for channel in channels}, self.start_ns
        events = deque(sorted(enumerate(self._scenario.events), key=lambda pair: pair[1].at_s))
        conductor.listeners.append(self._hear)
        for now_ns, readings, _ in self._steps:
            for reading in readings:
                self._readings.publish(reading)
            batches, self._readings.batches = self._readings.batches, []
            for batch in batches:
                batch.rows[:, PUBLISH] = batch.rows[:, TIME] + EPOCH_NS
            self._writer.write(batches)
            cues = Cues.of([batch for batch in batches if batch.channel.name in played])
            cues.rows[:, POSITION] = np.clip(cues.rows[:, TIME], floor_ns, now_ns)
            self._deliver(conductor, Cues.merged([cues], POSITION), floor_ns := now_ns)
            conductor.catch_up()
            if now_ns + self._simulator.step_ns > self.axis.last_ns:
                return
            while events and events[0][1].at_s <= self.axis.seconds(now_ns + JITTER_NS):
                self._stage(*events.popleft())
            self._obey()
        self.axis.last_ns = floor_ns
        self.ending = self._simulator.ending or "the host has arrived, or the scenario is over"

    def _hear(self, batch: Batch, of_drive: bool) -> None:
        if not of_drive and matches(batch.channel.name, self.inputs):
            self._commands += self._unpacker.samples(batch)
            self._commanded = True

    def _obey(self) -> None:
        commands, self._commands = self._commands, []
        for sample in commands:
            try:
                self._simulator.receive(sample, self._readings)
            except InvalidError as error:
                raise Error(f"the simulator cannot use {sample.channel}: {error}") from None

    def _stage(self, number: int, event: Event) -> None:
        assert isinstance(self._simulator, Traffic)
        for dismissed in self._simulator.command(event.command(number)).dismissed_action:
            raise InvalidError(f"simulator.events.{number}: {dismissed.failure_reason}")


def _started(scenario: Simulated, folder: Path, seed: int, stack: ExitStack) -> Stepped:
    if scenario.type == "sumo":
        from sensorloop.bridges.simulators.sumo.bridge import Sumo
        from sensorloop.bridges.simulators.sumo.scenario import USUAL_VEHICLES

        files = [folder / file for file in scenario.files]
        count = USUAL_VEHICLES if scenario.vehicles is None else scenario.vehicles
        return stack.enter_context(
            Sumo(files, host=scenario.host, step_ms=scenario.step_ms, seed=seed, vehicles=count)
        )
    if scenario.type == "metadrive":
        from sensorloop.bridges.simulators.metadrive.bridge import MetaDrive
        from sensorloop.bridges.simulators.metadrive.presets import PRESETS

        if not (sensors := PRESETS.get(scenario.preset)):
            raise InvalidError(f"simulator.preset is one of {', '.join(PRESETS)}")
        return stack.enter_context(MetaDrive(sensors, scenario.map, scenario.traffic, seed))
    from sensorloop_sim.bridge import HighwayBridge

    return HighwayBridge(seed, truth_only=not scenario.sensors)
