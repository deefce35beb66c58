"""The vehicle's sensors, and the jobs that work on them. Each payload follows from its number."""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from osi3.osi_groundtruth_pb2 import GroundTruth

from benchmarks.soak.member import Tally
from sensorloop import Channel, Connection, layouts
from sensorloop.formats.osi_messages import osi_channel
from sensorloop_sim.highway import STEP_NS, Highway

# A sensor's payloads repeat after this long, and so does the replay.
CYCLE_SECONDS = 3
TICK_SECONDS = 0.005
LIDAR_HZ, IMU_HZ = 10, 200
SCROLL_ROWS = 2

TRUTH, RADAR = "truth", "truth/radar"
RIG = {"sensors": [{"name": "radar", "preset": "radar", "position": [3.7, 0, 0.2]}]}
CHAIN = {"temporal": {}, "resize": {"width": 320, "height": 180}, "tensor": {}}
ENCODED, TENSOR = "/encoded", "/preprocessed/tensor"
CLIP, REPLAY = "clip", "replay"
REPLAYED = "cam0", "imu", "can"


@dataclass(frozen=True)
class Sensor:
    """Its payloads are windows that move over one table."""

    channel: Channel
    table: NDArray[Any]
    rows: int
    step: int = 1

    @property
    def cycle(self) -> int:
        return CYCLE_SECONDS * int(self.channel.rate_hz)

    def time_ns(self, number: int) -> int:
        return number * 10**9 // int(self.channel.rate_hz)

    def payload(self, number: int) -> NDArray[Any]:
        first = number % self.cycle * self.step
        return self.table[first : first + self.rows]


@dataclass(frozen=True)
class Load:
    seed: int = 0
    cameras: int = 4
    width: int = 1280
    height: int = 720
    fps: int = 10
    raw_cameras: int = 1
    """How many are recorded as they are, beside their encoded form."""
    lidar_points: int = 30_000
    can_hz: int = 2000

    @property
    def camera_names(self) -> list[str]:
        return [f"cam{n}" for n in range(self.cameras)]

    @property
    def sources(self) -> dict[str, str]:
        """The live channels, each with the sensor that it comes from."""
        own = {name: name for name in (*self.camera_names, "lidar", "imu", "can", TRUTH)}
        made = {name + end: name for name in self.camera_names for end in (ENCODED, TENSOR)}
        return own | made | {RADAR: TRUTH}

    @property
    def recorded(self) -> list[str]:
        left_out = self.camera_names[self.raw_cameras :]
        return [n for n in self.sources if n not in left_out and not n.endswith(TENSOR)]

    @property
    @cache  # noqa: B019 (not on the instance, which is sent to other processes)
    def sensors(self) -> dict[str, Sensor]:
        random = np.random.default_rng(self.seed)

        def camera(name: str) -> Sensor:
            size = self.width, self.height + SCROLL_ROWS * CYCLE_SECONDS * self.fps
            blotches = random.integers(0, 256, (12, 16, 3), np.uint8)
            channel = Channel(name, "bgr8", width=self.width, height=self.height, rate_hz=self.fps)
            return Sensor(channel, cv2.resize(blotches, size), self.height, SCROLL_ROWS)

        def records(name: Any, dtype: np.dtype[Any], rate_hz: int, rows: int = 1) -> Sensor:
            table = random.bytes((rows + CYCLE_SECONDS * rate_hz) * dtype.itemsize)
            channel = Channel(name, "struct", name, rate_hz=rate_hz, dtype=dtype)
            return Sensor(channel, np.frombuffer(table, dtype), rows)

        sensors = [
            *map(camera, self.camera_names),
            records("lidar", layouts.POINT, LIDAR_HZ, self.lidar_points),
            records("imu", layouts.IMU, IMU_HZ),
            records("can", layouts.CAN, self.can_hz),
        ]
        return {sensor.channel.name: sensor for sensor in sensors}


JOBS = [
    {"name": "encode", "encode": {"channels": ["cam?", "cam??", "guest-camera"]}},
    {
        "name": "preprocess",
        "preprocess": {"channels": ["cam?", "cam??", "guest-camera"], "chain": CHAIN},
    },
    {"name": "sense", "sense": {"channel": TRUTH, "rig": RIG}},
    {
        "name": REPLAY,
        "replay": {
            "recording": CLIP,
            "prefix": REPLAY,
            "loop": True,
            "faults": [{"channel": "imu", "type": "delay", "delay_us": 20_000}],
        },
    },
]


def record_clip(loop: Connection, load: Load) -> None:
    """One cycle of some sensors, for the replays."""
    with loop.recordings.writer(CLIP, tags={"keep": ""}) as out:
        for sensor in map(load.sensors.__getitem__, REPLAYED):
            sender = out.channel(sensor.channel)
            for number in range(sensor.cycle):
                sender.send(sensor.payload(number), sensor.time_ns(number))


def vehicle(loop: Connection, load: Load, tally: Tally) -> None:
    """Live publishers, which wait for nobody. Each sample is a `send` of its own."""
    sent = tally.samples
    senders = {name: loop.publisher(s.channel, live=True) for name, s in load.sensors.items()}
    truth = loop.publisher(osi_channel(TRUTH, GroundTruth), live=True)
    frames, start_ns = iter(Highway(load.seed)), time.monotonic_ns()
    while tally.goes_on(after=TICK_SECONDS):
        now_ns = time.monotonic_ns() - start_ns
        for name, sensor in load.sensors.items():
            while (time_ns := sensor.time_ns(sent[name])) <= now_ns:
                senders[name].send(sensor.payload(sent[name]), time_ns)
                sent[name] += 1
        while (time_ns := sent[TRUTH] * STEP_NS) <= now_ns:
            truth.send(next(frames).SerializeToString(), time_ns)
            sent[TRUTH] += 1
