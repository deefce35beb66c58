"""Finding out what a GPU can do, by having it encode: nothing less proves that it has NVENC."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.media.color import frame_to_bgr
from sensorloop.media.video_decoder import open_codec
from sensorloop.v1.encoder_pb2 import EncodeSettings
from sensorloop_encoder.nvenc import Gpu, NoNvenc, NvencEncoder
from sensorloop_encoder.plan import Plan
from sensorloop_encoder.stills import still_encoder
from sensorloop_encoder.video import VideoFormat, to_planes

PATTERN = Channel("probe", "bgr8", width=256, height=256)
# Speeds are compared at a size that matters.
TIMED = replace(PATTERN, width=1920, height=1080)
FRAMES = 3
LEAST_PSNR_DB = 28.0

# What is probed: a codec, and whether it is to be exact.
Mode = tuple[str, bool]
LOSSLESS: Mode = ("hevc", True)


class Findings(NamedTuple):
    faults: dict[Mode, NoNvenc]
    lossless_is_faster: bool


def probe(gpu: Gpu) -> Findings:
    faults = {}
    for mode in ("h264", False), ("hevc", False), LOSSLESS:
        try:
            _check(gpu, mode)
        except NoNvenc as fault:
            faults[mode] = fault
    return Findings(faults, LOSSLESS not in faults and _lossless_is_faster(gpu))


def _format(camera: Channel, mode: Mode) -> VideoFormat:
    codec, exact = mode
    plan = Plan.of(EncodeSettings(profile="labels" if exact else "scene", codec=codec))
    return VideoFormat.of(camera, codec, plan)


def _pattern(camera: Channel, number: int) -> NDArray[Any]:
    """Blocks of random colours, which move."""
    blocks = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    picture = cv2.resize(blocks, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST)
    return np.roll(picture, 4 * number, axis=1)


def _check(gpu: Gpu, mode: Mode) -> None:
    video, decoder = _format(PATTERN, mode), open_codec(mode[0], on_gpu=False)
    with closing(NvencEncoder(gpu, video, on_device=False)) as encoder:
        for number in range(FRAMES):
            sent = _pattern(PATTERN, number)
            if video.plan.exact:
                sent[::3, ::5] ^= 1  # What no lossy coder keeps.
            packet, keyframe = encoder.encode(to_planes(sent, "bgr8", video), keyframe=not number)
            try:
                (frame,) = decoder.decode(av.Packet(video.tagged(packet) if keyframe else packet))
                got = frame_to_bgr(frame)
                near = cv2.PSNR(got, sent) >= LEAST_PSNR_DB
                right = np.array_equal(got, sent) if video.plan.exact else near
            except (av.FFmpegError, ValueError, cv2.error):
                right = False
            if not right:
                what = f"{'lossless ' if video.plan.exact else ''}{video.codec}"
                raise NoNvenc("probe_failed", f"GPU {gpu.index}: its {what} came back wrong")


def _lossless_is_faster(gpu: Gpu) -> bool:
    pictures = [_pattern(TIMED, number) for number in range(FRAMES)]

    def best_seconds(encode: Callable[[NDArray[Any]], object]) -> float:
        stamps = [time.perf_counter()]
        for picture in pictures:
            encode(picture)
            stamps.append(time.perf_counter())
        return float(np.diff(stamps).min())

    video = _format(TIMED, LOSSLESS)
    try:
        with closing(NvencEncoder(gpu, video, on_device=False)) as encoder:
            hevc = best_seconds(lambda p: encoder.encode(to_planes(p, "bgr8", video), False))
    except NoNvenc:
        return False
    return hevc < best_seconds(still_encoder("zstd", TIMED, 0))
