"""A V4L2 camera, or any other input of FFmpeg's."""

import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from itertools import count, islice, takewhile
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from sensorloop.bridges.capture import Outlet, Sensor
from sensorloop.channel import Channel, checked_name
from sensorloop.encodings import BAYER_ORDERS, PIXEL_FORMATS
from sensorloop.errors import Error, InvalidError
from sensorloop.media.color import frame_to_bgr
from sensorloop.media.packets import KEPT, colors_of, packet_channel, whole
from sensorloop.sample import Flag

OPEN_SECONDS, SILENCE_SECONDS = 15.0, 10.0
# A packet that is this much earlier than the one before led us to expect had been waiting too.
RUSH_NS, MAX_HELD_PACKETS = 2_000_000, 600
# FFmpeg's pixel formats that a channel holds as they are.
_PLAIN = {
    "bgr24": "bgr8",
    "rgb24": "rgb8",
    "bgra": "bgra8",
    "gray": "mono8",
    "gray16le": "mono16",
    "grayf32le": "mono32f",
    "nv12": "nv12",
    **{f"bayer_{order}8": f"bayer_{order}8" for order in BAYER_ORDERS},
    **{f"bayer_{order}16le": f"bayer_{order}16" for order in BAYER_ORDERS},
}


class VideoSensor(Sensor):
    """JPEG, and H.264 and HEVC without B-frames, go as they come. Anything else is decoded."""

    def __init__(
        self,
        source: str,
        name: str,
        *,
        format: str = "",
        options: Mapping[str, str] | None = None,
        decode: bool = False,
    ) -> None:
        """`format` and `options` are those of FFmpeg's input."""
        super().__init__()
        self.place, self._name = without_secrets(source), checked_name(name)
        format = format or ("v4l2" if re.match(r"/dev/(video|v4l/)", source) else "")
        self._stamped = format in ("v4l2", "video4linux2")
        options = {**({"timestamps": "abs"} if self._stamped else {}), **(options or {})}
        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always", av.UnusedOptionWarning)
                patience = OPEN_SECONDS, SILENCE_SECONDS
                container = av.open(
                    source, "r", format or None, container_options=options, timeout=patience
                )
        except av.FFmpegError as error:
            raise InvalidError(f"cannot open {self.place}: {error.strerror}") from None
        except ValueError:
            raise InvalidError(f"FFmpeg has no input format {format!r:.60}") from None
        self._container = self._resources.enter_context(container)
        # The warning has their values too, and one may be a password.
        said = " ".join(str(warning.message) for warning in warned)
        if unused := [key for key in options if f"{key!r}: " in said]:
            self._resources.close()
            raise InvalidError(f"this input has no use for the option {unused[0]!r:.60}")
        if not container.streams.video:
            self._resources.close()
            raise InvalidError(f"{self.place} holds no video")
        self._stream = container.streams.video[0]
        # What has no pace of its own is given that of its times.
        self._paced = format == "lavfi" or bool(container.duration) or os.path.isfile(source)  # noqa: PTH113
        codec = self._stream.codec_context
        self._as_it_comes = codec.name in KEPT and not (codec.has_b_frames or decode)
        self._fields: dict[str, Any] = {
            "rate_hz": float(self._stream.guessed_rate or 0),
            "metadata": {
                "device": self.place,
                "timestamps": "kernel" if self._stamped else "stream",
            },
        }
        self._shift_ns: int | None = 0 if self._stamped else None
        self._scaler, self._dropped = VideoReformatter(), 0
        self._untimed = count()
        self._layout: tuple[dict[str, Any], Channel] | None = None

    def capture(self, outlet: Outlet, stop: threading.Event) -> None:
        packets = self._in_step(
            takewhile(lambda _: not stop.is_set(), self._container.demux(self._stream))
        )
        samples = self._kept(packets) if self._as_it_comes else self._decoded(packets)
        try:
            for channel, payload, pts, flags in samples:
                time_ns = self._time_ns(pts)
                if self._paced and stop.wait((time_ns - time.time_ns()) / 1e9):
                    break
                dropped, self._dropped = self._dropped, 0
                outlet.send(channel, payload, time_ns, dropped, flags)
        except av.FFmpegError as error:
            silent = isinstance(error, av.error.ExitError)
            cause = f"nothing has come for {SILENCE_SECONDS:g} s" if silent else error.strerror
            if not stop.is_set():
                raise Error(f"cannot read {self.place}: {cause}") from None
        outlet.lose(self._name, self._dropped)

    def _in_step(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        """Ties a live stream's times to the host's clock, once packets no longer come in a rush.

        The first have been waiting since FFmpeg began to probe the stream.
        """
        held = []
        for packet in () if self._paced or self._stamped else islice(packets, MAX_HELD_PACKETS):
            held.append(packet)
            if packet.dts is not None:
                shift_ns = time.time_ns() - self._nanoseconds(packet.dts)
                if self._shift_ns is not None and shift_ns > self._shift_ns - RUSH_NS:
                    break
                self._shift_ns = shift_ns
            elif packet.pts is None and len(held) > 1:
                break
        yield from held
        yield from packets

    def _nanoseconds(self, ticks: int) -> int:
        tick = self._stream.time_base
        return int(ticks * tick.numerator * 10**9 // tick.denominator) if tick else 0

    def _time_ns(self, pts: int | None) -> int:
        if pts is None:
            if not (self._paced and self._fields["rate_hz"]):
                return time.time_ns()
            time_ns: int = round(next(self._untimed) * 1e9 / self._fields["rate_hz"])
        else:
            time_ns = self._nanoseconds(pts)
        if self._shift_ns is None:
            self._shift_ns = time.time_ns() - time_ns
        return time_ns + self._shift_ns

    def _sound(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        for packet in packets:
            if packet.is_corrupt:
                self._dropped += 1
            else:
                yield packet

    def _kept(self, packets: Iterator[av.Packet[Any]]) -> Iterator[tuple[Channel, Any, Any, int]]:
        channel = Channel.of(
            packet_channel(self._name, self._stream.codec_context, 0), **self._fields
        )
        for packet in whole(self._stream, (p for p in self._sound(packets) if p.size)):
            yield channel, memoryview(packet), packet.pts, Flag.KEYFRAME * packet.is_keyframe

    def _decoded(
        self, packets: Iterator[av.Packet[Any]]
    ) -> Iterator[tuple[Channel, Any, Any, int]]:
        for packet in self._sound(packets):
            try:
                frames = self._stream.decode(packet)
            except av.error.InvalidDataError:
                self._dropped += 1
                continue
            for frame in frames:
                yield (*self._picture(frame), frame.pts, 0)

    def _picture(self, frame: av.VideoFrame) -> tuple[Channel, Any]:
        encoding = _PLAIN.get(frame.format.name)
        layout: dict[str, Any] = {"width": frame.width, "height": frame.height}
        if encoding == "nv12" and not (frame.width % 2 or frame.height % 2):
            layout, pixels = layout | colors_of(frame), frame.to_ndarray()
        elif encoding and encoding != "nv12":
            plane, (dtype, components, *_) = frame.planes[0], PIXEL_FORMATS[encoding]
            rows = np.frombuffer(plane, np.uint8, frame.height * plane.line_size)  # type: ignore[call-overload]
            row_bytes = frame.width * components * np.dtype(dtype).itemsize
            pixels = np.ascontiguousarray(rows.reshape(frame.height, -1)[:, :row_bytes]).ravel()
        else:
            encoding, pixels = "bgr8", frame_to_bgr(frame, self._scaler)
        layout["encoding"] = encoding
        if not self._layout or self._layout[0] != layout:
            self._layout = layout, Channel(self._name, **layout, **self._fields)
        return self._layout[1], pixels


def without_secrets(source: str) -> str:
    """Of a URL only the scheme and the host: a password or a key can be in any other part."""
    scheme, separator, rest = source.partition("://")
    host, *others = re.split(r"[/?#&;]", rest, maxsplit=1)
    # An @ further on may end a password with a slash in it, or be part of a key.
    return scheme + separator + ("" if "@" in "".join(others) else host.rpartition("@")[2])
