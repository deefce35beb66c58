"""A vehicle on the highway, and how it drives when nobody commands it."""

import math
from dataclasses import dataclass

from osi3.osi_object_pb2 import MovingObject

LANE_WIDTH = 3.6
# From the right: each lane's y in m, and the speed that its drivers want in m/s.
LANES = ((-LANE_WIDTH, 23.0), (0.0, 28.0), (LANE_WIDTH, 34.0))
WHEEL_RADIUS = 0.33
# Drivers drift from side to side within their lane: by so many m, and so many radians a m.
DRIFT, DRIFT_WAVENUMBER = 0.25, math.tau / 180

Class = MovingObject.VehicleClassification
# Length, width and height in m.
SIZES = {
    Class.TYPE_MEDIUM_CAR: (4.6, 1.85, 1.45),
    Class.TYPE_DELIVERY_VAN: (5.6, 2.0, 2.4),
    Class.TYPE_HEAVY_TRUCK: (12.0, 2.5, 3.8),
}


@dataclass
class Vehicle:
    """It moves along its `heading` at its `speed`, and to the left at `sideways` m/s on top."""

    id: int
    kind: "Class.Type"
    x: float
    y: float
    speed: float
    wanted_speed: float
    drift_phase: float
    drift: float = DRIFT
    acceleration: float = 0.0
    heading: float = 0.0
    sideways: float = 0.0
    sideways_acceleration: float = 0.0
    facing: float | None = None
    """The yaw, where that is not the direction of travel."""
    turn_rate: float = 0.0

    @property
    def lane(self) -> int | None:
        number = round((self.y - LANES[0][0]) / LANE_WIDTH)
        return number if 0 <= number < len(LANES) else None

    @property
    def yaw(self) -> float:
        """Without the drift."""
        if self.facing is not None:
            return self.facing
        return self.heading + (math.atan2(self.sideways, self.speed) if self.speed else 0.0)

    def stop_drifting(self) -> None:
        """It stays where it is, and from now on `y` is exactly that place."""
        self.y += self.drift * math.sin(DRIFT_WAVENUMBER * self.x + self.drift_phase)
        self.drift = 0.0

    def describe(self, out: MovingObject) -> None:
        angle = DRIFT_WAVENUMBER * self.x + self.drift_phase
        slope = self.drift * DRIFT_WAVENUMBER * math.cos(angle)
        bend = -self.drift * DRIFT_WAVENUMBER**2 * math.sin(angle)
        cos, sin = math.cos(self.heading), math.sin(self.heading)
        length, width, height = SIZES[self.kind]
        out.id.value, out.type = self.id, MovingObject.TYPE_VEHICLE
        out.vehicle_classification.type = self.kind
        out.vehicle_classification.has_trailer = False
        base, axle = out.base, out.vehicle_attributes.bbcenter_to_rear
        base.dimension.length, base.dimension.width, base.dimension.height = length, width, height
        base.position.x, base.position.z = self.x, height / 2
        base.position.y = self.y + self.drift * math.sin(angle)
        base.orientation.yaw = math.remainder(self.yaw + math.atan(slope), math.tau)
        base.orientation_rate.yaw = self.turn_rate + bend * self.speed / (1 + slope**2)
        base.velocity.x = self.speed * cos
        base.velocity.y = self.speed * (sin + slope) + self.sideways
        base.acceleration.x = self.acceleration * cos
        base.acceleration.y = (
            self.acceleration * (sin + slope) + bend * self.speed**2 + self.sideways_acceleration
        )
        axle.x, axle.y, axle.z = -0.3 * length, 0.0, WHEEL_RADIUS - height / 2


def follow(vehicle: Vehicle, leader: Vehicle | None) -> float:
    """The intelligent driver model (Treiber, Hennecke and Helbing, 2000), in m/s²."""
    most, comfortable, headway, standstill_gap = 1.2, 2.0, 1.2, 2.0
    crowding = 0.0
    if leader:
        gap = leader.x - vehicle.x - (SIZES[leader.kind][0] + SIZES[vehicle.kind][0]) / 2
        closing = (vehicle.speed - leader.speed) / (2 * math.sqrt(most * comfortable))
        crowding = (standstill_gap + vehicle.speed * max(0, headway + closing)) / max(gap, 0.1)
    return max(-9.0, most * (1 - (vehicle.speed / vehicle.wanted_speed) ** 4 - crowding**2))
