"""What OSI's TrafficCommand makes a vehicle do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_trafficcommand_pb2 import TrafficAction

from sensorloop.formats.osi_messages import nanoseconds
from sensorloop.geometry import Floats
from sensorloop_sim.vehicle import LANES, Vehicle

MAX_SPEED = 100.0
MAX_COORDINATE = 1e7
# Where an action leaves it open: in m/s², and in s.
USUAL_ACCELERATION, USUAL_LANE_CHANGE = 2.5, 3.0
MIN_STEERING_SPEED = 1.0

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


class Trajectory(NamedTuple):
    """Rows of time, x, y and yaw; the yaw is NaN where it is the direction of travel."""

    action: int
    points: Floats


def action_id(action: TrafficAction) -> int:
    return int(next((part.action_header.action_id.value for _, part in action.ListFields()), 0))


class Orders:
    """One vehicle's running actions. A new one replaces those that steer the same thing.

    A commanded speed is held, whatever is ahead, until its action is ended or aborted.
    """

    def __init__(self, vehicle: Vehicle) -> None:
        self._vehicle = vehicle
        self._speed: Change | None = None
        self._lane: Change | None = None
        self._trajectory: Trajectory | None = None
        self._teleported = False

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

    def drive(self, now: float, seconds: float, wish: float) -> None:
        """Moves the vehicle on to `now`. `wish` is its driver's own acceleration."""
        it = self._vehicle
        speed, sideways, yaw = it.speed, it.sideways, it.yaw
        if self._trajectory:
            self._along_trajectory(self._trajectory, now)
        else:
            it.speed = self._speed.at(now) if self._speed else max(0.0, speed + wish * seconds)
            distance = 0.0 if self._teleported else (speed + it.speed) / 2 * seconds
            it.x += distance * math.cos(it.heading)
            if self._lane and it.speed < MIN_STEERING_SPEED:
                # A lane change waits while the vehicle stands.
                self._lane = self._lane._replace(start=self._lane.start + seconds)
            y = self._lane.at(now) if self._lane else it.y + distance * math.sin(it.heading)
            # A step is a jump, and gives the vehicle no velocity.
            it.sideways = (y - it.y) / seconds if self._lane and self._lane.seconds else 0.0
            it.y = y
        self._teleported = False
        it.acceleration = (it.speed - speed) / seconds
        it.sideways_acceleration = (it.sideways - sideways) / seconds
        it.turn_rate = math.remainder(it.yaw - yaw, math.tau) / seconds

    def _change_speed(self, action: Any, number: int, now: float) -> None:
        before, after = self._vehicle.speed, action.absolute_target_speed
        if not 0 <= after <= MAX_SPEED:
            raise Dismissal(f"a speed is from 0 to {MAX_SPEED:g} m/s, not {after:g}")
        seconds = _duration(action, (before + after) / 2, abs(after - before) / USUAL_ACCELERATION)
        shape = action.dynamics_shape or TrafficAction.DYNAMICS_SHAPE_LINEAR
        self._speed, self._trajectory = Change(number, now, seconds, shape, before, after), None

    def _change_lane(self, action: Any, number: int, now: float) -> None:
        it = self._vehicle
        if it.lane is None or abs(it.heading) > 0.5:
            raise Dismissal("the vehicle is not driving along a lane")
        # +1 is to the right, and lanes count from there.
        if not 0 <= (lane := it.lane - action.relative_target_lane) < len(LANES):
            side = "right" if lane < 0 else "left"
            raise Dismissal(f"there is no lane {abs(lane - it.lane)} to the {side}")
        seconds = _duration(action, it.speed, USUAL_LANE_CHANGE)
        if seconds and max(it.speed, self._speed.after if self._speed else 0) < MIN_STEERING_SPEED:
            raise Dismissal("a vehicle that stands cannot change lanes")
        it.stop_drifting()
        it.heading, it.facing = 0.0, None
        shape = action.dynamics_shape or TrafficAction.DYNAMICS_SHAPE_SINUSOIDAL
        self._lane = Change(number, now, seconds, shape, it.y, LANES[lane][0])
        self._trajectory = None

    def _teleport(self, action: Any, number: int, now: float) -> None:
        """The vehicle is at the place in the next frame, at the speed that it had."""
        it = self._vehicle
        x, y, yaw = _place(action)
        it.stop_drifting()
        it.heading = yaw if action.HasField("orientation") else it.heading
        it.x, it.y, it.facing, it.sideways = x, y, None, 0.0
        self._lane, self._trajectory = None, None
        self._teleported = True

    def _follow(self, action: Any, number: int, now: float) -> None:
        it, given = self._vehicle, action.trajectory_point
        times = [nanoseconds(point.timestamp) / 1e9 for point in given]
        if not times or times[-1] <= now:
            raise Dismissal(f"the trajectory has no point after {now:g} s, the simulation's time")
        if not (np.diff(times) > 0).all():
            raise Dismissal("the times of a trajectory's points have to rise")
        points = np.column_stack([times, [_place(point) for point in given]])
        if (np.hypot(*np.diff(points[:, 1:3], axis=0).T) > MAX_SPEED * np.diff(times)).any():
            raise Dismissal(f"the trajectory is faster than {MAX_SPEED:g} m/s")
        it.stop_drifting()
        if times[0] > now:
            points = np.vstack([(now, it.x, it.y, it.yaw), points])
        points[:, 3] = np.unwrap(points[:, 3]) if action.constrain_orientation else np.nan
        self._speed, self._lane, self._trajectory = None, None, Trajectory(number, points)

    def _release(self, action: Any, number: int, now: float) -> None:
        targets = {target.value for target in action.target_action_id}
        if self._speed and self._speed.action in targets:
            self._speed = None
        if self._lane and self._lane.action in targets:
            self._lane = None
        if self._trajectory and self._trajectory.action in targets:
            self._trajectory = None

    def _along_trajectory(self, trajectory: Trajectory, now: float) -> None:
        it, (times, *values) = self._vehicle, trajectory.points.T
        it.x, it.y, yaw = (float(np.interp(now, times, column)) for column in values)
        end = min(max(int(np.searchsorted(times, now - 1e-9)), 1), len(times) - 1)
        duration, dx, dy, _ = (trajectory.points[end] - trajectory.points[end - 1]).tolist()
        it.speed, it.sideways = math.hypot(dx, dy) / duration, 0.0
        it.heading = math.atan2(dy, dx) if it.speed else it.heading
        it.facing = None if math.isnan(yaw) else yaw
        if now >= times[-1] - 1e-9:
            # It goes straight on from the last point, as fast as it came.
            beyond = max(now - float(times[-1]), 0.0) / duration
            it.x, it.y = it.x + dx * beyond, it.y + dy * beyond
            step = TrafficAction.DYNAMICS_SHAPE_STEP
            self._speed = Change(trajectory.action, now, 0, step, it.speed, it.speed)
            self._trajectory = None


def _duration(action: Any, mean_speed: float, usual: float) -> float:
    """In OSI, a duration or distance of 0 is no constraint."""
    seconds, distance = float(action.duration), float(action.distance)
    if not (0 <= seconds < math.inf and 0 <= distance < math.inf):
        raise Dismissal("duration and distance have to be finite, and 0 or more")
    if action.dynamics_shape == TrafficAction.DYNAMICS_SHAPE_STEP:
        return 0.0
    if seconds and distance and not math.isclose(seconds * mean_speed, distance, rel_tol=0.1):
        raise Dismissal(f"in {seconds:g} s it goes {seconds * mean_speed:.3g} m, not {distance:g}")
    return seconds or (distance / mean_speed if distance and mean_speed else usual)


def _place(state: Any) -> tuple[float, float, float]:
    """x, y and yaw. The road is flat, and decides the rest."""
    place = state.position.x, state.position.y, state.orientation.yaw
    if not (state.HasField("position") and all(abs(value) < MAX_COORDINATE for value in place)):
        raise Dismissal(f"it needs a position within {MAX_COORDINATE:g} m of the origin")
    return place
