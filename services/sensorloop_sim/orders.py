"""What OSI's TrafficCommand makes a vehicle on the highway do."""

import math
from typing import Any

from osi3.osi_trafficcommand_pb2 import TrafficAction

from sensorloop.bridges.simulators.actions import (
    USUAL_LANE_CHANGE,
    Actions,
    Change,
    Dismissal,
    Trajectory,
    duration_of,
    lane_after,
    place_of,
    speed_change,
    trajectory_of,
)
from sensorloop_sim.vehicle import LANES, Vehicle

MIN_STEERING_SPEED = 1.0


class Orders(Actions):
    """One vehicle's running actions. A new one replaces those that steer the same thing.

    A commanded speed is held, whatever is ahead, until its action is ended or aborted.
    """

    def __init__(self, vehicle: Vehicle) -> None:
        self._vehicle = vehicle
        self._speed: Change | None = None
        self._lane: Change | None = None
        self._trajectory: Trajectory | None = None
        self._teleported = False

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
        self._speed = speed_change(action, number, now, self._vehicle.speed)
        self._trajectory = None

    def _change_lane(self, action: Any, number: int, now: float) -> None:
        it = self._vehicle
        if it.lane is None or abs(it.heading) > 0.5:
            raise Dismissal("the vehicle is not driving along a lane")
        lane = lane_after(action, it.lane, len(LANES))
        seconds = duration_of(action, it.speed, USUAL_LANE_CHANGE)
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
        x, y, yaw = place_of(action)
        it.stop_drifting()
        it.heading = yaw if action.HasField("orientation") else it.heading
        it.x, it.y, it.facing, it.sideways = x, y, None, 0.0
        self._lane, self._trajectory = None, None
        self._teleported = True

    def _follow(self, action: Any, number: int, now: float) -> None:
        def here() -> tuple[float, float, float]:
            self._vehicle.stop_drifting()
            return self._vehicle.x, self._vehicle.y, self._vehicle.yaw

        self._trajectory = trajectory_of(action, number, now, here)
        self._speed = self._lane = None

    def _release(self, action: Any, number: int, now: float) -> None:
        targets = {target.value for target in action.target_action_id}
        if self._speed and self._speed.action in targets:
            self._speed = None
        if self._lane and self._lane.action in targets:
            self._lane = None
        if self._trajectory and self._trajectory.action in targets:
            self._trajectory = None

    def _along_trajectory(self, trajectory: Trajectory, now: float) -> None:
        it = self._vehicle
        it.x, it.y, yaw, vx, vy = trajectory.at(now)
        it.speed, it.sideways = math.hypot(vx, vy), 0.0
        it.heading = math.atan2(vy, vx) if it.speed else it.heading
        it.facing = None if math.isnan(yaw) else yaw
        if trajectory.is_over(now):
            self._speed, self._trajectory = Change.holding(trajectory.action, it.speed), None
