"""The records of lidar, IMU, GNSS and CAN channels with the encoding `struct`.

Faults and devices find members by name. So a channel may have further members, in any order, and
numbers of another width.
"""

import enum
from typing import Any

import numpy as np

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError

POINT = np.dtype([("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("intensity", "<f4")])
"""In m in the sensor's frame, and a reflectivity from 0 to 1. A sample is a cloud of them."""
TIMED_POINT = np.dtype(
    {
        "names": ["x", "y", "z", "intensity", "time", "ring", "return_type", "time_ns"],
        "formats": ["<f4", "<f4", "<f4", "<f4", "<f4", "u1", "u1", "<i8"],
        "offsets": [0, 4, 8, 12, 16, 22, 23, 24],
    }
)
"""From a lidar's packets. `time_ns` is the sensor's own; `time` is in s from the cloud's start."""
IMU = np.dtype([("accel", "<f4", 3), ("gyro", "<f4", 3)])
"""Specific force in m/s² and turn rate in rad/s."""
GNSS = np.dtype(
    [(name, "<f8") for name in ("latitude", "longitude", "altitude", "speed", "course")]
)
"""Degrees on WGS 84, m above sea level, m/s, and degrees clockwise from north."""
CAN = np.dtype([("id", "<u4"), ("length", "u1"), ("flags", "u1"), ("data", "u1", 8)])
"""`length` bytes of `data` count. Without `flags`, an id above 0x7FF is an extended one."""
CAN_FD = np.dtype([("id", "<u4"), ("length", "u1"), ("flags", "u1"), ("data", "u1", 64)])

MAX_STANDARD_ID = 0x7FF


class CanFlag(enum.IntFlag):
    EXTENDED = 1
    REMOTE = 2
    ERROR = 4
    FD = 8
    BITRATE_SWITCH = 16
    ERROR_STATE = 32
    TRANSMITTED = 64
    """By the interface that logged it."""


def records_with(channel: Channel, what: str, **dimensions: int) -> np.dtype[Any]:
    """The channel's dtype, if it has these members, each with that many axes. Otherwise raises."""
    dtype = channel.dtype
    if dtype is None or any(
        name not in (dtype.names or ()) or dtype[name].ndim != axes
        for name, axes in dimensions.items()
    ):
        has = channel.encoding if dtype is None else f"records of {', '.join(dtype.names or ())}"
        raise InvalidError(
            f"{channel.name} holds {has}, not {what} (struct with {', '.join(dimensions)})"
        )
    return dtype


def point_dtype(channel: Channel) -> np.dtype[Any]:
    return records_with(channel, "points", x=0, y=0, z=0)


def fix_dtype(channel: Channel) -> np.dtype[Any]:
    return records_with(channel, "GNSS fixes", latitude=0, longitude=0)


def frame_dtype(channel: Channel) -> np.dtype[Any]:
    dtype = records_with(channel, "CAN frames", id=0, length=0, data=1)
    if any(
        dtype[n].kind not in "iu" for n in ("id", "length", "flags") if n in (dtype.names or ())
    ):
        raise InvalidError(f"{channel.name}: a CAN frame's id, length and flags are integers")
    if dtype["data"].base != np.uint8:
        raise InvalidError(f"{channel.name}: a CAN frame's data is uint8, not {dtype['data'].base}")
    return dtype


def holds_frames(channel: Channel) -> bool:
    try:
        return bool(frame_dtype(channel).names)
    except InvalidError:
        return False


def frame_flags(frames: np.typing.NDArray[np.void]) -> np.typing.NDArray[np.int64]:
    """Each CAN frame's flags, with those that its id and its length imply."""
    given = frames["flags"].astype(np.int64) if "flags" in (frames.dtype.names or ()) else 0
    extended = (frames["id"] > MAX_STANDARD_ID) * int(CanFlag.EXTENDED)
    return np.asarray(given | extended | (frames["length"] > 8) * int(CanFlag.FD))
