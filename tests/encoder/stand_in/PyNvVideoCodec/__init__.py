"""A strict stand-in for PyNvVideoCodec 3.0, for machines without NVENC.

It makes real bitstreams, without colour tags, through x264 and x265. Where the library would
silently ignore or overrun something, it raises. Like the hardware it has a session limit, and a GPU
that two threads are inside at once breaks for good.

Tests set up `gpus`; a service's process gets the same from the variable STAND_IN_GPUS, as JSON.
"""

import ctypes
import json
import os
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction

import av
import cv2
import numpy as np

CHOICES = {
    "codec": {"h264", "hevc"},
    "preset": {f"P{n}" for n in range(1, 8)},
    "tuning_info": {"high_quality", "low_latency", "ultra_low_latency", "lossless"},
    "rc": {"constqp", "cbr", "vbr"},
    "bf": {0},
    "lookahead": {0},
    "extra_output_delay": {0},
    "repeatspspps": {1},
}
NUMBERS = {"gpu_id", "gop", "fps", "constqp", "bitrate", "vbvbufsize"}
CAPS = {"width_min": 145, "height_min": 49, "width_max": 4096, "height_max": 4096}
ROWS = {"NV12": 1.5, "YUV420": 1.5, "YUV444": 3, "ARGB": 4}
FORCE_IDR_WITH_PARAMETER_SETS, IDR, P = 6, 3, 0


class PyNvVCException(Exception):
    pass


class PyNvVCExceptionUnsupported(Exception):
    pass


@dataclass
class Gpu:
    has_nvenc: bool = True
    session_limit: int = 8
    lossless_is_lossy: bool = False
    # Sessions other than the probe's die at this frame.
    dies_at_frame: int | None = None

    broken: bool = False
    sessions: int = 0
    created: list = field(default_factory=list)
    on_call: object = None
    _inside: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def entered(self, what):
        if self.on_call:
            self.on_call(what)
        if not (alone := self._inside.acquire(blocking=False)):
            self.broken = True
        try:
            # The library releases the GIL.
            time.sleep(0.0005)
            if self.broken and what != "destroy":
                raise PyNvVCException("nvEncEncodePicture : Error code : 8")
            yield
        finally:
            if alone:
                self._inside.release()

    def check_open(self):
        if not self.has_nvenc:
            raise PyNvVCExceptionUnsupported("nvEncOpenEncodeSessionEx : Error code : 2")
        if self.sessions >= self.session_limit:
            raise PyNvVCException("nvEncOpenEncodeSessionEx :\nError code : 10")


gpus = [Gpu(**settings) for settings in json.loads(os.environ.get("STAND_IN_GPUS", "[{}]"))]
if not gpus:
    raise RuntimeError("libnvidia-encode.so.1: cannot open shared object file\n\nAdvice")


def GetEncoderCaps(gpuid, codec):
    with gpus[gpuid].entered("caps"):
        gpus[gpuid].check_open()
        return CAPS | {"support_yuv444_encode": 1, "support_lossless_encode": 1}


def CreateEncoder(width, height, fmt, usecpuinputbuffer, **options):
    if unknown := options.keys() - CHOICES.keys() - NUMBERS:
        raise TypeError(f"the library would ignore {unknown}")
    if wrong := [name for name, allowed in CHOICES.items() if options.get(name) not in allowed]:
        raise TypeError(f"wrong or missing: {wrong}")
    if ("constqp" if options["rc"] == "constqp" else "bitrate") not in options:
        raise TypeError("the rate control lacks its number")
    gpu = gpus[options["gpu_id"]]
    with gpu.entered("create"):
        gpu.check_open()
        if not (145 <= width <= 4096 and 49 <= height <= 4096) or width % 2 or height % 2:
            raise PyNvVCException("nvEncInitializeEncoder : Error code : 8")
        return _Encoder(gpu, width, height, fmt, usecpuinputbuffer, options)


class _Encoder:
    def __init__(self, gpu, width, height, fmt, on_host, options):
        self._gpu, self._format, self._on_host = gpu, fmt, on_host
        self._width, self._height, self._frames = width, height, 0
        gpu.sessions += 1
        gpu.created.append({"format": fmt, "on_host": on_host, "width": width, **options})
        library = {"h264": "x264", "hevc": "x265"}[options["codec"]]
        codec = self._codec = av.CodecContext.create(f"lib{library}", "w")
        codec.width, codec.height, codec.thread_count = width, height, 1
        codec.pix_fmt = "yuv444p" if fmt == "YUV444" else "yuv420p"
        codec.framerate, codec.time_base = options["fps"], Fraction(1, options["fps"])
        if options["tuning_info"] == "lossless" and not gpu.lossless_is_lossy:
            rate = "lossless=1"
        elif options["rc"] == "constqp":
            rate = f"qp={options['constqp'] or 20}"
        else:
            kilobits = options["bitrate"] // 1000
            rate = f"bitrate={kilobits}:vbv-maxrate={kilobits}:vbv-bufsize={kilobits // 2}"
        quiet = ":log-level=none:repeat-headers=1:open-gop=0" * (library == "x265")
        codec.options = {
            "preset": "ultrafast",
            "tune": "zerolatency",
            "forced-idr": "1",
            f"{library}-params": f"keyint={options['gop']}:scenecut=0:{rate}{quiet}",
        }

    def Encode(self, frame, flags):
        with self._gpu.entered("encode"):
            if flags not in (0, FORCE_IDR_WITH_PARAMETER_SETS):
                raise TypeError(f"flags {flags}")
            if self._frames == self._gpu.dies_at_frame:
                raise PyNvVCException("nvEncLockBitstream : Error code : 8")
            picture = self._picture(frame if self._on_host else _download(frame.cuda()))
            picture.pts, picture.pict_type = self._frames, int(bool(flags))
            self._frames += 1
            return [
                {"data": bytes(p), "timestamp": p.pts, "picture_type": IDR if p.is_keyframe else P}
                for p in self._codec.encode(picture)
            ]

    def _picture(self, data):
        height, width = self._height, self._width
        if data.dtype != np.uint8 or data.size != ROWS[self._format] * height * width:
            raise TypeError(f"the library would read past {data.size} of {data.dtype}")
        if self._format == "YUV444":
            return av.VideoFrame.from_ndarray(data.reshape(3, height, width), "yuv444p")
        if self._format == "ARGB":
            data = cv2.cvtColor(data.reshape(height, width, 4), cv2.COLOR_BGRA2YUV_I420)
        layout = "nv12" if self._format == "NV12" else "yuv420p"
        return av.VideoFrame.from_ndarray(data.reshape(-1, width), layout)

    def __del__(self):
        with self._gpu.entered("destroy"):
            self._gpu.sessions -= 1


def _download(planes):
    """This device's memory is the host's."""
    faces = [p.__cuda_array_interface__ for p in (planes if isinstance(planes, list) else [planes])]
    addresses = [face["data"][0] for face in faces]
    if addresses != sorted(set(addresses)) or len({face["strides"][0] for face in faces}) > 1:
        raise PyNvVCException("Incorrect surface allocation : Error code : 8")
    return np.frombuffer(
        b"".join(
            ctypes.string_at(face["data"][0] + row * face["strides"][0], columns * components)
            for face in faces
            for rows, columns, components in [face["shape"]]
            for row in range(rows)
        ),
        np.uint8,
    )
