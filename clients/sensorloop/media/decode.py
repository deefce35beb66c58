"""Payloads to arrays, for every encoding whose samples stand alone.

OpenCV and zstandard are imported by the first picture that needs them: most programs need neither.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import STILLS
from sensorloop.errors import DecodeError
from sensorloop.media.color import to_bgr
from sensorloop.payload import pixels_of, view_of

if TYPE_CHECKING:
    from sensorloop.batch import Batch
    from sensorloop.messages.table import Table

_EXR = b"\x76\x2f\x31\x01"


class Native(NamedTuple):
    """What a message or a packet holds, as one of our own channels would."""

    decoder: "Decoder"
    payload: memoryview


class Decoder:
    """Gives what a channel's samples hold. `Sample` explains the methods."""

    __slots__ = ("channel",)

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def follow(self, payload: memoryview, keyframe: bool, after_gap: bool) -> "Decoder":
        """Takes note of the channel's next payload, and returns the decoder for that sample."""
        return self

    def array(self, payload: memoryview) -> NDArray[Any]:
        channel = self.channel
        if channel.encoding in STILLS:
            return _still(channel, payload)
        if channel.encoding == "zstd":
            payload = decompressed(channel, payload)
        if channel.plain_format:
            pixels = pixels_of(channel, payload)
            # OpenCV and most other libraries take the host's byte order for granted.
            if not pixels.dtype.isnative:
                pixels = pixels.astype(pixels.dtype.newbyteorder("="))
            return to_bgr(channel, pixels)
        return view_of(channel, payload)

    def native(self, payload: memoryview, time_ns: int) -> Native | None:
        return None

    def message(self, payload: memoryview) -> Any:
        channel = self.channel
        raise DecodeError(f"{channel.name} holds {channel.encoding}, not messages; use array()")

    def values(self, payload: memoryview) -> dict[str, Any]:
        return {}

    def tables(self, batch: "Batch", wanted: Callable[[str], bool]) -> "Iterator[Table]":
        return iter(())


def _still(channel: Channel, payload: memoryview) -> NDArray[Any]:
    picture = decode_still(payload)
    if picture is None:
        raise DecodeError(f"{channel.name}: the payload is not a {channel.encoding} picture")
    return picture[..., :3] if picture.ndim == 3 else picture


def decode_still(data: bytes | memoryview) -> NDArray[Any] | None:
    """A picture file's content as grey, BGR or BGRA of its own depth; None if it is none."""
    if data[: len(_EXR)] == _EXR:
        import av

        try:
            (frame,) = av.CodecContext.create("exr", "r").decode(av.Packet(bytes(data)))
        except (av.FFmpegError, ValueError):
            return None
        # Of a colour picture, which is how some tools store depth, the red.
        pixels = frame.to_ndarray().astype(np.float32, copy=False)
        return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., 0])
    import cv2

    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None


def decompressed(channel: Channel, payload: memoryview) -> memoryview:
    import zstandard

    size = channel.picture_bytes
    try:
        if zstandard.frame_content_size(payload) in (size, -1):
            # NumPy asks for huge pages, which are far cheaper to touch first than those of bytes.
            pixels = np.empty(size + 1, np.uint8).data
            if zstandard.ZstdDecompressor().stream_reader(payload).readinto(pixels) == size:
                return pixels[:size].toreadonly()
    except zstandard.ZstdError as error:
        raise DecodeError(f"{channel.name}: {error}") from None
    raise DecodeError(f"{channel.name}: the payload does not hold a picture of {size} bytes")
