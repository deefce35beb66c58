"""A channel's samples as a stream's frames, whether they are plain pictures or ROS messages."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import STILLS, VIDEO
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.messages.native import holds_pictures
from sensorloop.sample import Sample
from sensorloop_encoder.encoder import Encoder
from sensorloop_encoder.plan import Plan
from sensorloop_encoder.session import Packet

_GREY = {"uint8": "mono8", "uint16": "mono16"}


class Feed:
    """Each message has its own size and format. When they change, a new stream begins."""

    def __init__(self, encoder: Encoder, channel: Channel, plan: Plan, name: str = "") -> None:
        self.channel, self.plan = channel, plan
        self._encoder, self._name, self._wrapped = encoder, name, holds_pictures(channel)
        self._stream = None if self._wrapped else encoder.stream(channel, plan, name)

    def encode(self, sample: Sample, keyframe: bool) -> Packet:
        frame: memoryview | NDArray[Any] = sample.payload
        if self._wrapped:
            camera, frame = _unwrapped(sample)
            if not self._stream or self._stream.camera != camera:
                self.close()
                self._stream = self._encoder.stream(camera, self.plan, self._name)
        assert self._stream
        return self._stream.encode(frame, keyframe)

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def _unwrapped(sample: Sample) -> tuple[Channel, memoryview | NDArray[Any]]:
    try:
        picture = sample.native()
        if picture.info.encoding not in (*STILLS, *VIDEO):
            return picture.info, picture.payload
        pixels = picture.array()
    except DecodeError as error:
        # It is this frame that is at fault, and not the codec.
        raise InvalidError(str(error)) from None
    encoding = "bgr8" if pixels.ndim == 3 else _GREY[pixels.dtype.name]
    return replace(
        picture.info, encoding=encoding, width=pixels.shape[1], height=len(pixels)
    ), pixels
