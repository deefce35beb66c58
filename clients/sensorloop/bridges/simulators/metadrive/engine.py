"""Setting MetaDrive up, stepping its physics, and taking its pictures."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.bridges.simulators.metadrive.presets import Camera
from sensorloop.errors import ConflictError, Error, InvalidError, NotFoundError
from sensorloop.extras import extra

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
if not find_spec("metadrive"):
    raise Error(
        "the bridge to MetaDrive takes Python 3.11, and: pip install 'sensorloop[metadrive]' && "
        "pip install --no-deps metadrive-simulator==0.4.3"
    )
with extra("metadrive", "the bridge to MetaDrive"):
    from metadrive import MetaDriveEnv
    from metadrive.component.sensors.rgb_camera import RGBCamera
    from metadrive.component.vehicle.base_vehicle import BaseVehicle
    from metadrive.engine.asset_loader import AssetLoader
    from metadrive.engine.base_engine import BaseEngine
    from metadrive.obs.observation_base import DummyObservation
    from metadrive.policy.idm_policy import IDMPolicy

MAX_BLOCKS = 50
BLOCK_LETTERS = "SCrROXTyY$PB"
# Bullet's brakes are an impulse for each step, and MetaDrive's are tuned for steps of this length.
TUNED_STEP_SECONDS = 0.02
_ENDINGS = {"arrive_dest": "the host has arrived", "out_of_road": "the host has left the road"}


class Engine:
    """MetaDrive runs one simulation in a process."""

    def __init__(
        self,
        blocks: str,
        traffic: float,
        seed: int,
        physics_hz: int,
        cameras: Sequence[Camera],
        config: dict[str, Any],
    ) -> None:
        if BaseEngine.singleton is not None:
            raise ConflictError("this process runs a MetaDrive already")
        if cameras and not Path(AssetLoader.asset_path).is_dir():
            raise NotFoundError(
                "MetaDrive's cameras need its assets: run `python -m metadrive.pull_asset`, "
                "or use --placeholder-cameras"
            )
        # It would download them at its start, even where nothing is drawn.
        BaseEngine.try_pull_asset = staticmethod(lambda: None)
        self._brake_share = 1 / physics_hz / TUNED_STEP_SECONDS
        settings = {
            "map": _map(blocks),
            "traffic_density": traffic,
            "start_seed": seed,
            "physics_world_step_size": 1 / physics_hz,
            "agent_policy": IDMPolicy,
            "agent_observation": DummyObservation,
            "on_continuous_line_done": False,
            "log_level": logging.ERROR,
            "image_observation": bool(cameras),
            "sensors": {c.name: (RGBCamera, c.width, c.height) for c in cameras},
            # With a thread for drawing, a picture would be of the step before.
            "multi_thread_render": False,
            "show_interface": False,
        }
        self._env = MetaDriveEnv(settings | config)
        try:
            self._env.reset(seed)
        except Exception as error:
            # Panda3D raises plain exceptions, such as where there is no display.
            raise Error(f"MetaDrive does not start: {' '.join(str(error).split())}") from None
        self.host, self.network = self._env.agent, self._env.current_map.road_network
        self._engine = self._env.engine
        for camera in cameras:
            self._mount(camera)

    def close(self) -> None:
        self._env.close()

    def vehicles(self) -> list[Any]:
        return [it for it in self._engine.get_objects().values() if isinstance(it, BaseVehicle)]

    def decide(self, control: Sequence[float] | None) -> None:
        """Each driver acts. `control`, the steering and the pedal, overrides the host's."""
        self._engine.before_step(dict.fromkeys(self._env.agents))
        if control is not None:
            self.host.before_step(control)
        for vehicle in self.vehicles():
            # Only one whose driver has just set its brakes; the others stand and wait.
            if vehicle is self.host or vehicle in self._engine.traffic_manager.traffic_vehicles:
                for wheel in vehicle.system.getWheels():
                    wheel.setBrake(wheel.getBrake() * self._brake_share)

    def step_physics(self) -> None:
        self._engine.step_physics_world()

    def conclude(self) -> str:
        """After a frame's steps. Gives the reason if the drive is over."""
        self._engine.after_step()
        _, reasons = self._env.done_function(next(iter(self._env.agents)))
        return next((text for key, text in _ENDINGS.items() if reasons[key]), "")

    def render(self) -> None:
        self._engine.task_manager.step()

    def picture(self, camera: Camera) -> NDArray[Any]:
        """BGR, from the last `render`. MetaDrive's `perceive` copies it byte by byte."""
        shot = self._engine.get_sensor(camera.name).buffer.getDisplayRegion(1).getScreenshot()
        pixels = np.frombuffer(shot.getRamImage(), np.uint8).reshape(
            camera.height, camera.width, -1
        )
        return cv2.flip(cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR), 0)

    def _mount(self, camera: Camera) -> None:
        sensor = self._engine.get_sensor(camera.name)
        forward, left, up = np.add(camera.position, rear_axle(self.host))
        sensor.track(self.host.origin, (-left, forward, up), (0, 0, 0))
        sensor.lens.setFilmSize(camera.width, camera.height)
        sensor.lens.setFocalLength(camera.focal)


def rear_axle(vehicle: Any) -> tuple[float, float, float]:
    """Forward, left and up from the vehicle's origin, which is the middle of its floor."""
    return -vehicle.REAR_WHEELBASE, 0.0, vehicle.TIRE_RADIUS - vehicle.CHASSIS_TO_WHEEL_AXIS


def _map(blocks: str) -> int | str:
    count = (
        int(blocks[:9]) if blocks.isdecimal() else len(blocks) * (set(blocks) <= set(BLOCK_LETTERS))
    )
    if not 0 < count <= MAX_BLOCKS:
        raise InvalidError(
            f"a map is a count of 1 to {MAX_BLOCKS} blocks, or that many letters of "
            f"{BLOCK_LETTERS}, not {blocks!r:.60}"
        )
    return count if blocks.isdecimal() else blocks
