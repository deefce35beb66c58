"""The encoder's sessions, which persist, and the streams of frames that use them."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, LimitError
from sensorloop.job import parse
from sensorloop.payload import as_pixels
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop_encoder.device import DeviceFrame, is_on_device
from sensorloop_encoder.gpus import Gpus
from sensorloop_encoder.nvenc import NoNvenc
from sensorloop_encoder.plan import Plan
from sensorloop_encoder.probe import LOSSLESS
from sensorloop_encoder.session import MISHAPS, Frame, Packet, Session, in_software
from sensorloop_runtime.config import EncoderConfig

DEFAULT_SUFFIX = "encoded"
# At the cap, a stream's session is taken from it only when it has been idle this long. Any sooner,
# and cameras would take turns at reopening sessions.
TAKE_OVER_SECONDS = 5.0

_SCENE = ("h264", False)


@dataclass(eq=False)
class _Entry:
    key: Hashable
    session: Session
    # Frames of two streams must never meet in one session.
    owner: "Stream | None"
    used_at: float = math.inf
    """Infinite while a frame is being encoded."""


class Encoder:
    """Probes the GPUs when it is made. Thread-safe; close it, or use it in a `with` block."""

    def __init__(self, config: EncoderConfig | None = None) -> None:
        self._config = config = config or EncoderConfig()
        self.gpus = Gpus(config.gpus, enabled=config.backend != "software")
        if config.backend == "nvenc":
            self._demand(_SCENE)
        self._entries: list[_Entry] = []
        self._changed = threading.Condition()
        self._closed = False
        self._reaper = threading.Thread(target=self._reap, name="sensorloop-sessions", daemon=True)
        self._reaper.start()

    def plan(self, settings: pb.EncodeSettings | Mapping[str, Any]) -> Plan:
        """Raises if the settings are wrong, or demand an NVENC that is not there."""
        if not isinstance(settings, pb.EncodeSettings):
            settings = parse(settings, pb.EncodeSettings(), "the encoder's settings")
        plan = Plan.of(settings, self._config.backend)
        if settings.backend.lower() == "nvenc":
            self._demand((plan.codec, plan.exact))
        return plan

    def stream(
        self,
        camera: Channel,
        settings: Plan | pb.EncodeSettings | Mapping[str, Any] | None = None,
        name: str = "",
    ) -> "Stream":
        """A stream of `camera`'s frames, whose packets are of the channel `name`."""
        plan = settings if isinstance(settings, Plan) else self.plan(settings or {})
        plan.check(camera)
        return Stream(self, camera, plan, name or f"{camera.name}/{DEFAULT_SUFFIX}")

    def status(self) -> pb.GetEncoderStatusResponse:
        status = pb.GetEncoderStatusResponse()
        try:
            status.backend.name, status.backend.gpu = "nvenc", self.gpus.usable(_SCENE)[0].index
        except NoNvenc as why:
            status.backend.CopyFrom(in_software(why))
        for gpu, (faults, faster) in self.gpus.findings.items():
            backend = in_software(faults[_SCENE]) if _SCENE in faults else pb.Backend(name="nvenc")
            backend.gpu = gpu.index
            status.gpus.add(
                backend=backend, lossless=LOSSLESS not in faults, lossless_is_faster=faster
            )
        with self._changed:
            sessions = [entry.session for entry in sorted(self._entries, key=lambda e: e.used_at)]
        for s in filter(lambda session: session.frames, sessions):
            status.sessions.add(
                camera=s.camera.name, codec=s.codec, backend=s.backend, frames=s.frames
            )
        return status

    def close(self) -> None:
        """Waits for the frames that are being encoded, and closes every session."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(e.used_at < math.inf for e in self._entries))
        self._reaper.join()
        while self._evict(lambda _: True):
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take(self, stream: "Stream", key: Hashable) -> tuple[_Entry, bool]:
        """A session for one frame, and whether the stream's last frame went through it too."""
        while True:
            with self._changed:
                if self._closed:
                    raise InvalidError("the encoder is closed")
                fitting = [e for e in self._entries if e.key == key and e.owner in (stream, None)]
                entry = max(fitting, key=lambda e: e.owner is stream, default=None)
                if entry is None and len(self._entries) < self._config.max_sessions:
                    session = Session(stream.camera, stream.plan, self.gpus, self._free_nvenc)
                    self._entries.append(entry := _Entry(key, session, None))
                if entry:
                    continues, entry.owner, entry.used_at = entry.owner is stream, stream, math.inf
                    return entry, continues
            stale = time.monotonic() - TAKE_OVER_SECONDS
            if not self._evict(lambda e: e.owner is None or e.used_at < stale):  # noqa: B023
                raise LimitError(
                    f"{stream.camera.name}: all {self._config.max_sessions} encoder sessions are "
                    "in use; the setting encoder.max_sessions allows more"
                )

    def put_back(self, entry: _Entry) -> None:
        with self._changed:
            entry.used_at = time.monotonic()
            if self._closed:
                self._changed.notify_all()

    def disown(self, entry: _Entry, stream: "Stream") -> None:
        with self._changed:
            if entry.owner is stream:
                entry.owner = None
        # The camera's next stream gets another chance at NVENC.
        self._evict(lambda e: e is entry and not e.owner and e.session.backend.reason in MISHAPS)

    def _demand(self, mode: tuple[str, bool]) -> None:
        try:
            self.gpus.usable(mode)
        except NoNvenc as why:
            raise NoNvenc(why.reason, f"the back end is set to nvenc, but {why}") from None

    def _free_nvenc(self) -> bool:
        return self._evict(lambda e: e.owner is None and e.session.backend.name == "nvenc")

    def _evict(self, may_go: Callable[[_Entry], bool]) -> bool:
        """Closes the least recently used of the sessions that may go, if there is one."""
        with self._changed:
            idle = (e for e in self._entries if e.used_at < math.inf and may_go(e))
            if not (entry := min(idle, key=lambda e: (bool(e.owner), e.used_at), default=None)):
                return False
            self._entries.remove(entry)
        with suppress(NoNvenc):
            entry.session.close()
        return True

    def _reap(self) -> None:
        idle_seconds = self._config.idle_seconds
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, idle_seconds / 4):
                    return
            while self._evict(lambda e: time.monotonic() - e.used_at > idle_seconds):
                pass


