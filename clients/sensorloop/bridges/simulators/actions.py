"""What the actions of OSI's TrafficCommand ask for, whichever simulator carries them out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_trafficcommand_pb2 import TrafficAction, TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate

from sensorloop.formats.osi_messages import OSI_VERSION, nanoseconds, timestamp
from sensorloop.geometry import Floats

MAX_SPEED = 100.0
MAX_COORDINATE = 1e7
# Where an action leaves it open: in m/s², and in s.
USUAL_ACCELERATION, USUAL_LANE_CHANGE = 2.5, 3.0

# The share of a change that is done, by the share of its time.
SHAPES: dict[int, Callable[[float], float]] = {
    TrafficAction.DYNAMICS_SHAPE_LINEAR: lambda t: t,
    TrafficAction.DYNAMICS_SHAPE_CUBIC: lambda t: t * t * (3 - 2 * t),
    TrafficAction.DYNAMICS_SHAPE_SINUSOIDAL: lambda t: (1 - math.cos(math.pi * t)) / 2,
    TrafficAction.DYNAMICS_SHAPE_STEP: lambda t: 1.0,
}


class Dismissal(Exception):
    """Says why an action cannot be done."""


class Change(NamedTuple):
    """Of a speed, or of the place across the road. It keeps its last value."""

    action: int
    start: float
    seconds: float
    shape: int
    before: float
    after: float

    def at(self, now: float) -> float:
        done = min((now - self.start) / self.seconds, 1.0) if self.seconds else 1.0
        return self.before + (self.after - self.before) * SHAPES[self.shape](done)

    @classmethod
    def holding(cls, action: int, value: float) -> "Change":
        return cls(action, 0, 0, TrafficAction.DYNAMICS_SHAPE_STEP, value, value)


class Trajectory(NamedTuple):
    """Rows of time, x, y and yaw; the yaw is NaN where it is the direction of travel."""

    action: int
    points: Floats

    def at(self, now: float) -> tuple[float, float, float, float, float]:
        """x, y, yaw, and the velocity along x and y. From the last point it goes straight on."""
        times, *values = self.points.T
        x, y, yaw = (float(np.interp(now, times, column)) for column in values)
        end = min(max(int(np.searchsorted(times, now - 1e-9)), 1), len(times) - 1)
        seconds, dx, dy, _ = (self.points[end] - self.points[end - 1]).tolist()
        beyond = max(now - float(times[-1]), 0.0) / seconds
        return x + dx * beyond, y + dy * beyond, yaw, dx / seconds, dy / seconds

    def is_over(self, now: float) -> bool:
        return bool(now >= self.points[-1, 0] - 1e-9)


def action_id(action: TrafficAction) -> int:
    return int(next((part.action_header.action_id.value for _, part in action.ListFields()), 0))


class Actions(ABC):
    """One vehicle's running actions. Each method takes an action's message, its id and the time."""

    def start(self, action: TrafficAction, now: float) -> None:
        if len(parts := action.ListFields()) != 1:
            raise Dismissal(f"an action has to set one of its fields, not {len(parts)}")
        ((field, part),) = parts
        starters = {
            "speed_action": self._change_speed,
            "lane_change_action": self._change_lane,
            "teleport_action": self._teleport,
            "follow_trajectory_action": self._follow,
            "abort_actions_action": self._release,
            "end_actions_action": self._release,
        }
        if field.name not in starters:
            raise Dismissal(f"{field.name} is not supported; there are {', '.join(starters)}")
        starters[field.name](part, action_id(action), now)

    @abstractmethod
    def _change_speed(self, action: Any, number: int, now: float) -> None: ...

    @abstractmethod
    def _change_lane(self, action: Any, number: int, now: float) -> None: ...

    @abstractmethod
    def _teleport(self, action: Any, number: int, now: float) -> None: ...

    @abstractmethod
    def _follow(self, action: Any, number: int, now: float) -> None: ...

    @abstractmethod
    def _release(self, action: Any, number: int, now: float) -> None: ...


def carry_out(
    command: TrafficCommand, time_ns: int, actions_of: Callable[[int], Actions | None]
) -> TrafficCommandUpdate:
    """The answer lists the actions that cannot be done."""
    number = command.traffic_participant_id.value
    answer = TrafficCommandUpdate(version=OSI_VERSION, timestamp=timestamp(time_ns))
    answer.traffic_participant_id.value = number
    for action in command.action:
        try:
            if (actions := actions_of(number)) is None:
                raise Dismissal(f"there is no vehicle {number}")
            actions.start(action, time_ns / 1e9)
        except Dismissal as reason:
            dismissed = answer.dismissed_action.add(failure_reason=str(reason))
            dismissed.dismissed_action_id.value = action_id(action)
    return answer


def speed_change(action: Any, number: int, now: float, before: float) -> Change:
    after = action.absolute_target_speed
    if not 0 <= after <= MAX_SPEED:
        raise Dismissal(f"a speed is from 0 to {MAX_SPEED:g} m/s, not {after:g}")
    seconds = duration_of(action, (before + after) / 2, abs(after - before) / USUAL_ACCELERATION)
    shape = action.dynamics_shape or TrafficAction.DYNAMICS_SHAPE_LINEAR
    return Change(number, now, seconds, shape, before, after)


def lane_after(action: Any, lane: int, lanes: int) -> int:
    """Lanes count from the right, and an action's +1 is to the right."""
    if not 0 <= (target := lane - int(action.relative_target_lane)) < lanes:
        side = "right" if target < 0 else "left"
        raise Dismissal(f"there is no lane {abs(target - lane)} to the {side}")
    return target


