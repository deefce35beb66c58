"""Inter-coded video, decoded only when someone asks for a picture.

A picture needs every packet since its keyframe. So each sample refers to its group of packets, and
any sample can be decoded at any time, in any order; in order, each packet is decoded once.
"""

import re
import threading
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.media.decode import Decoder

if TYPE_CHECKING:
    from sensorloop.media.video_decoder import VideoDecoder

MAX_GROUP_BYTES = 256 << 20
# By codec: the start of a slice. The first of a packet is in the group if that is a keyframe.
_SLICES = {
    "h264": re.compile(rb"\0\0\x01(?:([\x25\x45\x65])|[\x01\x21\x41\x61])"),
    "hevc": re.compile(rb"\0\0\x01(?:([\x20-\x2b])|[\x00-\x13])"),
}


def is_keyframe(encoding: str, packet: bytes | memoryview) -> bool:
    first = _SLICES[encoding].search(packet)
    return bool(first and first[1])


class VideoTrack(Decoder):
    """Follows one channel's packets. As a decoder it stands for those that have no keyframe."""

    __slots__ = ("_decoder", "_group", "_group_bytes", "_lock")

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._group: list[bytes] | None = None
        self._group_bytes = 0
        self._lock = threading.Lock()
        self._decoder: VideoDecoder | None = None

    def follow(self, payload: memoryview, keyframe: bool, after_gap: bool) -> Decoder:
        if keyframe:
            self._group, self._group_bytes = [], 0
        elif after_gap or self._group_bytes > MAX_GROUP_BYTES:
            self._group = None
        if self._group is None:
            return self
        # A copy, so that a group never pins shared memory.
        self._group.append(bytes(payload))
        self._group_bytes += len(payload)
        return _Packet(self, self._group)

    def array(self, payload: memoryview) -> NDArray[Any]:
        raise DecodeError(
            f"{self.channel.name}: this picture depends on packets that were missed; "
            "decoding goes on at the next keyframe"
        )

    def picture(self, group: list[bytes], count: int) -> NDArray[Any]:
        """The picture that the first `count` packets of `group` lead to."""
        # PyAV and OpenCV take a tenth of a second to load, which most subscribers can be spared.
        from sensorloop.media.video_decoder import VideoDecoder

        with self._lock:
            self._decoder = self._decoder or VideoDecoder(self.channel)
            return self._decoder.picture(group, count)


class _Packet(Decoder):
    __slots__ = ("_count", "_group", "_track")

    def __init__(self, track: VideoTrack, group: list[bytes]) -> None:
        super().__init__(track.channel)
        self._track, self._group, self._count = track, group, len(group)

    def array(self, payload: memoryview) -> NDArray[Any]:
        return self._track.picture(self._group, self._count)
