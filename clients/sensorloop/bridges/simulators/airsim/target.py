"""The box around one mesh in the labels, by its colour in the simulator's own palette."""

import threading
from pathlib import Path

import cv2
import numpy as np

from sensorloop.bridges.simulators.airsim.rig import Target
from sensorloop.bridges.simulators.airsim.rpc import Rpc
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import InvalidError, NotFoundError, file_errors
from sensorloop.media.decode import Decoder
from sensorloop.media.palette import UNKNOWN, Palette
from sensorloop.media.video import VideoTrack

BOX = np.dtype(
    [(name, "<i4") for name in ("id", "left", "top", "right", "bottom", "pixels", "unknown_pixels")]
)
"""`picture[top:bottom, left:right]` holds the target's `pixels`, which are 0 if it is not seen."""


class Marker:
    """Gives the mesh its id once, for all cameras, and again in a simulator that has come back."""

    def __init__(self, target: Target, palette: Path) -> None:
        self.target, self.palette = target, _load(palette)
        self._lock = threading.Lock()
        self._witness: Rpc | None = None
        try:
            self.palette.colorize(np.array([[target.id]]))
        except InvalidError as error:
            raise InvalidError(f"{palette}: {error}") from None

    def mark(self, rpc: Rpc) -> None:
        """For each new connection. While the one that marked is open, the simulator is the same."""
        target = self.target
        with self._lock:
            if self._witness and self._witness.is_open():
                return
            if not rpc.call("simSetSegmentationObjectID", target.mesh, target.id, target.regex):
                raise NotFoundError(f"AirSim has no mesh {target.mesh!r} to give an id")
            self._witness = rpc


class Boxes:
    """For one camera."""

    def __init__(self, marker: Marker, name: str, rate_hz: float) -> None:
        self._id, self._palette = marker.target.id, marker.palette
        self._channel = Channel(f"{name}/target", "struct", rate_hz=rate_hz, dtype=BOX)
        self._decoder: Decoder | None = None

    def of(self, labels: Reading) -> Reading:
        channel, payload = labels.channel, memoryview(labels.payload)  # type: ignore[arg-type]
        if not self._decoder or self._decoder.channel is not channel:
            self._decoder = VideoTrack(channel) if channel.encoding in VIDEO else Decoder(channel)
        ids = self._palette.ids(self._decoder.follow(payload, True, False).array(payload))
        mask = (ids == self._id).view(np.uint8)
        left, top, width, height = cv2.boundingRect(mask)
        counts = np.count_nonzero(mask), np.count_nonzero(ids == UNKNOWN)
        box = np.array([(self._id, left, top, left + width, top + height, *counts)], BOX)
        return Reading(self._channel, labels.time_ns, box, missed=labels.missed)


def _load(path: Path) -> Palette:
    """Cosys-AirSim's client has its colours as colormap.npy."""
    if path.suffix.lower() != ".npy":
        return Palette.load(path)
    try:
        with file_errors(path):
            return Palette(np.load(path))
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None
    except (ValueError, EOFError):
        raise InvalidError(f"{path} is no NumPy array of colours") from None
