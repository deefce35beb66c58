"""Cameras."""

from typing import Any

import numpy as np
from foxglove.messages import CameraCalibration, CompressedImage, CompressedVideo, RawImage
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.display.topic import Display, Shown, foxglove_topic, stamp
from sensorloop.encodings import BAYER, VIDEO
from sensorloop.media.color import mosaic_to_bgr
from sensorloop.media.video import VideoTrack
from sensorloop.messages.cameras import DISTORTION_MODELS
from sensorloop.sample import Flag, Sample

_RAW = {"uint8": "mono8", "uint16": "mono16", "float32": "32FC1"}
_AS_THEY_ARE = ("rgb8", "bgr8", "bgra8", "mono8")
# How many coefficients viewers want of each model.
_COEFFICIENTS = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}


def picture_display(channel: Channel) -> Display:
    # Browsers decode neither lossless 4:4:4 video nor labels that have to be snapped.
    if channel.encoding in VIDEO and channel.color_matrix != "identity" and not channel.palette:
        return Video(channel)
    return Stills(channel) if channel.encoding in ("jpeg", "png") else Pixels(channel)


class Video(Display):
    """Leaves out what a viewer could not decode: all from a gap up to the next keyframe."""

    def __init__(self, channel: Channel) -> None:
        self.topics = [foxglove_topic(channel.name, CompressedVideo)]
        self._format = "h264" if channel.encoding == "h264" else "h265"
        self._whole = False

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        self._whole = bool(sample.flags & Flag.KEYFRAME) or (self._whole and not sample.missed)
        if not self._whole:
            return []
        message = CompressedVideo(**_compressed(sample, time_ns), format=self._format)
        return [Shown(self.topics[0], time_ns, message.encode())]

    def is_bulky(self, sample: Sample) -> bool:
        # The largest packets are keyframes, without which the others are of no use.
        return False

    def finish(self) -> list[Shown]:
        self._whole = False
        return []


class Stills(Display):
    def __init__(self, channel: Channel) -> None:
        self.topics = [foxglove_topic(channel.name, CompressedImage)]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        message = CompressedImage(**_compressed(sample, time_ns), format=sample.info.encoding)
        return [Shown(self.topics[0], time_ns, message.encode())]


class Pixels(Display):
    def __init__(self, channel: Channel) -> None:
        self.topics = [foxglove_topic(channel.name, RawImage)]

    def is_bulky(self, sample: Sample) -> bool:
        return True

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        channel = sample.info
        if isinstance(sample.decoder, VideoTrack):
            return []
        if channel.encoding in _AS_THEY_ARE:
            encoding, width, height = channel.encoding, channel.width, channel.height
            data = bytes(sample.payload)
        else:
            pixels = _decoded(sample)
            encoding = "bgr8" if pixels.ndim == 3 else _RAW[pixels.dtype.name]
            (height, width), data = pixels.shape[:2], pixels.tobytes()
        message = RawImage(
            timestamp=stamp(time_ns),
            frame_id=channel.name,
            width=width,
            height=height,
            encoding=encoding,
            step=len(data) // height,
            data=data,
        )
        return [Shown(self.topics[0], time_ns, message.encode())]


class Lens(Display):
    def __init__(self, channel: Channel) -> None:
        assert channel.calibration
        self.topics = [foxglove_topic(f"{channel.name}/calibration", CameraCalibration)]
        _, _, (fx, fy, cx, cy), ours, distortion = channel.calibration
        model = {ours: theirs for theirs, ours in DISTORTION_MODELS.items()}.get(ours, "plumb_bob")
        self._fields: dict[str, Any] = {
            "frame_id": channel.name,
            "width": channel.width,
            "height": channel.height,
            "distortion_model": "kannala_brandt" if model == "equidistant" else model,
            "D": [*distortion, *[0.0] * 8][: _COEFFICIENTS[model]],
            "K": [fx, 0, cx, 0, fy, cy, 0, 0, 1],
            "R": np.eye(3).ravel().tolist(),
            "P": [fx, 0, cx, 0, 0, fy, cy, 0, 0, 0, 1, 0],
        }

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        message = CameraCalibration(timestamp=stamp(time_ns), **self._fields)
        return [Shown(self.topics[0], time_ns, message.encode())]


def _compressed(sample: Sample, time_ns: int) -> dict[str, Any]:
    return {"timestamp": stamp(time_ns), "frame_id": sample.channel, "data": bytes(sample.payload)}


def _decoded(sample: Sample) -> NDArray[Any]:
    pixels = sample.array()
    return mosaic_to_bgr(sample.info, pixels) if sample.info.plain_format in BAYER else pixels
