"""The encoder beside JPEG and PNG over gRPC."""

import bisect
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil

import sensorloop
from benchmarks.encoder import trial
from benchmarks.encoder.footage import Clip
from benchmarks.encoder.pipelines import JpegAndPng, Load, Ours, Picture, decode, to_jpeg, to_png
from benchmarks.encoder.trial import Result
from benchmarks.processes import services
from benchmarks.rows import Case, Row, against_best
from sensorloop.media.decode import Decoder
from sensorloop.media.video import VideoTrack
from sensorloop_encoder import Encoder
from sensorloop_runtime.host import free_port

ROUNDS = 3
FULL_HD, VGA, UHD = (1920, 1080), (640, 480), (3840, 2160)
PEER = "JPEG and PNG over gRPC"
MEMORY_SECONDS = 600


@contextmanager
def _prepared(
    size: tuple[int, int], cameras: int, frames: int
) -> Iterator[tuple[Load, list[psutil.Process]]]:
    with tempfile.TemporaryDirectory() as folder, services() as (port, processes):
        Clip.make(size).save(Path(folder))
        load = Load(Path(folder), size, cameras, frames, 2, 0, port, free_port())
        yield load, list(processes.values())


def _jpeg_quality(load: Load, psnr_db: float) -> int:
    """The highest quality that is no better than ours."""
    scenes = Clip.load(load.clip).scenes[::6]

    def psnr(quality: int) -> float:
        return statistics.mean(cv2.PSNR(decode(to_jpeg(scene, quality)), scene) for scene in scenes)

    return max(1, bisect.bisect_right(range(1, 101), psnr_db, key=psnr))


def _cameras(size: tuple[int, int], cameras: int, frames: int, case: str) -> Iterator[Row]:
    headline = case == "dual-camera"
    with _prepared(size, cameras, frames) as (load, processes):

        def in_turn(load: Load, rounds: int) -> tuple[Result, Result]:
            ours, peer = [], []
            for _ in range(rounds):
                ours.append(trial.run(Ours, load, processes))
                quality = load.jpeg_quality or _jpeg_quality(load, ours[0].psnr_db)
                load = replace(load, jpeg_quality=quality)
                peer.append(trial.run(JpegAndPng, load, processes))
            return _median(ours), _median(peer)

        ours, peer = in_turn(load, ROUNDS)
        yield against_best(case, "frames/s", ours.fps, {PEER: peer.fps})
        if not headline:
            return
        yield against_best(f"{case}-bytes", "kB", ours.kilobytes, {PEER: peer.kilobytes})
        yield against_best(f"{case}-psnr", "dB", ours.psnr_db, {PEER: peer.psnr_db})
        yield against_best(f"{case}-cpu", "CPU-ms", ours.cpu_ms, {PEER: peer.cpu_ms})
        # With one frame in flight, none waits in a queue.
        ours, peer = in_turn(replace(load, in_flight=1), 1)
        yield against_best(f"{case}-p50", "ms", ours.p50_ms, {PEER: peer.p50_ms})
        yield against_best(f"{case}-p95", "ms", ours.p95_ms, {PEER: peer.p95_ms})


def _median(results: list[Result]) -> Result:
    return Result(*map(statistics.median, zip(*results, strict=True)))


def _labels(codec: str, case: str) -> Iterator[Row]:
    """Encoding and decoding alone, in this process."""
    pictures = Clip.make(FULL_HD).labels
    camera = sensorloop.Channel("labels", "bgr8", width=FULL_HD[0], height=FULL_HD[1])
    cv2.setNumThreads(1)

    def measure(there_and_back: Callable[[Picture], tuple[Picture, int]]) -> tuple[float, float]:
        seconds, sizes = [], []
        for picture in pictures:
            started = time.process_time()
            back, size = there_and_back(picture)
            seconds.append(time.process_time() - started)
            sizes.append(size)
            if not np.array_equal(back, picture):
                raise RuntimeError("the labels came back changed")
        return 1000 * statistics.mean(seconds), statistics.mean(sizes) / 1000

    with (
        Encoder() as encoder,
        encoder.stream(camera, {"profile": "labels", "codec": codec}) as stream,
    ):
        decoders: dict[str, Any] = {}

        def ours(picture: Picture) -> tuple[Picture, int]:
            channel, payload, keyframe, _ = stream.encode(picture)
            kind = VideoTrack if channel.encoding == "hevc" else Decoder
            decoder = decoders.get(channel.encoding) or decoders.setdefault(
                channel.encoding, kind(channel)
            )
            data = memoryview(payload)
            return decoder.follow(data, keyframe, after_gap=False).array(data), len(payload)

        def png(picture: Picture) -> tuple[Picture, int]:
            return decode(data := to_png(picture)), len(data)

        rounds = [(*measure(ours), *measure(png)) for _ in range(ROUNDS)]
    cpu, size, png_cpu, png_size = map(statistics.median, zip(*rounds, strict=True))
    yield against_best(case, "CPU-ms", cpu, {"PNG": png_cpu})
    yield against_best(f"{case}-bytes", "kB", size, {"PNG": png_size})


def _memory(case: str) -> Iterator[Row]:
    """All services' resident memory under the dual-camera load, late beside early."""
    megabytes: list[float] = []
    with _prepared(FULL_HD, 2, 300) as (load, processes):

        def note() -> None:
            megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)

        frames = round(trial.run(Ours, load, processes).fps * MEMORY_SECONDS)
        trial.run(Ours, replace(load, frames=frames), processes, note)
    minute = len(megabytes) // 10
    early, late = (
        statistics.median(part) for part in (megabytes[minute : 2 * minute], megabytes[-minute:])
    )
    yield against_best(case, "MB", late, {"the second minute": early})


CASES: dict[str, Case] = {
    "dual-camera": partial(_cameras, FULL_HD, 2, 120),
    "labels": partial(_labels, ""),
    "labels-hevc": partial(_labels, "hevc"),
    **{f"vga-{n}": partial(_cameras, VGA, n, 960 // n) for n in (1, 4, 8)},
    **{f"4k-{n}": partial(_cameras, UHD, n, max(30 // n, 6)) for n in (1, 4, 8)},
    "memory": _memory,
}
