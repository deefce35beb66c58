"""Detections, lidar points and ground truth, drawn over a camera's frames."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle

import numpy as np

from sensorloop.channel import Channel, as_patterns, matches
from sensorloop.display.overlay.drawing import Picture, draw_boxes, draw_points
from sensorloop.display.overlay.layers import SEEK_NS, Layer, Points, Truth, layer_of
from sensorloop.display.overlay.placement import Place, Placement
from sensorloop.display.overlay.projection import Projection
from sensorloop.errors import DamagedError, DecodeError, Error, NotFoundError
from sensorloop.formats.exporters.pictures import as_bgr8, colours_of, is_camera
from sensorloop.geometry import Boxes
from sensorloop.messages.native import MISFITS
from sensorloop.rec.recording import Recording
from sensorloop.sample import Sample

# As BGR.
COLOURS = {
    "green": (60, 255, 60),
    "magenta": (255, 80, 255),
    "yellow": (0, 235, 255),
    "cyan": (255, 255, 0),
    "orange": (0, 140, 255),
}
WHITE = (255, 255, 255)


class Overlay:
    """Draws the channels that match. Ground truth takes a pattern other than a bare `*`.

    It is fastest when frames come in the order of their times, from whichever cameras.
    """

    def __init__(self, recording: Recording, patterns: str | Iterable[str] = "*") -> None:
        self._recording, self._placement = recording, Placement(recording)
        wanted = as_patterns([patterns])
        named = [pattern for pattern in wanted if pattern != "*"]
        layers = [
            layer
            for name, channel in sorted(recording.channels.items())
            if matches(name, wanted) and (layer := layer_of(recording, channel, self._placement))
            if not isinstance(layer, Truth) or matches(name, named)
        ]
        layers.sort(key=lambda layer: (not isinstance(layer, Points), not isinstance(layer, Truth)))
        self._layers, colours = layers, cycle(COLOURS)
        self.legend = {
            layer.channel.name: "points"
            if isinstance(layer, Points)
            else "white"
            if isinstance(layer, Truth)
            else next(colours)
            for layer in layers
        }
        """By channel: "points", or the colour of its boxes."""
        self.drawn: set[str] = set()
        """The channels that have been related to a frame."""
        self.omitted: dict[str, str] = {}
        """By channel, the first reason for which it was not drawn, or not drawn on."""
        self._cameras: dict[tuple[Channel, int, int], tuple[Projection, Place] | None] = {}

    def picture(self, frame: Sample) -> Picture:
        """A camera's frame as 8-bit BGR, with what was measured at about its time."""
        picture = np.array(as_bgr8(colours_of(frame)), order="C")
        if not self._layers or not (camera := self._camera(frame, *picture.shape[1::-1])):
            return picture
        for layer in self._layers:
            time_ns = frame.time_ns + shift_of(self._recording, frame.info)
            try:
                self._draw(picture, *camera, layer, time_ns)
            except DamagedError:
                raise
            except Error as error:
                self._omit(layer.channel.name, error)
        return picture

    def _draw(
        self, picture: Picture, lens: Projection, camera: Place, layer: Layer, time_ns: int
    ) -> None:
        name = layer.channel.name
        if not (things := layer.at(time_ns - shift_of(self._recording, layer.channel))):
            return
        if things.place.root != camera.root:
            raise NotFoundError(f"nothing relates {things.place.root} to {camera.root}")
        pose = things.place.pose.seen_from(camera.pose)
        if isinstance(things.shapes, Boxes):
            colour = COLOURS.get(self.legend[name], WHITE)
            draw_boxes(picture, lens, pose, things.shapes, colour, not isinstance(layer, Truth))
        else:
            draw_points(picture, lens, pose, things.shapes)
        self.drawn.add(name)

    def _camera(self, frame: Sample, width: int, height: int) -> tuple[Projection, Place] | None:
        if (key := (frame.info, width, height)) not in self._cameras:
            self._cameras[key] = None
            try:
                lens, place = self._placement.camera(frame, width, height)
                self._cameras[key] = Projection(lens, width, height), place
            except DamagedError:
                raise
            except (Error, *MISFITS) as error:
                self._omit(frame.channel, error)
        return self._cameras[key]

    def _omit(self, name: str, cause: Exception) -> None:
        self.omitted.setdefault(name, str(cause).removeprefix(f"{name}: "))


def overlaid(
    recording: Recording,
    camera_channel: str,
    times_ns: Iterable[int],
    patterns: str | Iterable[str] = ("*",),
) -> Iterator[tuple[int, Picture]]:
    """For each of the rising times, the camera's last frame by then: its own time, and its picture.

    Times are on the recording's timeline. One is left out if there is no frame by then, or if that
    cannot be decoded. A camera without a calibration gives plain pictures.
    """
    channel = recording.channels.get(camera_channel)
    if not channel or not is_camera(channel):
        raise NotFoundError(f"{recording.path} has no camera {camera_channel}")
    overlay, shift_ns = Overlay(recording, patterns), shift_of(recording, channel)
    for frame in _in_force(recording, camera_channel, (int(t) - shift_ns for t in times_ns)):
        with suppress(DecodeError):
            yield frame.time_ns + shift_ns, overlay.picture(frame)


def shift_of(recording: Recording, channel: Channel) -> int:
    """What moves a time on its clock onto the recording's timeline."""
    zero = recording.offsets.get(recording.timeline or "", 0)
    return recording.offsets.get(channel.clock, zero) - zero


def _in_force(recording: Recording, name: str, times_ns: Iterable[int]) -> Iterator[Sample]:
    first_ns = next(total.start_ns for total in recording.summary() if total.channel.name == name)
    last: Sample | None = None
    ahead: Sample | None = None
    coming: Iterator[Sample] = iter(())
    for time_ns in times_ns:
        if first_ns is None or time_ns < first_ns:
            continue
        if not last or time_ns < last.time_ns or (ahead and time_ns - ahead.time_ns > SEEK_NS):
            last, ahead, back_ns = None, None, SEEK_NS // 16
            # Further and further back, since the camera may have been silent for a while.
            while not (ahead and ahead.time_ns <= time_ns):
                coming = recording.samples(name, start_ns=time_ns - back_ns)
                ahead, back_ns = next(coming, None), back_ns * 4
        while ahead and ahead.time_ns <= time_ns:
            last, ahead = ahead, next(coming, None)
        assert last
        yield last
