"""Choosing between CPU and GPU, and opening streams there.

Numba and OpenCV are imported by the first stream: an idle service needs neither.
"""

import ctypes
import logging
import os
import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sensorloop.channel import Channel
from sensorloop.encodings import PICTURES
from sensorloop.errors import CodecError, InvalidError
from sensorloop.messages.native import holds_pictures
from sensorloop.v1.preprocess_pb2 import GetPreprocessStatusResponse as Status
from sensorloop_preprocess import metrics
from sensorloop_preprocess.plan import Chain, Plan

if TYPE_CHECKING:
    from sensorloop_preprocess.kernels.processor import Processor
    from sensorloop_preprocess.stream import Stream

log = logging.getLogger(__name__)

BACKENDS = ("auto", "cpu", "cuda")
DEFAULT_SUFFIX = "preprocessed"


class Preprocessor:
    """Any thread may use it. With "auto" it takes a GPU that passes the self-test."""

    def __init__(self, backend: str = "auto") -> None:
        if (wanted := backend.lower()) not in BACKENDS:
            raise InvalidError(
                f"unknown backend {backend!r:.60}; choose from {', '.join(BACKENDS)}"
            )
        self._wanted, self._lock = wanted, threading.Lock()
        self._status: Status | None = None

    def status(self) -> Status:
        """Where chains run, and why. The first call runs the self-test."""
        with self._lock:
            if not self._status:
                self._status = _chosen(self._wanted)
                metrics.BACKEND.labels(self._status.backend, self._status.reason).set(1)
        if self._wanted == "cuda" and self._status.backend != "cuda":
            raise CodecError(f"the backend cuda cannot be had: {self._status.detail}")
        return self._status

    def stream(
        self,
        chain: Chain | Plan,
        camera: Channel | None = None,
        *,
        suffix: str = DEFAULT_SUFFIX,
        to_host: bool = False,
    ) -> "Stream":
        """For one camera. `process` needs `camera` for a mosaic, or for the channel's calibration.

        On a GPU the output "tensor" is a `DeviceTensor`, unless it is to come `to_host`.
        """
        from sensorloop_preprocess.stream import Stream

        plan, backend = Plan.of(chain), self.status().backend
        return Stream(lambda: processor(backend), plan, camera, suffix, lend=not to_host)


def has_pictures(channel: Channel) -> bool:
    return channel.encoding in PICTURES or holds_pictures(channel)


def processor(backend: str) -> "Processor":
    if backend == "cuda":
        from sensorloop_preprocess.kernels.cuda import Cuda

        return Cuda()
    from sensorloop_preprocess.kernels.cpu import Cpu

    return Cpu()


def _chosen(wanted: str) -> Status:
    if wanted == "cpu":
        return Status(backend="cpu", reason="configured", detail="as configured")
    if os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        try:
            if code := ctypes.CDLL("libcuda.so.1").cuInit(0):
                raise OSError(f"the driver gives error {code}")
        except OSError as error:
            return Status(backend="cpu", reason="no_driver", detail=f"no NVIDIA GPU: {error}")
        if not find_spec("numba_cuda"):
            detail = "numba-cuda is missing: pip install 'sensorloop[gpu]'"
            return Status(backend="cpu", reason="no_library", detail=detail)
    from sensorloop_preprocess.self_test import compare

    try:
        compare(lambda: processor("cuda"), lambda: processor("cpu"))
    # A driver, a compiler and their libraries fail in ways of their own.
    except Exception as error:
        detail = f"the GPU has failed its self-test: {' '.join(str(error).split()):.500}"
        log.warning("%s", detail)
        return Status(backend="cpu", reason="self_test_failed", detail=detail)
    return Status(backend="cuda")
