"""MP4: one camera at its own times, or a mosaic."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
from numpy.typing import NDArray

from sensorloop.channel import Channel, matches
from sensorloop.display.overlay import Overlay
from sensorloop.encodings import VIDEO
from sensorloop.errors import DecodeError, InvalidError, NotFoundError
from sensorloop.formats.exporters.mosaic import Mosaic
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.exporters.pictures import colours_of, is_camera
from sensorloop.formats.mp4 import Packet, write_mp4
from sensorloop.sample import Flag, Sample

# Hard to tell from the original.
QP = 18
KEYFRAME_INTERVAL = 30

_BT601, _LIMITED = 6, 1


def write(outflow: Outflow, path: Path) -> None:
    totals = outflow.totals
    names = outflow.keep(
        lambda channel: is_camera(channel) and totals[channel.name].count, "pictures"
    )
    channel, overlay = outflow.channels[0], _overlay(outflow)
    picture_of = overlay.picture if overlay else colours_of
    if len(names) > 1 or outflow.rate_hz:
        mosaic = Mosaic(outflow, names, picture_of)
        packets = _encoded(mosaic, "the mosaic", mosaic.rate_hz)
        outflow.report.notes.append(f"at {mosaic.rate_hz:g} Hz, row by row: {', '.join(names)}")
    elif not overlay and all(each.encoding in VIDEO for each in outflow.channels):
        packets = _as_they_are(outflow)
    else:
        packets = _encoded(_pictures(outflow, picture_of), channel.name, channel.rate_hz)
    if not write_mp4(path, packets) or not outflow.report.samples:
        raise DecodeError(f"{', '.join(names)} has no picture that can be decoded")
    if overlay:
        _explain(outflow, overlay)


def _overlay(outflow: Outflow) -> Overlay | None:
    if not outflow.overlay:
        return None
    overlay = Overlay(outflow.recording, outflow.overlay)
    for pattern in outflow.overlay:
        if not any(matches(name, [pattern]) for name in overlay.legend):
            raise NotFoundError(
                f"{outflow.recording.path} has no points or OSI objects in {pattern}"
                + "; ground truth has to be named" * (pattern == "*")
            )
    return overlay


def _explain(outflow: Outflow, overlay: Overlay) -> None:
    unseen = dict.fromkeys(overlay.legend, "nothing was measured near a frame's time")
    omitted = overlay.omitted | {
        name: overlay.omitted.get(name, cause)
        for name, cause in unseen.items()
        if name not in overlay.drawn
    }
    causes = [f"{name}: {cause}" for name, cause in omitted.items()]
    if not overlay.drawn:
        raise InvalidError(f"nothing can be drawn: {causes[0]}")
    drawn = (f"{name} ({look})" for name, look in overlay.legend.items() if name in overlay.drawn)
    outflow.report.notes += [f"drawn: {', '.join(drawn)}"]
    outflow.report.notes += [f"left out of the overlay: {cause}" for cause in causes]


def _as_they_are(outflow: Outflow) -> Iterator[Packet]:
    """Less what follows a gap."""
    decodable = False
    for time_ns, sample in outflow.samples():
        keyframe = bool(sample.flags & Flag.KEYFRAME)
        if decodable := keyframe or (decodable and not sample.missed):
            yield Packet(sample.info, time_ns, bytes(sample.payload), keyframe)
        else:
            outflow.skip(sample.channel)


def _pictures(
    outflow: Outflow, picture_of: Callable[[Sample], NDArray[Any]]
) -> Iterator[tuple[int, NDArray[Any]]]:
    for time_ns, sample in outflow.samples():
        try:
            picture = picture_of(sample)
        except DecodeError:
            outflow.skip(sample.channel)
            continue
        if picture.itemsize > 1:
            raise InvalidError(f"{sample.channel} has more than 8 bits; export it as pictures")
        yield time_ns, picture


def _encoded(
    pictures: Iterable[tuple[int, NDArray[Any]]], name: str, rate_hz: float
) -> Iterator[Packet]:
    """From BGR or grey. An odd size is padded by a pixel."""
    codec, times = av.CodecContext.create("libx264", "w"), {}
    assert isinstance(codec, av.VideoCodecContext)
    codec.pix_fmt, codec.time_base, codec.gop_size = "yuv420p", Fraction(1, 30), KEYFRAME_INTERVAL
    codec.colorspace, codec.color_range, codec.thread_type = _BT601, _LIMITED, "AUTO"
    codec.options = {"qp": str(QP), "preset": "superfast", "bf": "0"}
    channel = None

    def packets(frame: av.VideoFrame | None) -> Iterator[Packet]:
        assert channel
        for packet in codec.encode(frame):
            yield Packet(channel, times.pop(packet.pts), bytes(packet), packet.is_keyframe)

    for number, (times[number], picture) in enumerate(pictures):
        height, width = picture.shape[:2]
        if not channel:
            channel = Channel(name, "h264", width=width, height=height, rate_hz=rate_hz)
            codec.width, codec.height = width + width % 2, height + height % 2
        if (width, height) != (channel.width, channel.height):
            raise InvalidError(f"{name} changes its size; export it as pictures, or with --fps")
        if width % 2 or height % 2:
            picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        bgr = picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2BGR)
        planes: Any = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts = number
        yield from packets(frame)
    if channel:
        yield from packets(None)
