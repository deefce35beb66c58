"""What the demo publishes: the simulator's sensors, with real footage in front if there is any."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.osi_trace import read_ground_truth
from sensorloop.media.color import frame_to_bgr
from sensorloop_sim.highway import Highway
from sensorloop_sim.simulator import JITTER_NS, Simulator, Step

PICTURE_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg", ".webp")

Pictures = Iterator[NDArray[Any]]


@dataclass(frozen=True)
class Drive:
    seconds: float
    seed: int = 0
    osi: Path | None = None
    video: Path | None = None
    labels: Path | None = None
    host_id: int | None = None


class Source:
    """Each iteration gives the same steps. Footage that runs out starts over; a trace ends."""

    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self._simulator = Simulator(drive.seed, drive.host_id)
        self.channels = dict(self._simulator.channels)
        self._footage: dict[str, Callable[[], Pictures]] = {}
        for name, read, path in (
            ("front/image", _video, drive.video),
            ("front/labels", _folder, drive.labels),
        ):
            if path:
                self._footage[name] = partial(read, path)
        # Bad input shows here, before any service is started.
        for name, _, payload in next(iter(self)).readings:
            if name in self._footage:
                height, width = np.shape(payload)[:2]
                self.channels[name] = replace(
                    self.channels[name],
                    width=width,
                    height=height,
                    calibration=None,
                    simulated=False,
                )

    def __iter__(self) -> Iterator[Step]:
        drive = self._drive
        frames = read_ground_truth(drive.osi) if drive.osi else Highway(drive.seed)
        footage = {name: read() for name, read in self._footage.items()}
        end_ns = None
        for step in self._simulator.run(frames):
            if end_ns is None:
                end_ns = step.time_ns + round(drive.seconds * 1e9) - JITTER_NS
            if step.time_ns >= end_ns:
                return
            readings = [
                r._replace(payload=next(footage[r.channel])) if r.channel in footage else r
                for r in step.readings
            ]
            yield Step(step.time_ns, readings)


def _video(path: Path) -> Pictures:
    scaler = av.video.reformatter.VideoReformatter()
    while True:
        frame = None
        try:
            # As a file object, so that FFmpeg takes no name for a URL.
            with file_errors(path), path.open("rb") as file, av.open(file, "r") as container:
                for frame in container.decode(video=0) if container.streams.video else ():
                    yield frame_to_bgr(frame, scaler)
        except av.FFmpegError as error:
            raise InvalidError(f"{path} cannot be read as a video: {error.strerror}") from None
        if frame is None:
            raise InvalidError(f"{path} holds no video")


def _folder(folder: Path) -> Pictures:
    def naturally(path: Path) -> list[str | int]:
        return [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", path.name.lower())]

    with file_errors(folder):
        files = [p for p in folder.iterdir() if p.suffix.lower() in PICTURE_SUFFIXES]
    if not (files := sorted((p for p in files if not p.name.startswith(".")), key=naturally)):
        raise InvalidError(f"{folder} holds no pictures")
    shape = None
    for path in cycle(files):
        with file_errors(path):
            data = np.fromfile(path, np.uint8)
        picture = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH) if len(data) else None
        if picture is None or picture.dtype != np.uint8:
            raise InvalidError(f"{path} is not a picture with 8 bits a colour")
        if picture.shape != (shape := shape or picture.shape):
            size, first = (f"{s[1]}x{s[0]}" for s in (picture.shape, shape))
            raise InvalidError(f"{path} is {size}, and {files[0].name} is {first}")
        yield picture
