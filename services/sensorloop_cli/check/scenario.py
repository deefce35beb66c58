"""The drive that a case names: a recording, or a simulator and what happens in it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from osi3.osi_trafficcommand_pb2 import TrafficAction, TrafficCommand
from pydantic import BeforeValidator, Field

from sensorloop.job import parse
from sensorloop.schema import Model, Words, listed, lower

Second = Annotated[float, Field(ge=-1e9, le=1e9)]
"""Counted from the drive's first sample."""
Duration = Annotated[float, Field(ge=0, le=1e9)]

MAX_SECONDS = 86_400
# Those of an algorithm will not be this high, so it cannot end a scenario's action by mistake.
FIRST_ACTION_ID = 1 << 48
_OWN_SETTINGS = {
    "highway": {"sensors", "events"},
    "sumo": {"files", "host", "vehicles", "step_ms", "events"},
    "metadrive": {"preset", "map", "traffic"},
}


class Recorded(Model):
    """Its other fields are a replay's."""

    path: Path
    channels: Words = ()
    start_s: Second | None = None
    end_s: Second | None = None
    rename: dict[str, str] = Field(default_factory=dict)
    prefix: str = ""
    clock_channel: str = ""
    clock_hz: float = 0


class Event(Model):
    at_s: Duration = 0
    vehicle: int = Field(ge=0, lt=1 << 64)
    speed: float | None = None
    lane_change: int | None = Field(default=None, ge=-100, le=100)
    duration_s: Duration = 0
    action: dict[str, Any] | None = None

    def command(self, number: int) -> TrafficCommand:
        """`number` counts the scenario's events."""
        command = TrafficCommand(traffic_participant_id={"value": self.vehicle})
        usual = {"action_header": {"action_id": {"value": FIRST_ACTION_ID + number}}}
        timing = {"duration": self.duration_s} if self.duration_s else {}
        if self.speed is not None:
            command.action.add(
                speed_action={**usual, **timing, "absolute_target_speed": self.speed}
            )
        if (lanes := self.lane_change) is not None:
            command.action.add(
                lane_change_action={**usual, **timing, "relative_target_lane": lanes}
            )
        if self.action is not None:
            command.action.append(parse(self.action, TrafficAction(), "action"))
        return command

    @pydantic.model_validator(mode="after")
    def _acts(self) -> Self:
        if not self.command(0).action:
            raise ValueError("an event needs speed, lane_change or action")
        return self


class Simulated(Model):
    type: Annotated[Literal["highway", "sumo", "metadrive"], BeforeValidator(lower)] = "highway"
    seconds: float = Field(gt=0, le=MAX_SECONDS)
    events: Annotated[tuple[Event, ...], BeforeValidator(listed)] = ()
    sensors: bool = False
    files: Annotated[tuple[Path, ...], BeforeValidator(listed)] = ()
    host: str | None = None
    vehicles: int | None = None
    step_ms: int = Field(default=50, ge=1, le=10_000)
    preset: Annotated[str, BeforeValidator(lower)] = "state"
    map: str = "7"
    traffic: float = Field(default=0.1, ge=0, le=1)

    @pydantic.model_validator(mode="after")
    def _fits(self) -> Self:
        own = _OWN_SETTINGS[self.type]
        if foreign := self.model_fields_set - own - {"type", "seconds"}:
            raise ValueError(f"{self.type} has no {min(foreign)}; it has {', '.join(sorted(own))}")
        if late := [event.at_s for event in self.events if event.at_s >= self.seconds]:
            raise ValueError(f"the event at {late[0]:g} s is after its {self.seconds:g} seconds")
        return self
