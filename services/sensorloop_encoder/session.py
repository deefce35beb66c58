"""One camera's codec, kept open from frame to frame, and its fall from NVENC to software."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray
from prometheus_client import Counter, Histogram

from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.v1.encoder_pb2 import Backend
from sensorloop_encoder.device import DeviceFrame
from sensorloop_encoder.gpus import CONFIGURED, Gpus
from sensorloop_encoder.nvenc import NoNvenc, NvencEncoder
from sensorloop_encoder.plan import Plan
from sensorloop_encoder.software import software_encoder
from sensorloop_encoder.stills import still_encoder
from sensorloop_encoder.video import VideoEncoder, VideoFormat, to_planes

log = logging.getLogger(__name__)

# The reasons that befall one session, on a GPU that works.
MISHAPS = ("session_limit", "session_died", "unsupported")

FALLBACKS = Counter(
    "sensorloop_encoder_fallbacks", "Video sessions that had to go to software.", ["reason"]
)
SECONDS = Histogram(
    "sensorloop_encoder_frame_seconds",
    "Encoding one frame, with its conversion.",
    ["backend", "codec"],
    buckets=[0.00025 * 2**n for n in range(12)],
)

Frame = NDArray[Any] | DeviceFrame


class Packet(NamedTuple):
    channel: Channel
    """What the payload is. It can change at a keyframe, when the back end does."""
    payload: bytes
    keyframe: bool
    backend: Backend


def in_software(why: NoNvenc) -> Backend:
    return Backend(name="software", reason=why.reason, detail=str(why))


class Session:
    """Opens with its first frame. For one thread at a time."""

    def __init__(
        self, camera: Channel, plan: Plan, gpus: Gpus, make_room: Callable[[], bool]
    ) -> None:
        """`make_room` closes an NVENC session that nobody uses, if there is one."""
        self.camera = camera
        self.codec = plan.codec
        self.backend = Backend()
        self.layout: dict[str, Any] = {}
        """The fields in which its output's description differs from the camera's."""
        self.frames = 0
        self._plan, self._gpus, self._make_room = plan, gpus, make_room
        self._coder: tuple[VideoEncoder, VideoFormat] | None = None
        self._still: Callable[[NDArray[Any]], bytes] | None = None
        self._since_keyframe = 0

    def encode(self, frame: Frame, keyframe: bool) -> tuple[bytes, bool]:
        started = time.perf_counter()
        try:
            if not (self._coder or self._still):
                self._open(frame)
            result = self._encode(frame, keyframe)
        except NoNvenc as why:
            self.close()
            if self._plan.backend == "nvenc":
                cause = f"{self.camera.name} has to be encoded on NVENC, but {why}"
                raise NoNvenc(why.reason, cause) from None
            FALLBACKS.labels(why.reason).inc()
            if why.reason in MISHAPS:
                log.warning("%s goes on in software: %s", self.camera.name, why)
            # This very frame becomes the new encoder's keyframe, so none is lost.
            self._open_software(self._plan.codec or "zstd", why)
            result = self._encode(frame, keyframe)
        self.frames += 1
        SECONDS.labels(self.backend.name, self.codec).observe(time.perf_counter() - started)
        return result

    def close(self) -> None:
        coder, self._coder, self._still = self._coder, None, None
        if coder and isinstance(coder[0], NvencEncoder):
            self._gpus.close(coder[0], coder[1])
        elif coder:
            coder[0].close()

    def _open(self, frame: Frame) -> None:
        plan, codec = self._plan, self._plan.codec
        if not codec:
            # A frame on the device would first have to come to the host for zstd.
            faster = self._gpus.lossless_is_faster or isinstance(frame, DeviceFrame)
            hevc = faster and plan.backend != "software" and plan.takes("hevc", self.camera)
            codec = "hevc" if hevc else "zstd"
        if codec not in VIDEO:
            self._open_software(codec, NoNvenc("cpu_codec", f"{codec} runs on the CPU"))
        elif plan.backend == "software":
            self._open_software(codec, CONFIGURED)
        else:
            self._open_nvenc(VideoFormat.of(self.camera, codec, plan), frame)

    def _open_nvenc(self, video: VideoFormat, frame: Frame) -> None:
        device = None
        if isinstance(frame, DeviceFrame):
            video, device = frame.format_for(video), frame.gpu
        while True:
            try:
                encoder = self._gpus.open(video, device)
                break
            except NoNvenc as why:
                if why.reason != "session_limit" or not self._make_room():
                    raise
        self.backend = Backend(name="nvenc", gpu=encoder.gpu.index)
        self._start(encoder, video)

    def _open_software(self, codec: str, why: NoNvenc) -> None:
        self.backend = in_software(why)
        if codec in VIDEO:
            video = VideoFormat.of(self.camera, codec, self._plan)
            self._start(software_encoder(video), video)
            return
        self.codec, self._still = codec, still_encoder(codec, self.camera, self._plan.quality)
        plain: dict[str, Any] = {"color_matrix": "", "color_range": "", "byte_order": "little"}
        self.layout = {"encoding": codec} | (
            {"pixel_format": self.camera.encoding} if codec == "zstd" else plain
        )

    def _start(self, encoder: VideoEncoder, video: VideoFormat) -> None:
        self.codec, self._coder, self._since_keyframe = video.codec, (encoder, video), video.gop
        self.layout = {
            "encoding": video.codec,
            "color_matrix": video.matrix,
            "color_range": video.levels,
            "pixel_format": "mono8" if self.camera.encoding == "mono8" else "",
        }

    def _encode(self, frame: Frame, keyframe: bool) -> tuple[bytes, bool]:
        if self._still:
            return self._still(_on_host(frame)), True
        assert self._coder
        encoder, video = self._coder
        if isinstance(frame, DeviceFrame) and isinstance(encoder, NvencEncoder):
            planes = frame.planes(video)
        else:
            planes = to_planes(_on_host(frame), self.camera.encoding, video)
        # Counted here, so that both back ends have their keyframes in the same places.
        packet, keyframe = encoder.encode(planes, keyframe or self._since_keyframe >= video.gop)
        self._since_keyframe = 1 if keyframe else self._since_keyframe + 1
        return video.tagged(packet) if keyframe else packet, keyframe


def _on_host(frame: Frame) -> NDArray[Any]:
    return frame.to_host() if isinstance(frame, DeviceFrame) else frame