def trajectory_of(
    action: Any, number: int, now: float, here: Callable[[], tuple[float, float, float]]
) -> Trajectory:
    """`here` gives the vehicle's x, y and yaw, and is asked once the action is found good."""
    given = action.trajectory_point
    times = [nanoseconds(point.timestamp) / 1e9 for point in given]
    if not times or times[-1] <= now:
        raise Dismissal(f"the trajectory has no point after {now:g} s, the simulation's time")
    if not (np.diff(times) > 0).all():
        raise Dismissal("the times of a trajectory's points have to rise")
    points = np.column_stack([times, [place_of(point) for point in given]])
    if (np.hypot(*np.diff(points[:, 1:3], axis=0).T) > MAX_SPEED * np.diff(times)).any():
        raise Dismissal(f"the trajectory is faster than {MAX_SPEED:g} m/s")
    start = now, *here()
    if times[0] > now:
        points = np.vstack([start, points])
    points[:, 3] = np.unwrap(points[:, 3]) if action.constrain_orientation else np.nan
    return Trajectory(number, points)


def duration_of(action: Any, mean_speed: float, usual: float) -> float:
    """In OSI, a duration or distance of 0 is no constraint."""
    seconds, distance = float(action.duration), float(action.distance)
    if not (0 <= seconds < math.inf and 0 <= distance < math.inf):
        raise Dismissal("duration and distance have to be finite, and 0 or more")
    if action.dynamics_shape == TrafficAction.DYNAMICS_SHAPE_STEP:
        return 0.0
    if seconds and distance and not math.isclose(seconds * mean_speed, distance, rel_tol=0.1):
        raise Dismissal(f"in {seconds:g} s it goes {seconds * mean_speed:.3g} m, not {distance:g}")
    return seconds or (distance / mean_speed if distance and mean_speed else usual)


def place_of(state: Any) -> tuple[float, float, float]:
    """x, y and yaw. The road is flat, and decides the rest."""
    place = state.position.x, state.position.y, state.orientation.yaw
    if not (state.HasField("position") and all(abs(value) < MAX_COORDINATE for value in place)):
        raise Dismissal(f"it needs a position within {MAX_COORDINATE:g} m of the origin")
    return place
