"""What cameras and lidar see: boxes on a flat ground, in the host vehicle's frame."""

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from osi3.osi_object_pb2 import MovingObject

from sensorloop.formats.osi_world import World, boxes_of
from sensorloop.geometry import Boxes, Floats, Pose

VIEW_DISTANCE = 200.0

Rays = NDArray[np.float32]


class Label(enum.Enum):
    """The colours of label images, as BGR."""

    SKY = (180, 130, 70)
    TERRAIN = (152, 251, 152)
    ROAD = (128, 64, 128)
    MARKING = (255, 255, 255)
    VEHICLE = (142, 0, 0)
    PEDESTRIAN = (60, 20, 220)
    OBJECT = (153, 153, 153)


class Scene(NamedTuple):
    """`frame` is the vehicle's pose in the world, and the ground is the plane z = `ground_z`."""

    frame: Pose
    ground_z: float
    boxes: Boxes
    ids: list[int]
    labels: list[Label]

    @classmethod
    def of(cls, world: World) -> "Scene":
        frame, host = world.vehicle_frame(), world.moving[world.host]
        others = np.delete(world.moving, world.host)
        things = np.concatenate([others, world.static["stationary_object"].items])
        boxes = boxes_of(things).seen_from(frame)
        near = np.linalg.norm(boxes.centres, axis=1) < VIEW_DISTANCE
        shown = np.flatnonzero(near & (boxes.sizes > 0).all(axis=1))
        moving = {MovingObject.TYPE_PEDESTRIAN: Label.PEDESTRIAN}
        labels = [
            moving.get(things["type"].item(row), Label.VEHICLE)
            if row < len(others)
            else Label.OBJECT
            for row in shown.tolist()
        ]
        ground_z = float(-host["height"] / 2 - host["rear_z"])
        ids = things["id"][shown].astype(np.uint64).tolist()
        return cls(frame, ground_z, Boxes(*(part[shown] for part in boxes)), ids, labels)


def cast_at_ground(rays: Rays, mount: Pose, ground_z: float) -> Rays:
    """For (3, ...) rays of a mounted sensor: the multiple of each that meets the ground, or inf."""
    descent = -np.tensordot(mount.rotation[2].astype(np.float32), rays, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        reach = np.float32(mount.position[2] - ground_z) / descent
    return np.where(reach > 0, reach, np.float32(np.inf))


def cast_at_box(
    rays: Rays, centre: Floats, rotation: Floats, size: Floats
) -> tuple[Rays, NDArray[Any]]:
    """For (3, ...) rays from the origin: the multiple of each that enters the box, or inf.

    Also, for each of the box's three axes, the multiple at which the ray passes the nearer face.
    """
    local = np.tensordot(rotation.T.astype(np.float32), rays, 1)
    middle = (rotation.T @ centre).astype(np.float32).reshape(3, *[1] * (rays.ndim - 1))
    half = (size / 2).astype(np.float32).reshape(middle.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = (middle - half) / local, (middle + half) / local
    faces = np.minimum(low, high)
    enters, leaves = faces.max(axis=0), np.maximum(low, high).min(axis=0)
    return np.where((enters > 0) & (enters <= leaves), enters, np.float32(np.inf)), faces
