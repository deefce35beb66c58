"""Inter-coded video, decoded only when someone asks for a picture.

A picture needs every packet since its keyframe. So each sample refers to its group of packets, and
any sample can be decoded at any time, in any order; in order, each packet is decoded once.
"""

import threading
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.media.color import frame_to_bgr
from sensorloop.media.decode import Decoder

if TYPE_CHECKING:
    import av

MAX_GROUP_BYTES = 256 << 20


class VideoTrack(Decoder):
    """Follows one channel's packets. As a decoder it stands for those that have no keyframe."""

    __slots__ = ("_codec", "_decoded", "_frame", "_group", "_group_bytes", "_lock", "_scaler")

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._group: list[bytes] | None = None
        self._group_bytes = 0
        self._lock = threading.Lock()
        self._codec: av.VideoCodecContext | None = None
        self._scaler: av.video.reformatter.VideoReformatter | None = None
        self._frame: av.VideoFrame | None = None
        # The group that the codec is in, and how many of its packets it has had.
        self._decoded: tuple[list[bytes] | None, int] = (None, 0)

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
        import av

        channel = self.channel
        with self._lock:
            if self._codec is None or self._scaler is None:
                self._codec = av.Codec(channel.encoding, "r").create("video")
                self._codec.options = {"flags": "low_delay", "err_detect": "explode"}
                self._codec.thread_count = 1
                self._scaler = av.video.reformatter.VideoReformatter()
            current, done = self._decoded
            if current is not group or done > count:
                self._codec.flush_buffers()
                done = 0
            self._decoded = (None, 0)
            try:
                for packet in group[done:count]:
                    (self._frame,) = self._codec.decode(av.Packet(packet))
            except av.FFmpegError as error:
                raise DecodeError(f"{channel.name}: {error.strerror}") from None
            except ValueError:
                raise DecodeError(
                    f"{channel.name}: a packet must hold one picture, with no B-frames"
                ) from None
            self._decoded = (group, count)
            assert self._frame is not None
            picture = frame_to_bgr(self._frame, self._scaler)
        # Codecs pad odd sizes.
        return picture[: channel.height or None, : channel.width or None]


class _Packet(Decoder):
    __slots__ = ("_count", "_group", "_track")

    def __init__(self, track: VideoTrack, group: list[bytes]) -> None:
        super().__init__(track.channel)
        self._track, self._group, self._count = track, group, len(group)

    def array(self, payload: memoryview) -> NDArray[Any]:
        return self._track.picture(self._group, self._count)
