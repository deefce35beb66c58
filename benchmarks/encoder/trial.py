"""One timed run: a simulator and a client, each a process of its own, in a closed loop."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore
from typing import NamedTuple

import cv2
import numpy as np
import psutil

from benchmarks.encoder.footage import Clip
from benchmarks.encoder.pipelines import Load, Picture, Pipeline
from benchmarks.processes import CONTEXT, cpu_seconds, hear, started

WARM_UP = 6
# Of each camera, this many pictures are kept, to be checked once the clock has stopped.
CHECKED = 5


class Result(NamedTuple):
    fps: float
    """For each camera."""
    p50_ms: float
    p95_ms: float
    """From handing both pictures over until the client has decoded both."""
    kilobytes: float
    cpu_ms: float
    """For one camera's frame with its labels, in all processes."""
    psnr_db: float


def run(
    pipeline: type[Pipeline],
    load: Load,
    services: Sequence[psutil.Process],
    meanwhile: Callable[[], None] = lambda: None,
) -> Result:
    """`meanwhile` is called about once a second."""
    credits = [CONTEXT.Semaphore(load.in_flight) for _ in range(load.cameras)]
    with (
        started(_simulate, pipeline, load, credits) as (simulator, first),
        started(_receive, pipeline, load, credits) as (client, second),
    ):
        processes = [*services, first, second]
        cpu = -cpu_seconds(processes)
        simulator.send("go")
        while not client.poll(1):
            meanwhile()
            if first.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the simulator has failed")
        cpu += cpu_seconds(processes)
        received, sizes = hear(client)
        sent, psnr = hear(simulator), hear(client)
    latencies = (received - sent)[:, WARM_UP:] * 1000
    fps = load.frames / (received[:, -1].max() - received[:, WARM_UP - 1].mean())
    p50, p95 = np.percentile(latencies, [50, 95])
    return Result(fps, p50, p95, sizes[:, WARM_UP:].mean() / 1000, 1000 * cpu / sent.size, psnr)


def _simulate(
    pipeline: type[Pipeline], load: Load, credits: list[Semaphore], pipe: Connection
) -> None:
    # The cameras' threads already fill the cores, and OpenCV's own would only get in their way.
    cv2.setNumThreads(1)
    clip, sent = Clip.load(load.clip), np.zeros((load.cameras, WARM_UP + load.frames))
    with ExitStack() as resources, ThreadPoolExecutor(load.cameras) as threads:
        senders = pipeline(load, resources).senders()

        def film(camera: int) -> None:
            for number in range(sent.shape[1]):
                credits[camera].acquire()
                sent[camera, number] = time.monotonic()
                senders[camera](number, *clip.frame(camera, number))

        pipe.send("ready")
        pipe.recv()
        list(threads.map(film, range(load.cameras)))
        pipe.send(sent)
        pipe.poll(None)


def _receive(
    pipeline: type[Pipeline], load: Load, credits: list[Semaphore], pipe: Connection
) -> None:
    cv2.setNumThreads(1)
    total = WARM_UP + load.frames
    received, sizes = np.zeros((2, load.cameras, total))
    checked = set(np.linspace(1, total - 1, CHECKED).astype(int).tolist())
    kept: dict[tuple[int, int], tuple[Picture, Picture]] = {}
    with ExitStack() as resources, ThreadPoolExecutor(load.cameras) as threads:
        receivers = pipeline(load, resources).receivers()

        def watch(camera: int) -> None:
            for number in range(total):
                scene, labels, sizes[camera, number] = next(receivers[camera])
                received[camera, number] = time.monotonic()
                credits[camera].release()
                if number in checked:
                    kept[camera, number] = scene, labels

        pipe.send("ready")
        list(threads.map(watch, range(load.cameras)))
        pipe.send((received, sizes))
        clip, psnr = Clip.load(load.clip), []
        for key, (scene, labels) in kept.items():
            original, original_labels = clip.frame(*key)
            psnr.append(cv2.PSNR(scene, original))
            if not np.array_equal(labels, original_labels) or psnr[-1] < 30:
                raise RuntimeError(f"{pipeline.__name__} gave a wrong picture")
        pipe.send(np.mean(psnr))
        pipe.poll(None)
