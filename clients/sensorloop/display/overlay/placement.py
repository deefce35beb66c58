"""Where a recording's sensors are: by their channels' calibration, or as ROS bags say it."""

from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from sensorloop.channel import Calibration, Channel
from sensorloop.errors import InvalidError
from sensorloop.geometry import OPTICAL, Pose, quaternion_to_angles, rotation_of
from sensorloop.messages.cameras import calibration_in
from sensorloop.rec.recording import Recording
from sensorloop.sample import Sample

VEHICLE = "the vehicle"
ORIGIN = Pose(np.zeros(3), np.eye(3))


class Place(NamedTuple):
    root: str
    """The frame that the pose is in. Only places with one root can be related."""
    pose: Pose


def mounting_of(channel: Channel) -> Place | None:
    position, degrees, *_ = channel.calibration or Calibration()
    if not (position or degrees):
        return None
    return Place(VEHICLE, Pose.mounted(position or (0, 0, 0), degrees or (0, 0, 0)))


def camera_info_of(recording: Recording, camera: str) -> Sample | None:
    """ROS's is beside an image's topic, or beside its parent: X/image_raw/compressed."""
    for parent in PurePosixPath(camera).parents[:2]:
        channel = recording.channels.get(str(parent / "camera_info"))
        if channel and channel.schema:
            return next(recording.samples(channel.name), None)
    return None


class Placement:
    """What the recording does not say raises, with a message that names what is missing."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def sensor(self, channel: Channel, frame: str) -> Place:
        if place := mounting_of(channel):
            return place
        if not frame:
            raise InvalidError("it has no mounting pose")
        pose, links = ORIGIN, dict(self._links)
        while frame in links:
            frame, within = links.pop(frame)
            pose = within.then(pose)
        return Place(frame, pose)

    def camera(self, sample: Sample, width: int, height: int) -> tuple[Calibration, Place]:
        """Its lens for pictures of this size, and its place, looking along x."""
        channel = sample.info
        lens, offset = channel.calibration or Calibration(), np.zeros(3)
        if not lens.intrinsics:
            lens, offset = self._ros_lens(channel.name, width, height)
        root, pose = mounting_of(channel) or self.sensor(channel, frame_of(sample))
        if not mounting_of(channel):
            pose = pose.then(Pose(offset, OPTICAL.T))
        return lens, Place(root, pose)

    def _ros_lens(self, camera: str, width: int, height: int) -> tuple[Calibration, Any]:
        """With the place of a stereo pair's second camera, whose frame is the first one's."""
        if not (sample := camera_info_of(self._recording, camera)):
            raise InvalidError("it has no intrinsics")
        info, offset = sample.message(), np.zeros(3)
        lens, *size = calibration_in(info)
        if size != [width, height]:
            raise InvalidError(f"{sample.channel} is for {size[0]}x{size[1]}, not {width}x{height}")
        if "_rect" in camera:
            fx, _, cx, tx, _, fy, cy, ty, *_ = info.p if hasattr(info, "p") else info.P
            lens = Calibration(intrinsics=(fx, fy, cx, cy))
            offset[:2] = (-tx / fx, -ty / fy) if fx and fy else 0
        return lens, offset

    @cached_property
    def _links(self) -> dict[str, tuple[str, Pose]]:
        """By frame: its parent, and its pose there."""
        links = {}
        for sample in self._recording.samples("tf_static", "*/tf_static"):
            for link in sample.message().transforms:
                at, turn = link.transform.translation, link.transform.rotation
                angles = quaternion_to_angles(w=turn.w, x=turn.x, y=turn.y, z=turn.z)
                pose = Pose(np.array([at.x, at.y, at.z]), rotation_of(angles))
                links[link.child_frame_id.lstrip("/")] = link.header.frame_id.lstrip("/"), pose
        return links


def frame_of(sample: Sample) -> str:
    """The name of a ROS message's frame, if it has one."""
    if sample.info.encoding in ("cdr", "ros1"):
        with suppress(AttributeError):
            return str(sample.message().header.frame_id).lstrip("/")
    return ""
