"""Poses and boxes, in the convention of ASAM OSI: x forward, y left, z up, metres and radians."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensorloop.errors import InvalidError

Floats = NDArray[np.float64]

OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
"""Within a camera's frame, the one that looks along z, with x to the right and y down."""

_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_NED_TO_ENU = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
_FRD_TO_FLU = np.diag([1.0, -1, -1])


def rotation_of(angles: ArrayLike) -> Floats:
    """(..., 3) roll, pitch, yaw to (..., 3, 3) matrices Rz(yaw) Ry(pitch) Rx(roll)."""
    angles = np.asarray(angles, np.float64)
    (cr, cp, cy), (sr, sp, sy) = (
        np.moveaxis(np.cos(angles), -1, 0),
        np.moveaxis(np.sin(angles), -1, 0),
    )
    rows = (
        (cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr),
        (sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr),
        (-sp, cp * sr, cp * cr),
    )
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def angles_of(rotation: Floats) -> Floats:
    """The inverse of `rotation_of`. Looking straight up or down, roll is taken as 0."""
    level = np.hypot(rotation[..., 0, 0], rotation[..., 1, 0])
    vertical = level < 1e-9
    roll = np.where(vertical, 0.0, np.arctan2(rotation[..., 2, 1], rotation[..., 2, 2]))
    yaw = np.where(
        vertical,
        np.arctan2(-rotation[..., 0, 1], rotation[..., 1, 1]),
        np.arctan2(rotation[..., 1, 0], rotation[..., 0, 0]),
    )
    return np.stack([roll, np.arctan2(-rotation[..., 2, 0], level), yaw], axis=-1)


def quaternion_to_angles(*, w: ArrayLike, x: ArrayLike, y: ArrayLike, z: ArrayLike) -> Floats:
    """(..., 3) roll, pitch, yaw for Hamilton quaternions of any length, from body to world.

    The parts go by name, since ROS puts w last and AirSim puts it first.
    """
    parts = np.array(np.broadcast_arrays(w, x, y, z), np.float64)
    length = np.linalg.norm(parts, axis=0)
    if not (np.isfinite(length) & (length > 0)).all():
        raise InvalidError("a quaternion has to be finite, and not all zeros")
    a, b, c, d = parts / length
    rows = (
        (1 - 2 * (c * c + d * d), 2 * (b * c - a * d), 2 * (b * d + a * c)),
        (2 * (b * c + a * d), 1 - 2 * (b * b + d * d), 2 * (c * d - a * b)),
        (2 * (b * d - a * c), 2 * (c * d + a * b), 1 - 2 * (b * b + c * c)),
    )
    return angles_of(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))


def rear_axle_to_centre(
    rear_axle: ArrayLike, angles: ArrayLike, bbcenter_to_rear: ArrayLike
) -> Floats:
    """(..., 3) OSI positions of vehicles, from where the centres of their rear axles are."""
    offset = np.einsum("...ij,...j->...i", rotation_of(angles), np.asarray(bbcenter_to_rear))
    return np.asarray(np.asarray(rear_axle, np.float64) - offset)


def ned_to_enu(vectors: ArrayLike) -> Floats:
    """(..., 3) north, east, down to east, north, up, or back: positions, velocities and so on."""
    return np.asarray(np.asarray(vectors, np.float64) @ _NED_TO_ENU)


def ned_to_enu_angles(angles: ArrayLike) -> Floats:
    """(..., 3) roll, pitch, yaw of a forward-right-down body in NED to OSI's in ENU, or back."""
    return angles_of(_NED_TO_ENU @ rotation_of(angles) @ _FRD_TO_FLU)


class Pose(NamedTuple):
    """A frame within its parent: parent = rotation @ local + position."""

    position: Floats
    rotation: Floats

    @classmethod
    def mounted(cls, position: ArrayLike, orientation_deg: ArrayLike) -> "Pose":
        return cls(np.asarray(position, np.float64), rotation_of(np.radians(orientation_deg)))

    def then(self, child: "Pose") -> "Pose":
        """The pose, in this one's parent, of a frame that is given in this one."""
        return Pose(self.position + self.rotation @ child.position, self.rotation @ child.rotation)

    def seen_from(self, other: "Pose") -> "Pose":
        """This frame within another that has the same parent."""
        return Pose(other.to_local(self.position), other.rotation.T @ self.rotation)

    def to_local(self, points: Floats) -> Floats:
        return (points - self.position) @ self.rotation


class Boxes(NamedTuple):
    """N boxes: (N, 3) centres, (N, 3, 3) rotations, and (N, 3) length, width and height."""

    centres: Floats
    rotations: Floats
    sizes: Floats

    def seen_from(self, pose: Pose) -> "Boxes":
        return Boxes(pose.to_local(self.centres), pose.rotation.T @ self.rotations, self.sizes)

    def corners(self) -> Floats:
        """(N, 8, 3)."""
        local = _CORNERS * self.sizes[:, None]
        return np.asarray(self.centres[:, None] + local @ self.rotations.transpose(0, 2, 1))

    def nearest_points(self) -> Floats:
        """(N, 3): the point of each box that is nearest to the origin."""
        origin = np.einsum("nji,nj->ni", self.rotations, -self.centres)
        inside = np.clip(origin, -self.sizes / 2, self.sizes / 2)
        return np.asarray(self.centres + np.einsum("nij,nj->ni", self.rotations, inside))
