"""The built-in sensor model: from what a sensor can see to the SensorData that it reports."""

import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sensorloop.columns import Table, spans, table_type
from sensorloop_osi import detections, frames, noise
from sensorloop_osi.coverage import identity
from sensorloop_osi.presets import REPORTS, Quality
from sensorloop_osi.rig import Sensor
from sensorloop_osi.scenery import Scenery
from sensorloop_osi.sighting import MOVING, Sighting, Viewpoint
from sensorloop_osi.weather import share_of_range

LINES = "lane_boundary"

_SETTINGS = table_type(
    "seed true_ids certain noisy", " ".join(["reach", "horizontal", *vars(Quality())])
)
_NO_TRACKS = np.empty(0, noise.TRACK)


class BuiltInModel:
    """It reads only what a SensorView of the same sighting would hold."""

    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self.detected = 0
        """How many moving objects its last result reports."""
        fields = [REPORTS[word] for word in sensor.reports]
        self._settings = {field: _settings(sensor, field) for field in fields}
        self._tracks = dict.fromkeys(fields, _NO_TRACKS)
        self._issued = np.zeros(1, np.int64)
        self._blank = detections.blank(sensor.id)
        self._heading = detections.Heading(fields)
        self._scenery: Scenery | None = None
        self._viewpoint: Viewpoint | None = None
        self._identity, self._reach = b"", sensor.range

    def sense(self, sighting: Sighting, ready_ns: int) -> bytes:
        world, _, scenery = sighting.scene
        now = world.time_ns
        if scenery is not self._scenery:
            self._scenery = scenery
            self._reach = self._sensor.range * share_of_range(
                self._sensor.quality, scenery.conditions
            )
            for settings in self._settings.values():
                settings["reach"] = self._reach
        if sighting.viewpoint != self._viewpoint:
            self._viewpoint = sighting.viewpoint
            self._identity = _identity(self._sensor.id, sighting.viewpoint)
        parts: list[Any] = [self._identity, self._heading.next(now, ready_ns)]
        for field, settings in self._settings.items():
            if field != MOVING and not world.static[field].data:
                continue
            if field == LINES:
                found, source = self._lines(sighting)
            else:
                things, sights = sighting.of(field)
                found, source = sighting.locate(things, sights, self._blank), things.source
            found = self._measure(field, found, now)
            parts.append(detections.WRITERS[field].write(found, source))
            if field != MOVING:
                continue
            count = noise.count_ghosts(settings, now)
            self.detected = len(found) + count
            if count:
                ghosts = self._blank.repeat(count)
                noise.make_ghosts(ghosts, settings, now, self._issued, sighting.poses)
                parts.append(detections.WRITERS[field].write(ghosts))
        return b"".join(parts)

    def _measure(self, field: str, found: Table, time_ns: int) -> Table:
        tracks, settings = self._tracks[field], self._settings[field]
        following = np.empty(len(found) + len(tracks), noise.TRACK)
        count, kept = noise.measure(
            found, tracks, settings, time_ns, self._issued, detections.SIMILAR, following
        )
        self._tracks[field] = following[:kept]
        return found[:count]

    def _lines(self, sighting: Sighting) -> tuple[Table, bytes]:
        """A row for each stretch of a boundary that is in view, and the bytes of their points."""
        world = sighting.scene.world
        section = world.static[LINES]
        stretches, local = sighting.lines(LINES, self._reach)
        found = np.empty(len(stretches), detections.DETECTION)
        points = np.zeros(len(local), detections.LINE_POINT)
        firsts = frames.trace_lines(
            section.items, section.parts, stretches, local, self._blank, found, points
        )
        noise.blur_points(points, self._settings[LINES], world.time_ns)
        source = b""
        for column, writer in zip(
            ("outline", "outline_rmse"), detections.LINE_WRITERS, strict=True
        ):
            written, offsets = writer.write_with_offsets(points)
            found[column] = spans(offsets[firsts] + len(source))
            source += written.tobytes()
        return found, source


@lru_cache(maxsize=256)
def _identity(sensor_id: int, viewpoint: Viewpoint) -> bytes:
    """Unary calls each make a model, and mostly the same one."""
    return identity(sensor_id, viewpoint).SerializeToString()


def _settings(sensor: Sensor, field: str) -> Table:
    """The sensor's numbers for one sort of thing, as the kernel takes them."""
    quality = sensor.quality
    if field != MOVING:
        quality = replace(quality, false_positives=0, class_confusion=0, yaw_noise_deg=0)
    numbers = vars(quality)
    # Ghosts need ids of their own, and so does a line that comes into view twice.
    true_ids = sensor.preset == "ideal" and not sensor.quality.false_positives and field != LINES
    certain = quality.detection_probability == 1 and not quality.false_positives
    noisy = any(value for name, value in numbers.items() if "noise" in name)
    seed = np.uint64(sensor.seed ^ zlib.crc32(field.encode()) << 16).astype(np.int64)
    row = seed, true_ids, certain, noisy, sensor.range, Viewpoint.of(sensor).horizontal
    return np.array([(*row, *numbers.values())], _SETTINGS)
