"""H.264 and HEVC packets to pictures, on NVDEC where that gives the very same ones."""

import os
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.media.color import FFMPEG_MATRICES, FFMPEG_RANGES, UNTAGGED, frame_to_bgr, plane_of
from sensorloop.media.palette import Palette

NVDEC_VARIABLE = "SENSORLOOP_NVDEC"


def open_codec(encoding: str, on_gpu: bool) -> av.VideoCodecContext:
    # The primary context is shared, where one of our own would cost GPU memory for each camera.
    cuda = HWAccel("cuda", allow_software_fallback=False, options={"primary_ctx": "1"})
    codec = av.CodecContext.create(encoding, "r", hwaccel=cuda if on_gpu else None)
    assert isinstance(codec, av.VideoCodecContext)
    codec.options = {"flags": "low_delay", "err_detect": "explode"}
    codec.thread_count = 1
    return codec


class VideoDecoder:
    """For one channel and one thread.

    NVDEC is tried on the stream's first picture, and kept if it agrees with software bit for bit.
    Should it fail later, software takes over from the keyframe.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._codec = open_codec(channel.encoding, on_gpu=False)
        self.on_gpu = False
        self._tried_gpu = os.environ.get(NVDEC_VARIABLE) == "0"
        self._scaler = VideoReformatter()
        lossy = channel.palette and channel.color_matrix != "identity"
        self._palette = Palette.from_bytes(channel.palette) if lossy else None
        # The group that the codec is in, how many of its packets it has had, and its last frame.
        self._position: tuple[Sequence[bytes], int, av.VideoFrame] | None = None

    def picture(self, group: Sequence[bytes], count: int) -> NDArray[Any]:
        """What the first `count` packets of `group`, which starts with a keyframe, lead to."""
        try:
            picture = self._decode(group, count)
        except DecodeError:
            if not self.on_gpu:
                raise
            self._use(open_codec(self._channel.encoding, on_gpu=False), on_gpu=False)
            picture = self._decode(group, count)
        if not self._tried_gpu:
            self._try_gpu(group, count, picture)
        return self._palette.snap(picture) if self._palette else picture

    def _use(self, codec: av.VideoCodecContext, on_gpu: bool) -> None:
        self._codec, self.on_gpu, self._position = codec, on_gpu, None

    def _try_gpu(self, group: Sequence[bytes], count: int, expected: NDArray[Any]) -> None:
        self._tried_gpu = True
        software = self._codec, self.on_gpu, self._position
        try:
            self._use(open_codec(self._channel.encoding, on_gpu=True), on_gpu=True)
            if np.array_equal(self._decode(group, count), expected):
                return
        except (av.FFmpegError, NotImplementedError, RuntimeError, DecodeError):
            pass
        self._codec, self.on_gpu, self._position = software

    def _decode(self, group: Sequence[bytes], count: int) -> NDArray[Any]:
        channel, codec = self._channel, self._codec
        position, self._position = self._position, None
        if position and position[0] is group and position[1] <= count:
            _, done, frame = position
        else:
            codec.flush_buffers()
            done = 0
        try:
            for packet in group[done:count]:
                (frame,) = codec.decode(av.Packet(packet))
        except av.FFmpegError as error:
            raise DecodeError(f"{channel.name}: {error.strerror}") from None
        except ValueError:
            cause = "a packet must hold one picture, with no B-frames"
            raise DecodeError(f"{channel.name}: {cause}") from None
        self._position = group, count, frame
        if self.on_gpu:
            frame.colorspace, frame.color_range = codec.colorspace, codec.color_range
        if frame.colorspace == UNTAGGED:
            frame.colorspace = FFMPEG_MATRICES[channel.color_matrix]
            if channel.color_range:
                frame.color_range = FFMPEG_RANGES[channel.color_range]
        grey = channel.pixel_format == "mono8"
        picture = plane_of(frame, 0).copy() if grey else frame_to_bgr(frame, self._scaler)
        # Codecs pad odd and very small sizes.
        return np.ascontiguousarray(picture[: channel.height or None, : channel.width or None])
