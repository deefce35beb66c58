"""Video through NVENC, by PyNvVideoCodec.

Sessions that are used at the same time on one GPU can all die for good. So **every** call into the
library goes through `Gpu.call`, which holds that GPU's one mutex: asking, creating, encoding and
destroying. Nothing else happens under it.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import Histogram

from sensorloop.errors import CodecError
from sensorloop_encoder.video import VideoFormat

T = TypeVar("T")

DEFAULT_PRESET = "P4"
# A failed open costs the other sessions the mutex for some 30 ms, so it is not repeated at once.
RETRY_SECONDS = 2.0

_FORCE_IDR_WITH_PARAMETER_SETS = 6
_IDR = 3
_AT_THE_SESSION_LIMIT = "Error code : 10"

MUTEX_WAIT = Histogram(
    "sensorloop_encoder_mutex_wait_seconds",
    "How long a call waited for its GPU's mutex.",
    ["gpu"],
    buckets=[0.00001 * 4**n for n in range(9)],
)
# By index, so that they are one a GPU however many encoders a process makes.
_MUTEXES: dict[int, threading.Lock] = {}


class NoNvenc(CodecError):
    """NVENC cannot be used. `reason` is one of those that encoder.proto lists."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Gpu:
    def __init__(self, library: Any, index: int) -> None:
        self.library, self.index = library, index
        self.mutex = _MUTEXES.setdefault(index, threading.Lock())
        self.pixel_rate = 0.0
        """Pixels a second of the sessions that are open or being opened here."""
        self._waits = MUTEX_WAIT.labels(index)
        self._capabilities: dict[str, dict[str, int]] = {}
        self._full_until = 0.0

    def call(self, work: Callable[[], T], reason: str) -> T:
        """Runs `work` under the mutex. Any failure becomes `NoNvenc` for that `reason`."""
        asked = time.perf_counter()
        with self.mutex:
            waited = time.perf_counter() - asked
            try:
                result = work()
                failure = None
            except Exception as error:
                # The library's exceptions share no base. Only the text leaves the mutex, since a
                # traceback could keep a session alive, to be destroyed outside it.
                failure = " ".join(str(error).split())[:300] or type(error).__name__
        self._waits.observe(waited)
        if failure is not None:
            raise NoNvenc(reason, f"GPU {self.index}: {failure}")
        return result

    def capabilities(self, codec: str) -> dict[str, int]:
        """Asked once, as asking opens a session."""
        if codec not in self._capabilities:
            self._capabilities[codec] = self._opening(
                lambda: dict(self.library.GetEncoderCaps(gpuid=self.index, codec=codec))
            )
        return self._capabilities[codec]

    def create(self, video: VideoFormat, on_device: bool) -> list[Any]:
        """A session, as the one item of a list: emptying that under the mutex destroys it."""
        self._check_support(video)
        size, options = (video.width, video.height), _options(video, self.index)
        return self._opening(
            lambda: [self.library.CreateEncoder(*size, video.layout, not on_device, **options)]
        )

    def destroy(self, session: list[Any]) -> None:
        self.call(session.clear, "session_died")
        self._full_until = 0.0

    def _opening(self, work: Callable[[], T]) -> T:
        full = NoNvenc("session_limit", f"GPU {self.index} is at its limit of NVENC sessions")
        if time.monotonic() < self._full_until:
            raise full
        try:
            return self.call(work, "no_nvenc")
        except NoNvenc as error:
            if _AT_THE_SESSION_LIMIT not in str(error):
                raise
        self._full_until = time.monotonic() + RETRY_SECONDS
        raise full

    def _check_support(self, video: VideoFormat) -> None:
        can = self.capabilities(video.codec)
        sides = ("width", video.width), ("height", video.height)
        if not all(can[f"{name}_min"] <= side <= can[f"{name}_max"] for name, side in sides):
            what = f"{video.codec} at {video.width}x{video.height}"
            raise NoNvenc("unsupported", f"GPU {self.index} cannot encode {what}")
        if video.plan.exact and not (
            can["support_yuv444_encode"] and can["support_lossless_encode"]
        ):
            raise NoNvenc("unsupported", f"GPU {self.index} cannot encode lossless 4:4:4")


class NvencEncoder:
    """Close it: left to the garbage collector, it would be destroyed without the mutex."""

    def __init__(self, gpu: Gpu, video: VideoFormat, on_device: bool) -> None:
        self.gpu = gpu
        self._on_device = on_device
        rows = {"YUV444": 3, "ARGB": 4}.get(video.layout, 1.5) * video.height
        self._frame_bytes = int(rows * video.width)
        self._session = gpu.create(video, on_device)

    def encode(self, planes: Any, keyframe: bool) -> tuple[bytes, bool]:
        if not self._on_device:
            # The library checks neither, and would read past the end.
            if planes.nbytes != self._frame_bytes or planes.dtype != "uint8":
                raise CodecError(f"NVENC needs {self._frame_bytes} bytes, not {planes.nbytes}")
            planes = planes.reshape(-1)
        flags = _FORCE_IDR_WITH_PARAMETER_SETS if keyframe else 0
        packets = self.gpu.call(lambda: self._session[0].Encode(planes, flags), "session_died")
        if len(packets) != 1 or (keyframe and packets[0]["picture_type"] != _IDR):
            raise NoNvenc("session_died", f"GPU {self.gpu.index} did not return the frame's packet")
        return bytes(packets[0]["data"]), packets[0]["picture_type"] == _IDR

    def close(self) -> None:
        self.gpu.destroy(self._session)


def _options(video: VideoFormat, gpu: int) -> dict[str, object]:
    """The library ignores a keyword that it does not know, so these are spelt with care."""
    plan = video.plan
    rate: dict[str, object] = {"rc": "constqp", "constqp": 0 if plan.exact else plan.qp}
    if plan.bit_rate:
        rate = {"rc": "cbr", "bitrate": plan.bit_rate, "vbvbufsize": plan.bit_rate // 2}
    return rate | {
        "gpu_id": gpu,
        "codec": video.codec,
        "preset": plan.preset or DEFAULT_PRESET,
        "tuning_info": "lossless" if plan.exact else "ultra_low_latency",
        "gop": video.gop,
        "fps": max(1, round(video.rate)),
        "repeatspspps": 1,
        # Otherwise a frame's packet comes three frames late.
        "bf": 0,
        "lookahead": 0,
        "extra_output_delay": 0,
    }
