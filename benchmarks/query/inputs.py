"""The same samples as a recording and as MCAP, both uncompressed."""

from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import foxglove
import numpy as np
from foxglove.mcap import MCAPWriteOptions
from numpy.typing import NDArray
from osi3.osi_groundtruth_pb2 import GroundTruth
from rosbags.typesys import Stores, get_typestore

from benchmarks.query.peers import ROS_IMU, STAMPED
from sensorloop import Channel, Schema, Writer, layouts
from sensorloop.formats.osi_messages import osi_channel
from sensorloop_sim.highway import Highway

BATCH = 1000
DBC = b'BO_ 256 WHEELS: 8 X\n SG_ SPEED : 0|16@1+ (0.01,0) [0|0] "" X\n'


class Input(NamedTuple):
    """Samples 1 ms apart."""

    channel: Channel
    payloads: Any

    @property
    def times(self) -> NDArray[np.int64]:
        return np.arange(len(self.payloads)) * 10**6

    def record(self, path: Path) -> Path:
        with Writer(path, seal=False) as out:
            out.channel(self.channel).send_many(self.payloads, times_ns=self.times)
        return path

    def write_mcap(self, path: Path, batched: bool = False) -> Path:
        """Batched, each message holds a thousand readings with their times."""
        payloads, times = self.payloads, self.times
        if batched:
            records = np.empty(len(times), STAMPED)
            records["time"], records["reading"] = times, payloads
            payloads, times = records.reshape(-1, BATCH), times[::BATCH]
        if isinstance(payloads, np.ndarray):
            data, size = payloads.tobytes(), payloads[0].nbytes
            payloads = (data[at : at + size] for at in range(0, len(data), size))
        options = MCAPWriteOptions(compression=None, calculate_data_section_crc=False)
        context = foxglove.Context()
        schema = foxglove.Schema(name="raw", encoding="raw", data=b"raw")
        log = foxglove.Channel("data", schema=schema, message_encoding="raw", context=context).log
        with foxglove.open_mcap(path, context=context, writer_options=options):
            for time_ns, payload in zip(times.tolist(), payloads, strict=True):
                log(payload, log_time=time_ns)
        return path


def _braking(count: int, noise: float) -> NDArray[np.float64]:
    """Below -4 every few seconds. With `noise` it is another run, which goes wrong at its end."""
    values = 4.2 * np.sin(np.arange(count) / 700) + np.random.default_rng(0).normal(0, 0.01, count)
    if noise:
        values += np.random.default_rng(1).uniform(-noise, noise, count)
        values[-10] += 1
    return values


def imu(count: int, noise: float = 0) -> Input:
    readings = np.random.default_rng(2).random((count, 6), np.float32).view(layouts.IMU)[:, 0]
    readings["accel"][:, 0] = _braking(count, noise)
    return Input(Channel("imu", "struct", dtype=layouts.IMU), readings)


def ros(count: int, noise: float = 0) -> Input:
    name = "sensor_msgs/msg/Imu"
    text, _ = get_typestore(Stores.ROS2_HUMBLE).generate_msgdef(name, ros_version=2)
    messages = np.zeros((count, ROS_IMU.itemsize), np.uint8)
    messages[:, :20] = list(b"\0\1\0\0" + bytes(8) + b"\4\0\0\0imu\0")
    messages.view(ROS_IMU)["x"][:, 0] = _braking(count, noise)
    return Input(Channel("imu", "cdr", schema=Schema(name, "ros2msg", text.encode())), messages)


def can(count: int) -> Input:
    """Of 50 ids."""
    frames, random = np.zeros(count, layouts.CAN), np.random.default_rng(0)
    frames["id"], frames["length"] = 256 + np.arange(count) % 50, 8
    frames["data"] = random.integers(0, 256, (count, 8), np.uint8)
    schema = Schema("car.dbc", "dbc", DBC)
    return Input(Channel("can", "struct", dtype=layouts.CAN, schema=schema), frames)


def osi(count: int) -> Input:
    """The built-in simulator's traffic, again and again."""
    frames = [frame.SerializeToString() for frame in islice(Highway(1), 500)]
    return Input(osi_channel("truth", GroundTruth), [frames[n % 500] for n in range(count)])
