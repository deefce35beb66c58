"""What a user would write with `mcap` and NumPy. As a program: NAME FILE...

It knows each layout beforehand, checks CRCs as ours does, and holds all columns in memory.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mcap.reader import make_reader
from mcap.records import Message
from numpy.typing import NDArray

Array = NDArray[Any]
IMU = np.dtype([("accel", "<f4", 3), ("gyro", "<f4", 3)])
STAMPED = np.dtype([("time", "<i8"), ("reading", IMU)])
CAN = np.dtype([("id", "<u4"), ("length", "u1"), ("flags", "u1"), ("data", "u1", 8)])
# sensor_msgs/Imu as CDR, for a frame_id of up to three letters.
ROS_IMU = np.dtype({"names": ["x"], "formats": ["<f8"], "offsets": [220], "itemsize": 316})


def _messages(path: Path) -> Iterator[tuple[Any, Any, Message]]:
    """The seeking reader, unsorted, is the fastest of the library's."""
    with path.open("rb") as file:
        yield from make_reader(file, validate_crcs=True).iter_messages(log_time_order=False)


def _columns(path: Path, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    times, data = [], bytearray()
    for _, _, message in _messages(path):
        times.append(message.log_time)
        data += message.data
    return np.array(times), np.frombuffer(data, dtype)


def _readings(path: Path) -> tuple[Array, Array]:
    if not path.stem.endswith("batched"):
        return _columns(path, IMU)
    records = _columns(path, STAMPED)[1]
    return records["time"], records["reading"]


def _events(times: Array, true: Array) -> list[tuple[int, int, int]]:
    edges = np.flatnonzero(np.diff(true, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]
    columns = times[starts], times[ends - 1], ends - starts
    return list(zip(*(column.tolist() for column in columns), strict=True))


def find_imu(path: Path) -> list[tuple[int, int, int]]:
    times, readings = _readings(path)
    return _events(times, readings["accel"][:, 0] < -4)


def find_ros(path: Path) -> list[tuple[int, int, int]]:
    times, messages = _columns(path, ROS_IMU)
    return _events(times, messages["x"] < -4)


def find_can(path: Path) -> list[tuple[int, int, int]]:
    times, frames = _columns(path, CAN)
    wanted = frames["id"] == 256
    data = frames["data"][wanted]
    return _events(times[wanted], (data[:, 0] + 256.0 * data[:, 1]) * 0.01 > 650)


def find_osi(path: Path) -> list[tuple[int, int, int]]:
    from math import dist

    from osi3.osi_groundtruth_pb2 import GroundTruth

    times, true = [], []
    for _, _, message in _messages(path):
        truth = GroundTruth.FromString(message.data)
        places = {o.id.value: ((p := o.base.position).x, p.y, p.z) for o in truth.moving_object}
        host = places.pop(truth.host_vehicle_id.value)
        times.append(message.log_time)
        true.append(any(dist(place, host) < 10 for place in places.values()))
    return _events(np.array(times), np.array(true))


def diff_imu(a: Path, b: Path, tolerance: float = 0) -> tuple[int, int]:
    """How many samples differ, and the time of the first."""
    (times, x), (other_times, y) = _readings(a), _readings(b)
    different = times != other_times
    for name in "accel", "gyro":
        beyond = np.abs(x[name] - y[name]) > tolerance if tolerance else x[name] != y[name]
        different |= beyond[:, 0] | beyond[:, 1] | beyond[:, 2]
    return int(different.sum()), int(times[different.argmax()])


def diff_ros(a: Path, b: Path, tolerance: float) -> tuple[int, int]:
    """Of the 37 numbers that follow the header, and the header's bytes."""
    layout = np.dtype([("header", "V20"), ("numbers", "<f8", 37)])
    (times, x), (other_times, y) = _columns(a, layout), _columns(b, layout)
    different = (times != other_times) | (x["header"] != y["header"])
    different |= (np.abs(x["numbers"] - y["numbers"]) > tolerance).any(axis=1)
    return int(different.sum()), int(times[different.argmax()])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(Path, sys.argv[2:]))))
