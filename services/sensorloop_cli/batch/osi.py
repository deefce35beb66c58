"""The steps on OSI traces, and on the OSI channels of recordings."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from sensorloop_cli.batch.sources import with_imports
from sensorloop_cli.batch.step import File, Outcome, Step, Work

_SCORES = ("precision", "recall", "position_rmse")


class _WithRig(Step):
    short: ClassVar[str] = "rig"

    rig: File | None = None
    host_id: int | None = Field(default=None, ge=0, le=2**64 - 2)
    channel: str = ""

    def prepare(self) -> Iterable[Path]:
        from sensorloop_osi.rig import read_rig, sensors_of

        if not self.rig:
            return ()
        models = (sensor.model.rpartition(":")[0] for sensor in sensors_of(read_rig(self.rig)))
        return with_imports(self.rig.parent / f"{m.removesuffix('.py')}.py" for m in models if m)


class Sense(_WithRig):
    kind: ClassVar[str] = "osi sense"

    seed: int | None = Field(default=None, ge=0, le=2**64 - 1)
    views: bool = False

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.osi.sense import sense
        from sensorloop_cli.osi.setup import Setup

        setup = Setup(work.input, self.channel, self.rig, self.seed, self.host_id)
        out = work.file("mcap")
        report = sense(setup, out, out if self.views else None, False)
        measurements = sum(sensor["measurements"] for sensor in report["sensors"])
        return Outcome({"frames": report["frames"], "measurements": measurements}, out)


class Evaluate(_WithRig):
    kind: ClassVar[str] = "osi evaluate"

    detections: str = ""
    stationary: bool = False
    ranges: str = "25,50,100,200"
    min_visible_share: float = Field(default=0, ge=0, le=1)

    def references(self) -> Iterable[str]:
        return filter(None, [self.detections])

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.osi.evaluate import evaluate
        from sensorloop_cli.osi.setup import Setup

        setup = Setup(work.input, self.channel, self.rig, None, self.host_id)
        detections = work.products[self.detections] if self.detections else work.input
        report = evaluate(setup, detections, self.stationary, self.ranges, self.min_visible_share)
        sensors = report["sensors"]
        values = {
            f"{sensor['name']}.{score}" if len(sensors) > 1 else score: sensor[score]
            for sensor in sensors
            for score in _SCORES
        }
        return Outcome(values, report=report)


class Validate(Step):
    kind: ClassVar[str] = "osi validate"

    strict: bool = False
    channel: str = ""

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.osi.inspect import examine, objection

        result = examine(work.input, "", self.channel)
        values = {name: result[name] for name in ("errors", "warnings")}
        return Outcome(values, failure=objection(work.input, result, self.strict), report=result)
