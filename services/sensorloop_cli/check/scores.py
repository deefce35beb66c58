"""A bound on a score: of OSI detections against the ground truth, or by the user's function."""

import glob
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydantic
from pydantic import Field

from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import TRUTHS, MessageType, type_named
from sensorloop.formats.osi_trace import Trace
from sensorloop.rec.recording import Recording
from sensorloop.schema import lower
from sensorloop_cli.check.assertions import Bounded
from sensorloop_cli.check.evidence import Evidence
from sensorloop_cli.check.results import Verdict
from sensorloop_cli.check.scenario import Duration
from sensorloop_runtime import user_code

OSI_SCORES = (
    "precision",
    "recall",
    "missed",
    "false_positives",
    "id_switches",
    "position_rmse",
    "velocity_rmse",
)


class OsiScore(Bounded):
    score: str
    channel: str
    truth: str = ""
    rig: dict[str, Any] = Field(default_factory=dict)
    stationary: bool = False
    min_share: float = Field(default=0, ge=0, lt=1)
    max_gap_s: Duration = 1

    @property
    def statement(self) -> str:
        return f"{self.score} of {self.channel} {self.bounds}"

    @property
    def channels(self) -> list[str]:
        return [self.channel]

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        from osi3.osi_sensordata_pb2 import SensorData

        from sensorloop_osi.pairing import Pairing
        from sensorloop_osi.rig import as_rig
        from sensorloop_osi.scoring import Score

        start_ns, end_ns = self._window(evidence)
        truths = [self.truth] if self.truth else osi_channels(evidence, TRUTHS)
        source = evidence.channel(self.channel).source
        if len(truths := [source] if source in truths else truths) != 1:
            raise InvalidError(f"set truth to the channel of ground truth: {', '.join(truths)}")
        world = evidence.as_stamped(truths, evidence.drive.start_ns, None)
        first_ns = evidence.drive.start_ns if start_ns is None else start_ns
        found = evidence.as_stamped([self.channel], first_ns, end_ns, self.delivered)
        score = Score(
            "stationary_object" if self.stationary else "moving_object", (), self.min_share
        )
        traces = trace_of(world, truths[0], TRUTHS), trace_of(found, self.channel, [SensorData])
        for pair in Pairing(*traces, as_rig(self.rig)):
            score.add(pair)
        if not score.measurements or (value := score.report()[lower(self.score)]) is None:
            return Verdict("", False, f"{score.measurements} measurements give no {self.score}")
        verdict = self._bounded(value, f"over {score.measurements:,} measurements")
        return (
            verdict.passed and self._silence(evidence, world, found, first_ns, end_ns)
        ) or verdict

    def _silence(
        self,
        evidence: Evidence,
        world: Recording,
        found: Recording,
        first_ns: int,
        end_ns: int | None,
    ) -> Verdict | None:
        """Only measurements are scored, so a detector that stops would keep its score."""
        start_ns, last_ns = world.span() or (0, 0)
        edges = max(start_ns, first_ns), last_ns if end_ns is None else min(last_ns, end_ns)
        times = np.sort(np.clip([*edges, *(s.time_ns for s in found.samples())], *edges))
        if not len(gaps := np.flatnonzero(np.diff(times) > round(self.max_gap_s * 1e9))):
            return None
        begin, end = (evidence.drive.axis.seconds(times.item(gaps[0] + n)) for n in (0, 1))
        detail = f"no measurement from {begin:.3f} to {end:.3f} s; max_gap_s is {self.max_gap_s:g}"
        return Verdict("", False, detail, begin)

    @pydantic.field_validator("score")
    @classmethod
    def _known_score(cls, score: str) -> str:
        if lower(score) not in OSI_SCORES:
            raise ValueError(f"it is FILE.py:FUNCTION, or one of {', '.join(OSI_SCORES)}")
        return score


class OwnScore(Bounded):
    score: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @property
    def statement(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"{self.score}{f'({given})' if given else ''} {self.bounds}"

    def prepare(self, folder: Path) -> None:
        user_code.load(self.score, folder, "score")

    def _judge(self, evidence: Evidence, folder: Path) -> Verdict:
        function = user_code.load(self.score, folder, "score")
        # Its own, which it may close.
        run, drive = Recording(evidence.run.path), Recording(evidence.world.path)
        with run, drive, user_code.blamed(f"the score {self.score}"):
            value = function(run, drive, **self.arguments)
        if not isinstance(value, Real):
            raise InvalidError(f"{self.score} gave a {type(value).__name__}, not a number")
        return self._bounded(float(value))

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        if given := self.model_fields_set & {"start_s", "end_s", "delivered"}:
            raise ValueError(f"a function gets the whole run, so {min(given)} does not apply")
        return self


def score_of(fields: Mapping[str, Any]) -> type[OsiScore | OwnScore]:
    return OwnScore if ":" in str(fields["score"]) else OsiScore


def osi_channels(evidence: Evidence, kinds: Iterable[MessageType]) -> list[str]:
    schemas = {name: evidence.channel(name).schema for name in evidence.names}
    return [name for name, schema in schemas.items() if schema and type_named(schema.name) in kinds]


def trace_of(recording: Recording, name: str, kinds: Iterable[MessageType]) -> Trace:
    """Without a schema, the channel is taken for the first of `kinds`."""
    schema, kinds = recording.channels[name].schema, list(kinds)
    if (kind := type_named(schema.name) if schema else kinds[0]) not in kinds or not kind:
        raise InvalidError(f"{name} holds no {' or '.join(each.__name__ for each in kinds)}")
    if not any(summary.count for summary in recording.summary() if summary.channel.name == name):
        raise InvalidError(f"{name} has no samples")
    pattern = glob.escape(name)
    return Trace(
        Path(name), name, kind, lambda: (bytes(s.payload) for s in recording.samples(pattern))
    )
