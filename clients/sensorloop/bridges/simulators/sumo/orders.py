"""What OSI's TrafficCommand makes a vehicle in SUMO do."""

import math
from typing import Any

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
from sensorloop.bridges.simulators.sumo.bodies import Bodies
from sensorloop.bridges.simulators.sumo.library import REFUSALS, libsumo

# SUMO's bit sets. No check of speed, gap or right of way; no lane change but those that the route
# needs and those that are asked for; and the very place that is asked for, on a lane or not.
_HEEDLESS, _STAY_IN_LANE, _EXACT_PLACE = 0b1100000, 0b01, 0b10
_OWN_SPEED = -1
_CARS = libsumo.vehicle


class Orders(Actions):
    """A commanded vehicle does as it is told, whatever is ahead, until its actions are ended."""

    def __init__(self, name: str, number: int, bodies: Bodies) -> None:
        self._name, self._id, self._bodies = name, number, bodies
        self._modes = _CARS.getSpeedMode(name), _CARS.getLaneChangeMode(name)
        self._speed: Change | None = None
        self._lane_action: int | None = None
        self._trajectory: Trajectory | None = None
        self._speed_after_a_move: float | None = None

    def start(self, action: Any, now: float) -> None:
        try:
            super().start(action, now)
        except REFUSALS as refusal:
            raise Dismissal(f"SUMO: {refusal}") from None
        paced = self._speed or self._trajectory
        _CARS.setSpeedMode(self._name, _HEEDLESS if paced else self._modes[0])
        steered = paced or self._lane_action is not None
        _CARS.setLaneChangeMode(self._name, _STAY_IN_LANE if steered else self._modes[1])
        if not paced:
            _CARS.setSpeed(self._name, _OWN_SPEED)

    def prepare(self, then: float) -> None:
        """For the step that leads to `then`."""
        if trajectory := self._trajectory:
            x, y, yaw, vx, vy = trajectory.at(then)
            if math.isnan(yaw):
                yaw = math.atan2(vy, vx) if vx or vy else self._here()[2]
            self._move(x, y, yaw, speed := math.hypot(vx, vy))
            if trajectory.is_over(then):
                self._speed, self._trajectory = Change.holding(trajectory.action, speed), None
        elif self._speed:
            _CARS.setSpeed(self._name, self._speed.at(then))

    def conclude(self) -> None:
        """After the step. SUMO would take a move's distance for a speed."""
        if self._speed_after_a_move is not None:
            _CARS.setPreviousSpeed(self._name, self._speed_after_a_move, 0.0)
            self._speed_after_a_move = None

    def _change_speed(self, action: Any, number: int, now: float) -> None:
        self._speed = speed_change(action, number, now, _CARS.getSpeed(self._name))
        self._trajectory = None

    def _change_lane(self, action: Any, number: int, now: float) -> None:
        name = self._name
        if not (lane := _CARS.getLaneID(name)):
            raise Dismissal("the vehicle is not driving along a lane")
        index, edge = _CARS.getLaneIndex(name), _CARS.getRoadID(name)
        target = lane_after(action, index, libsumo.edge.getLaneNumber(edge))
        if _CARS.getVehicleClass(name) in libsumo.lane.getDisallowed(f"{edge}_{target}"):
            raise Dismissal(f"the lane {edge}_{target} is not for this vehicle")
        seconds = duration_of(action, _CARS.getSpeed(name), USUAL_LANE_CHANGE)
        if not _changes_lanes_gradually() and (action.duration or action.distance):
            raise Dismissal("vehicles jump across lanes: give SUMO --lanechange.duration")
        step = libsumo.simulation.getDeltaT()
        if across := abs(target - index) * libsumo.lane.getWidth(lane):
            _CARS.setMaxSpeedLat(name, across / max(seconds, step))
        _CARS.changeLane(name, target, seconds + 2 * step)
        self._lane_action, self._trajectory = number, None

    def _teleport(self, action: Any, number: int, now: float) -> None:
        x, y, yaw = place_of(action)
        yaw = yaw if action.HasField("orientation") else self._here()[2]
        self._move(x, y, yaw, _CARS.getSpeed(self._name))
        self._trajectory = None

    def _follow(self, action: Any, number: int, now: float) -> None:
        self._trajectory = trajectory_of(action, number, now, self._here)
        self._speed = self._lane_action = None

    def _release(self, action: Any, number: int, now: float) -> None:
        targets = {target.value for target in action.target_action_id}
        self._speed, self._trajectory = (
            None if self._speed and self._speed.action in targets else self._speed,
            None if self._trajectory and self._trajectory.action in targets else self._trajectory,
        )
        if self._lane_action in targets:
            self._lane_action = None
            _CARS.changeLane(self._name, max(_CARS.getLaneIndex(self._name), 0), 0)

    def _here(self) -> tuple[float, float, float]:
        body = self._bodies.table[self._bodies.rows[self._id]]
        return float(body["x"]), float(body["y"]), float(body["yaw"])

    def _move(self, x: float, y: float, yaw: float, speed: float) -> None:
        half = _CARS.getLength(self._name) / 2
        front = x + half * math.cos(yaw), y + half * math.sin(yaw)
        _CARS.moveToXY(self._name, "", -1, *front, (90 - math.degrees(yaw)) % 360, _EXACT_PLACE)
        self._speed_after_a_move = speed


def _changes_lanes_gradually() -> bool:
    option = libsumo.simulation.getOption
    return option("lanechange.duration") != "0" or float(option("lateral-resolution")) > 0
