"""The host's GPUs: which can encode, and which gets the next session."""

import ctypes
import importlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from sensorloop_encoder.nvenc import RETRY_SECONDS, Gpu, NoNvenc, NvencEncoder
from sensorloop_encoder.probe import LOSSLESS, Findings, Mode, probe
from sensorloop_encoder.video import VideoFormat

LIBRARY = "PyNvVideoCodec"
CONFIGURED = NoNvenc("configured", "the back end is set to software")


class Gpus:
    """Probes them when it is made. Thread-safe."""

    def __init__(self, indices: Sequence[int] | None, enabled: bool = True) -> None:
        self.findings: dict[Gpu, Findings] = {}
        self._lock = threading.Lock()
        self._probing = threading.Lock()
        self._absence = CONFIGURED
        if not enabled:
            return
        try:
            library = _load()
            self._absence = NoNvenc("no_driver", "no CUDA device is visible")
            for index in range(_device_count()) if indices is None else dict.fromkeys(indices):
                gpu = Gpu(library, index)
                self.findings[gpu] = probe(gpu)
        except NoNvenc as absence:
            self._absence = absence
        self._probed_at = time.monotonic()

    def usable(self, mode: Mode) -> list[Gpu]:
        """Those that passed the probe for `mode`; raises the reason if there are none."""
        if found := [gpu for gpu, findings in self.findings.items() if mode not in findings.faults]:
            return found
        fault = next((findings.faults[mode] for findings in self.findings.values()), self._absence)
        raise NoNvenc(fault.reason, str(fault))

    @property
    def lossless_is_faster(self) -> bool:
        passed = [f for f in self.findings.values() if LOSSLESS not in f.faults]
        return bool(passed) and all(findings.lossless_is_faster for findings in passed)

    def open(self, video: VideoFormat, device: int | None) -> NvencEncoder:
        """On the GPU with the least to do that takes it; for frames on a `device`, on that one."""
        self._probe_again()
        gpus = [
            g for g in self.usable((video.codec, video.plan.exact)) if device in (None, g.index)
        ]
        refusal = NoNvenc(
            "unsupported", f"the frames are on GPU {device}, which cannot encode them"
        )
        while gpus:
            with self._lock:
                gpu = min(gpus, key=lambda candidate: candidate.pixel_rate)
                gpu.pixel_rate += _pixel_rate(video)
            try:
                return NvencEncoder(gpu, video, on_device=device is not None)
            except NoNvenc as error:
                refusal = error
                self._unload(gpu, video)
                gpus.remove(gpu)
        raise refusal

    def close(self, encoder: NvencEncoder, video: VideoFormat) -> None:
        self._unload(encoder.gpu, video)
        encoder.close()

    def _unload(self, gpu: Gpu, video: VideoFormat) -> None:
        with self._lock:
            gpu.pixel_rate -= _pixel_rate(video)

    def _probe_again(self) -> None:
        """A GPU whose sessions other programs had all taken has not been judged yet."""
        with self._probing:
            for gpu, findings in self.findings.items():
                full = any(fault.reason == "session_limit" for fault in findings.faults.values())
                if full and time.monotonic() - self._probed_at > RETRY_SECONDS:
                    self.findings[gpu] = probe(gpu)
                    self._probed_at = time.monotonic()


def _pixel_rate(video: VideoFormat) -> int:
    return round(video.width * video.height * video.rate)


def _load() -> Any:
    try:
        return importlib.import_module(LIBRARY)
    except ModuleNotFoundError:
        raise NoNvenc(
            "no_library", f"{LIBRARY} is missing; it comes with the extra `gpu`"
        ) from None
    except (RuntimeError, ImportError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise NoNvenc("no_driver", f"the NVIDIA driver's encoder did not load: {cause}") from None


def _device_count() -> int:
    count = ctypes.c_int()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value
