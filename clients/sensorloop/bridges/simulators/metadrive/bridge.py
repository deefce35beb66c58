"""MetaDrive as an adapter for the bridge core."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Self

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop import layouts
from sensorloop.bridges.simulators.feed import Outlet, Reading
from sensorloop.bridges.simulators.metadrive import pictures
from sensorloop.bridges.simulators.metadrive.engine import Engine
from sensorloop.bridges.simulators.metadrive.presets import CONTROL, Sensors
from sensorloop.bridges.simulators.metadrive.truth import HOST_ID, Truth, state_of
from sensorloop.bridges.simulators.motion import Motion
from sensorloop.bridges.simulators.stepped import Step, Stepped
from sensorloop.bridges.simulators.traffic import TRUTH
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import JITTER_NS, osi_channel
from sensorloop.sample import Sample


class MetaDrive(Stepped):
    """The host follows its route by itself until the first sample on `control`."""

    inputs, host_id = ("control",), HOST_ID

    def __init__(
        self,
        sensors: Sensors,
        blocks: str = "7",
        traffic: float = 0.1,
        seed: int = 0,
        *,
        placeholders: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        """With `placeholders` nothing is rendered. `config` overrides MetaDrive's own settings."""
        self.step_ns = 10**9 // sensors.frame_hz
        self._sensors, self._placeholders = sensors, placeholders
        self._truth = osi_channel(TRUTH, GroundTruth, rate_hz=sensors.frame_hz)
        self._imu = Channel("imu", "struct", "imu", rate_hz=sensors.imu_hz, dtype=layouts.IMU)
        self._gnss = Channel("gnss", "struct", "gnss", rate_hz=sensors.gnss_hz, dtype=layouts.GNSS)
        self._cameras = {
            camera: pictures.channel_of(camera, sensors.frame_hz, placeholders)
            for camera in sensors.cameras
        }
        self.channels = self._truth, self._imu, self._gnss, *self._cameras.values()
        rendered = () if placeholders else sensors.cameras
        self._engine = Engine(blocks, traffic, seed, sensors.physics_hz, rendered, config or {})
        self._noise, self._time_ns = np.random.default_rng(seed), 0
        self._control: list[float] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.close()

    def receive(self, sample: Sample, feed: Outlet) -> bool:
        if len(sample.payload) not in (0, CONTROL.itemsize):
            raise InvalidError("it has to be empty, or steering and pedal as two float32")
        control = np.frombuffer(sample.payload, "<f4")
        if not (abs(control) <= 1).all():
            raise InvalidError(f"steering and pedal are from -1 to 1, not {control}")
        self._control = control.tolist() or None
        return sample.time_ns >= self._time_ns - JITTER_NS

    def steps(self) -> Iterator[Step]:
        engine, sensors, truth = self._engine, self._sensors, Truth(self._engine)
        rate = sensors.physics_hz
        ticks, readings = count(1), list[Reading]()
        at_imu = at_gnss = state_of(engine.host, 0)
        while True:
            now = self._time_ns
            readings += [Reading(self._truth, now, truth.frame(now)), *self._pictures(now)]
            yield Step(now, readings)
            if self.ending:
                return
            engine.decide(self._control)
            readings = []
            for _ in range(rate // sensors.frame_hz):
                engine.step_physics()
                tick = next(ticks)
                now = self._time_ns = tick * 10**9 // rate
                if tick % (rate // sensors.imu_hz) == 0:
                    # As a real IMU, it gives the mean over its period.
                    before, at_imu = at_imu, state_of(engine.host, now)
                    values = Motion(before, at_imu, self._noise).imu(np.array([now]))
                    readings.append(
                        Reading(self._imu, before.time_ns, values, now - before.time_ns)
                    )
                if tick % (rate // sensors.gnss_hz) == 0:
                    before, at_gnss = at_gnss, state_of(engine.host, now)
                    fix = Motion(before, at_gnss, self._noise).gnss(np.array([now]))
                    readings.append(Reading(self._gnss, now, fix))
            self.ending = engine.conclude()

    def _pictures(self, now: int) -> Iterator[Reading]:
        if self._cameras and not self._placeholders:
            self._engine.render()
        for camera, channel in self._cameras.items():
            bgr = (
                pictures.placeholder(camera, now)
                if self._placeholders
                else self._engine.picture(camera)
            )
            yield Reading(
                channel, now, pictures.bgr_to_nv12(bgr) if camera.encoding == "nv12" else bgr
            )