class Stream:
    """One camera's frames, in order, from one thread at a time. Its first packet is a keyframe."""

    def __init__(self, encoder: Encoder, camera: Channel, plan: Plan, name: str) -> None:
        self.camera, self.plan = camera, plan
        self._encoder = encoder
        palette = (plan.palette or camera.palette) if plan.profile == "labels" else b""
        self._base = replace(camera, name=name, source=camera.name, stride=0, palette=palette)
        fields = ("name", "encoding", "width", "height", "byte_order", "rate_hz", "latched")
        self._key = (
            plan,
            camera.color_matrix,
            camera.color_range,
            *(getattr(camera, f) for f in fields),
        )
        self._entry: _Entry | None = None
        self._described: tuple[dict[str, Any], Channel] | None = None

    def encode(self, frame: Any, keyframe: bool = False) -> Packet:
        """Takes an array in the camera's shape, on the host or on a GPU, or a payload's bytes."""
        pixels: Frame
        if is_on_device(frame):
            pixels = DeviceFrame(frame, self.camera)
            key = (*self._key, pixels.gpu, pixels.strides)
        else:
            pixels, key = as_pixels(self.camera, frame), self._key
        if self._entry and self._entry.key != key:
            self.close()
        entry, continues = self._encoder.take(self, key)
        self._entry, session = entry, entry.session
        if not continues and session.backend.name == "software":
            # x264's packets depend on all that it has encoded, and a stream's bytes must not.
            session.close()
        try:
            payload, keyframe = session.encode(pixels, keyframe or not continues)
            layout, backend = session.layout, session.backend
        except BaseException:
            # Whatever it had taken in of this frame, its next packet must not depend on it.
            session.close()
            raise
        finally:
            self._encoder.put_back(entry)
        if not self._described or self._described[0] != layout:
            self._described = layout, replace(self._base, **layout)
        return Packet(self._described[1], payload, keyframe, backend)

    def close(self) -> None:
        """Leaves its session open for the camera's next stream."""
        if entry := self._entry:
            self._entry = None
            self._encoder.disown(entry, self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
