"""Video through x264 and x265."""

from typing import Any

import av
from av.video.frame import PictureType
from numpy.typing import NDArray

from sensorloop.errors import CodecError
from sensorloop_encoder.plan import PRESETS
from sensorloop_encoder.video import VideoFormat

SPEEDS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow")
# x264's output depends on its threads. So they follow from the size, not from the machine.
PIXELS_A_THREAD = 1920 * 1088

_PIXEL_FORMATS = {"YUV420": "yuv420p", "NV12": "nv12", "YUV444": "yuv444p"}


class SoftwareEncoder:
    def __init__(self, video: VideoFormat) -> None:
        plan, self._input = video.plan, _PIXEL_FORMATS[video.layout]
        library = "x264" if video.codec == "h264" else "x265"
        codec = self._codec = av.Codec(f"lib{library}", "w").create("video")
        codec.width, codec.height = video.width, video.height
        codec.pix_fmt = "yuv420p" if (library, self._input) == ("x265", "nv12") else self._input
        codec.framerate, codec.time_base = video.rate, 1 / video.rate
        codec.thread_count = -(-video.width * video.height // PIXELS_A_THREAD)
        parameters = [f"keyint={video.gop}", "scenecut=0"]
        if library == "x265":
            parameters += [
                "log-level=none",
                "repeat-headers=1",
                "open-gop=0",
                "info=0",
                "frame-threads=1",
            ]
        if plan.exact:
            parameters.append("lossless=1")
        elif plan.bit_rate:
            rate = plan.bit_rate // 1000
            parameters += [f"bitrate={rate}", f"vbv-maxrate={rate}", f"vbv-bufsize={rate // 2}"]
        else:
            # Constant for keyframes too, which would otherwise get a finer one.
            parameters += [f"qp={plan.qp}", "ipratio=1"]
        codec.options = {
            "preset": SPEEDS[PRESETS.index(plan.preset or "P1")],
            "tune": "zerolatency",
            "forced-idr": "1",
            f"{library}-params": ":".join(parameters),
        }
        self._frames = 0

    def encode(self, planes: NDArray[Any], keyframe: bool) -> tuple[bytes, bool]:
        wrap = av.VideoFrame.from_ndarray if planes.ndim == 3 else av.VideoFrame.from_numpy_buffer
        frame = wrap(planes, self._input)
        frame.pts, frame.pict_type = self._frames, PictureType.I if keyframe else PictureType.NONE
        self._frames += 1
        try:
            (packet,) = self._codec.encode(frame)
        except av.FFmpegError as error:
            size = f"{self._codec.width}x{self._codec.height}"
            raise CodecError(f"{self._codec.name} cannot encode {size}: {error.strerror}") from None
        return bytes(packet), packet.is_keyframe

    def close(self) -> None:
        del self._codec
