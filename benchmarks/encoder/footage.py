"""What the cameras show: real driving if $SENSORLOOP_TEST_DATA has it, and else the simulator."""

import os
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.formats.footage import Footage
from sensorloop_sim.highway import Highway
from sensorloop_sim.simulator import Simulator

FRAMES = 24


class Clip(NamedTuple):
    scenes: NDArray[Any]
    labels: NDArray[Any]

    @classmethod
    def make(cls, size: tuple[int, int]) -> "Clip":
        scenes: list[Any]
        labels: list[Any]
        if data := os.environ.get("SENSORLOOP_TEST_DATA"):
            scenes, labels = (
                [
                    frame.pixels[..., :3]
                    for frame in islice(Footage(Path(data, "driving", name)), FRAMES)
                ]
                for name in ("highway.mp4", "comma10k/masks")
            )
        else:
            readings = [r for s in Simulator().run(islice(Highway(0), FRAMES)) for r in s.readings]
            scenes, labels = (
                [np.asarray(r.payload) for r in readings if r.channel == f"front/{name}"]
                for name in ("image", "labels")
            )
        return cls(
            np.stack([cv2.resize(p, size, interpolation=cv2.INTER_CUBIC) for p in scenes]),
            np.stack([cv2.resize(p, size, interpolation=cv2.INTER_NEAREST) for p in labels]),
        )

    def save(self, folder: Path) -> None:
        for name, pictures in self._asdict().items():
            np.save(folder / name, pictures)

    @classmethod
    def load(cls, folder: Path) -> "Clip":
        return cls(*(np.load(folder / f"{name}.npy") for name in cls._fields))

    def frame(self, camera: int, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The clip runs to and fro, so it never cuts; each camera is at another place in it."""
        period = 2 * len(self.scenes) - 2
        step = (number + 5 * camera) % period
        return self.scenes[min(step, period - step)], self.labels[
            (number + camera) % len(self.labels)
        ]
