"""A vehicle's sensors, driven by any stream of OSI ground truth."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop import layouts
from sensorloop.bridges.simulators import motion
from sensorloop.bridges.simulators.traffic import TRUTH
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS, osi_channel
from sensorloop.formats.osi_world import WorldStream
from sensorloop_sim import lidar
from sensorloop_sim.camera import Camera
from sensorloop_sim.road import Road
from sensorloop_sim.scene import Scene

LIDAR_PERIOD_NS = 100_000_000
MAX_STEP_NS = 10 * 10**9


class Reading(NamedTuple):
    channel: str
    time_ns: int
    payload: bytes | NDArray[Any]


class Step(NamedTuple):
    """What was measured since the frame before, and in this one."""

    time_ns: int
    readings: list[Reading]


class Simulator:
    """Cameras take a picture at each frame. The same frames and seed give the same bytes."""

    def __init__(self, seed: int = 0, host_id: int | None = None) -> None:
        self._seed, self._host_id = seed, host_id
        self.cameras = {"front": Camera((2.0, 0.0, 1.1), 0), "rear": Camera((-0.9, 0.0, 1.1), 180)}
        self._lidar = lidar.Lidar()
        channels = [
            osi_channel(TRUTH, GroundTruth),
            Channel(
                "lidar",
                "struct",
                "lidar",
                rate_hz=10,
                dtype=layouts.POINT,
                calibration=lidar.CALIBRATION,
            ),
            Channel("imu", "struct", "imu", rate_hz=200, dtype=layouts.IMU),
            Channel("gnss", "struct", "gnss", rate_hz=5, dtype=layouts.GNSS),
            Channel("can", "struct", "can", rate_hz=100, dtype=layouts.CAN),
        ]
        for name, camera in self.cameras.items():
            channels += [
                Channel(
                    f"{name}/{picture}",
                    encoding,
                    width=camera.width,
                    height=camera.height,
                    calibration=camera.calibration,
                )
                for picture, encoding in (
                    ("image", "bgr8"),
                    ("labels", "bgr8"),
                    ("depth", "mono32f"),
                )
            ]
        self.channels = {c.name: replace(c, clock="simulation", simulated=True) for c in channels}

    def run(self, frames: Iterable[GroundTruth]) -> Iterator[Step]:
        worlds, road = WorldStream(self._host_id), Road()
        noise = np.random.default_rng(self._seed)
        before: motion.State | None = None
        last_sweep = None
        for number, truth in enumerate(frames, 1):
            serialized = truth.SerializeToString()
            world = worlds.read(serialized)
            now, state = world.time_ns, motion.State.of(world)
            readings: list[Reading] = []
            if before and not 0 <= now - before.time_ns <= MAX_STEP_NS:
                jump = (now - before.time_ns) / 1e9
                raise InvalidError(f"the ground truth's time jumps by {jump:g} s in frame {number}")
            if before and now > before.time_ns:
                moved = motion.Motion(before, state, noise)
                state = state._replace(velocity=moved.end_velocity)
                for name, measure in ("imu", moved.imu), ("gnss", moved.gnss), ("can", moved.can):
                    times = moved.ticks(int(self.channels[name].rate_hz))
                    records = measure(times)[:, None]
                    readings += map(Reading, [name] * len(times), times.tolist(), records)
                readings.sort(key=lambda reading: reading.time_ns)
            before = state
            readings.append(Reading(TRUTH, now, serialized))
            scene = Scene.of(world)
            if (sweep := (now + JITTER_NS) // LIDAR_PERIOD_NS) != last_sweep:
                last_sweep = sweep
                readings.append(Reading("lidar", now, self._lidar.sweep(scene)))
            for name, camera in self.cameras.items():
                image, labels, depth = camera.render(scene, road.strips(world))
                readings += [
                    Reading(f"{name}/image", now, image),
                    Reading(f"{name}/labels", now, labels),
                    Reading(f"{name}/depth", now, depth),
                ]
            yield Step(now, readings)
