"""A plan in the words of x264 and x265."""

from sensorloop.media.video_encoder import SoftwareEncoder
from sensorloop_encoder.plan import PRESETS
from sensorloop_encoder.video import VideoFormat

SPEEDS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow")

_PIXEL_FORMATS = {"YUV420": "yuv420p", "NV12": "nv12", "YUV444": "yuv444p"}


def software_encoder(video: VideoFormat) -> SoftwareEncoder:
    plan, rate = video.plan, video.plan.bit_rate // 1000
    if plan.exact:
        quality = ["lossless=1"]
    elif rate:
        quality = [f"bitrate={rate}", f"vbv-maxrate={rate}", f"vbv-bufsize={rate // 2}"]
    else:
        # Constant for keyframes too, which would otherwise get a finer one.
        quality = [f"qp={plan.qp}", "ipratio=1"]
    return SoftwareEncoder(
        video.codec,
        video.width,
        video.height,
        [f"keyint={video.gop}", *quality],
        layout=_PIXEL_FORMATS[video.layout],
        rate=video.rate,
        speed=SPEEDS[PRESETS.index(plan.preset or "P1")],
    )
