"""Sensing a channel on the bus."""

import hashlib
from contextlib import suppress
from pathlib import Path

from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.bus.connection import Connection
from sensorloop.channel import Calibration, Channel, checked_name
from sensorloop.errors import Error, InvalidError, file_errors
from sensorloop.formats.osi_messages import (
    COMPLETE,
    RUN,
    TRUTHS,
    MessageType,
    osi_channel,
    type_named,
    types_that_fit,
)
from sensorloop.formats.osi_world import WorldStream
from sensorloop.sample import Sample
from sensorloop_osi.metrics import counted
from sensorloop_osi.plugin import Finder
from sensorloop_osi.rig import Sensor
from sensorloop_osi.session import Measurement, Session
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Result, Transform

VIEW_SUFFIX = "view"
LATCH_SECONDS = 2.0


class Memory:
    """Keeps on disk what a simulator has said only once, for the job's next start."""

    def __init__(self, folder: Path, truth: Channel) -> None:
        self.path = folder / "static"
        self._run = hashlib.sha256(truth.metadata.get(RUN, "").encode()).digest()
        self._saved: object = None

    def recall(self, worlds: WorldStream) -> None:
        # Without it the job is one that has joined late, and says what it lacks.
        with suppress(OSError, Error):
            if (saved := self.path.read_bytes()).startswith(self._run):
                worlds.recall(saved.removeprefix(self._run))

    def keep(self, worlds: WorldStream, first: bool) -> None:
        """A simulator that repeats everything in each frame causes one write only."""
        content = worlds.static, worlds.host_id
        if content != self._saved and (first or worlds.relies_on_memory()):
            draft = self.path.with_suffix(".new")
            with file_errors(self.path):
                self.path.parent.mkdir(exist_ok=True)
                draft.write_bytes(self._run + worlds.remembered())
                draft.replace(self.path)
            self._saved = content


def _latched_content(loop: Connection, truth: Channel) -> bytes | None:
    """What the frames leave out, if a bridge has latched it for this run of its simulator."""
    name, run = f"{truth.name}/static", truth.metadata.get(RUN)
    if run and any(c.channel.name == name and c.samples for c in loop.channels().channels):
        with loop.subscribe(name, latest=True) as latch:
            if latch.wait(LATCH_SECONDS) and (sample := next(latch)).info.metadata.get(RUN) == run:
                return bytes(sample.payload)
    return None


class ChannelSession:
    """From one publisher's frames to a channel for each sensor."""

    def __init__(self, session: Session, memory: Memory, loop: Connection, truth: Channel) -> None:
        self._session, self._memory, self._loop, self._first = session, memory, loop, True
        self._complete = COMPLETE.items() <= truth.metadata.items()
        self._kind = type_named(truth.schema.name) if truth.schema else None
        if self._kind not in TRUTHS and (truth.schema or truth.encoding not in ("protobuf", "raw")):
            holds = truth.schema.name if truth.schema else truth.encoding
            raise InvalidError(f"{truth.name} holds {holds}, not osi3.GroundTruth or SensorView")
        self._outputs = {
            sensor.name: (
                _output(truth, sensor, sensor.name, SensorData),
                _output(truth, sensor, f"{sensor.name}/{VIEW_SUFFIX}", SensorView),
            )
            for sensor in session.sensors
        }

    def process(self, sample: Sample, after_gap: bool) -> list[Result]:
        frame, worlds = bytes(sample.payload), self._session.scenes.worlds
        first, self._first = self._first, False
        if first and not self._complete:
            if (static := _latched_content(self._loop, sample.info)) is not None:
                worlds.recall(static)
            # A stream that is joined after its start is the one that this job has read before.
            elif sample.sequence:
                self._memory.recall(worlds)
        kind = self._kind or next((t for t in types_that_fit([frame]) if t in TRUTHS), TRUTHS[0])
        try:
            # A measurement that is held back must not keep its source's shared memory.
            source = sample._replace(payload=memoryview(b""))
            measurements = self._session.sense(frame, kind, source)
        finally:
            self._memory.keep(worlds, first)
        self._kind = kind
        return self._results(measurements)

    def close(self) -> list[Result]:
        return self._results(self._session.finish())

    def _results(self, measurements: list[Measurement]) -> list[Result]:
        return [
            Result(channel, payload, source=measurement.origin)
            for measurement in map(counted, measurements)
            for channel, payload in zip(
                self._outputs[measurement.sensor], (measurement.data, measurement.view), strict=True
            )
            if payload
        ]


def _output(truth: Channel, sensor: Sensor, suffix: str, message: MessageType) -> Channel:
    return osi_channel(
        f"{truth.name}/{suffix}",
        message,
        clock=truth.clock,
        clock_accuracy_ns=truth.clock_accuracy_ns,
        rate_hz=min(filter(None, (truth.rate_hz, sensor.rate_hz)), default=0),
        calibration=Calibration(sensor.position, sensor.orientation_deg)
        if sensor.mounted
        else None,
        source=truth.name,
    )


def start(models: Finder, context: JobContext) -> Transform:
    job = context.job.sense
    name = checked_name(job.channel)
    outputs = [f"{name}/{sensor.name}" for sensor in Session(job.rig, job.views, models).sensors]
    outputs += [f"{output}/{VIEW_SUFFIX}" for output in outputs if job.views]
    return Transform(
        context,
        inputs=[name],
        outputs=list(map(checked_name, outputs)),
        open_session=lambda truth: ChannelSession(
            Session(job.rig, job.views, models),
            Memory(context.own_folder, truth),
            context.loop,
            truth,
        ),
        sparse=True,
    )
