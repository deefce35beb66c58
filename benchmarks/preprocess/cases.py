"""Frames in and a chain's outputs out, for real driving with a sensor's noise."""

import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cv2
import grpc
import numpy as np
from numpy.typing import NDArray

import sensorloop
from benchmarks.encoder.footage import Clip
from benchmarks.preprocess import opencv
from benchmarks.processes import TIMEOUT_SECONDS, hear, services, started
from benchmarks.rows import Case, Row, against_best
from sensorloop import Calibration, Channel
from sensorloop.bus.access import MESSAGE_OPTIONS
from sensorloop.v1 import preprocess_pb2 as pb
from sensorloop.v1.preprocess_pb2_grpc import PreprocessServiceStub
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_preprocess import Preprocessor
from sensorloop_preprocess.plan import Plan

Frames = Sequence[NDArray[Any]]
Step = Callable[..., dict[str, Any]]
"""From a frame, or its exposures, to the outputs."""
Round = tuple[float, dict[str, Any]]
"""In ms a frame, and the last outputs."""

FULL_HD = 1920, 1080
ROUNDS, FRAMES, NOISE = 5, 12, 4
MIN_PSNR = 45
TENSOR = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
FULL_SIZE: dict[str, Any] = {
    "undistort": {},
    "temporal": {},
    "white_balance": {},
    "pyramid": {},
    "tensor": TENSOR,
}
CHAIN = FULL_SIZE | {"resize": {"width": 640, "height": 640, "letterbox": True}}
BILATERAL = {"radius": 3, "sigma_space": 2, "sigma_range": 20}


def _camera(size: tuple[int, int], name: str = "camera") -> Channel:
    width, height = size
    intrinsics = 0.73 * width, 0.73 * width, width / 2, height / 2
    lens = Calibration((), (), intrinsics, "brown-conrady", (-0.25, 0.08, 0.001, -0.0005, 0))
    return Channel(name, "bgr8", width=width, height=height, calibration=lens)


def _inputs(size: tuple[int, int], exposures: int = 1) -> list[Frames]:
    """Exposures are two stops apart, and the camera shakes between them."""
    random = np.random.default_rng(0)
    inputs: list[Frames] = []
    for scene in Clip.make(size).scenes[: FRAMES // exposures]:
        noise = NOISE * random.standard_normal(scene.shape, np.float32)
        shots = [
            np.roll(scene, (2 * n, -3 * n), (0, 1)) * np.float32(4 ** (n / 2.2))
            + np.roll(noise, 99 * n)
            for n in range(-(exposures // 2), exposures - exposures // 2)
        ]
        inputs.append([np.clip(shot, 0, 255).astype(np.uint8) for shot in shots])
    return inputs


def _check(ours: dict[str, Any], peers: dict[str, Any], min_psnr: float) -> None:
    assert ours.keys() == peers.keys()
    for name, got in ours.items():
        unit = 255 * TENSOR["std"][0] if name == "tensor" else 1
        a, b = (unit * np.asarray(one, np.float32).reshape(-1, 1) for one in (got, peers[name]))
        quality = cv2.PSNR(a, b)
        assert quality > min_psnr, f"{name} is {quality:.1f} dB from the peer's"


def _timed(step: Step, inputs: Sequence[Frames]) -> Round:
    start = time.perf_counter()
    for frames in inputs:
        outputs = step(*frames)
    return 1e3 * (time.perf_counter() - start) / len(inputs), outputs


def _in_turn(*runs: Callable[[], Round], min_psnr: float = MIN_PSNR) -> list[float]:
    """The median of each, after a round that is not counted."""
    times = []
    for _ in range(1 + ROUNDS):
        seconds, outputs = zip(*(run() for run in runs), strict=True)
        _check(outputs[0], outputs[1], min_psnr)
        times.append(seconds)
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def _compare(chain: dict[str, Any], size: tuple[int, int], pipe: Connection) -> None:
    pipe.send("ready")
    plan, camera = Plan.of(chain), _camera(size)
    inputs = _inputs(size, plan.exposures)
    ours = Preprocessor("cpu").stream(plan, camera).process
    peer = (opencv.Hdr if plan.has("hdr") else opencv.Chain)(camera, plan)
    pipe.send(_in_turn(partial(_timed, ours, inputs), partial(_timed, peer, inputs)))


def on_cpu(chain: dict[str, Any], size: tuple[int, int], name: str) -> Iterator[Row]:
    with started(_compare, chain, size) as (pipe, _):
        ours, peer = hear(pipe)
    yield against_best(name, "ms", ours, {"OpenCV": peer})


def _beside_stock(pipe: Connection) -> None:
    """The stock classes weigh by a Gaussian and align by bitmaps, so their result is not ours."""

    def stock(*exposures: NDArray[Any]) -> dict[str, Any]:
        greys = [cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY) for picture in exposures]
        aligned = [
            align.shiftMat(picture, align.calculateShift(greys[-1], grey))
            for picture, grey in zip(exposures[:-1], greys, strict=False)
        ]
        return {"picture": cv2.convertScaleAbs(merge.process([*aligned, exposures[-1]]), alpha=255)}

    pipe.send("ready")
    align, merge, inputs = (
        cv2.createAlignMTB(),
        cv2.createMergeMertens(0, 0, 1),
        _inputs(FULL_HD, 3),
    )
    ours = Preprocessor("cpu").stream({"hdr": {}}).process
    pipe.send(_in_turn(partial(_timed, ours, inputs), partial(_timed, stock, inputs), min_psnr=20))


def hdr_stock(name: str) -> Iterator[Row]:
    with started(_beside_stock) as (pipe, _):
        ours, peer = hear(pipe)
    yield against_best(name, "ms", ours, {"OpenCV's AlignMTB and MergeMertens": peer})


def _four(steps: Sequence[Step], inputs: Sequence[Frames]) -> Round:
    """Each camera on a thread. In ms a frame, over all of them."""
    with ThreadPoolExecutor(len(steps)) as threads:
        start = time.perf_counter()
        _, outputs = list(threads.map(partial(_timed, inputs=inputs), steps))[-1]
        return 1e3 * (time.perf_counter() - start) / (len(steps) * len(inputs)), outputs


def gpu_four_cameras(name: str) -> Iterator[Row]:
    """From frames in ordinary host memory to tensors that PyTorch has on the device."""
    preprocessor = Preprocessor()
    status = preprocessor.status()
    if status.backend != "cuda" or not find_spec("torch"):
        print(f"{name} is skipped: {status.detail or 'it needs PyTorch'}", file=sys.stderr)
        return
    import torch

    from benchmarks.preprocess import pytorch

    def handed_over(process: Step, frame: NDArray[Any]) -> dict[str, Any]:
        outputs = process(frame)
        return outputs | {"tensor": torch.from_dlpack(outputs["tensor"])}

    def run(steps: Sequence[Step]) -> Round:
        milliseconds, outputs = _four(steps, inputs)
        return milliseconds, outputs | {"tensor": outputs["tensor"].cpu().numpy()}

    plan, camera, inputs = Plan.of(CHAIN), _camera(FULL_HD), _inputs(FULL_HD) * 10
    streams = [partial(handed_over, preprocessor.stream(plan, camera).process) for _ in range(4)]
    chains = [pytorch.Chain(camera, plan) for _ in range(4)]
    ours, peer = _in_turn(partial(run, streams), partial(run, chains))
    yield against_best(name, "ms", ours, {"PyTorch": peer})


def _as_a_job(port: int, cameras: int, inputs: Sequence[Frames]) -> Generator[Round, None, None]:
    """A round each time. All outputs reach a subscriber."""

    def publish(numbers: range) -> None:
        for number, (frame,) in zip(numbers, inputs, strict=True):
            for publisher in publishers:
                publisher.send(frame, number)

    with sensorloop.connect(f"127.0.0.1:{port}") as loop, ThreadPoolExecutor(1) as thread:
        loop.jobs.create({"name": "timed", "preprocess": {"channels": ["c?"], "chain": CHAIN}})
        samples, count = loop.subscribe("c?/*"), cameras * len(inputs)
        publishers = [loop.publisher(_camera(FULL_HD, f"c{n}")) for n in range(cameras)]
        for number in range(1 + ROUNDS):
            start, last = time.perf_counter(), {}
            sent = thread.submit(publish, range(number * len(inputs), (number + 1) * len(inputs)))
            for _ in range(4 * count):
                sample = samples.receive(TIMEOUT_SECONDS)
                last[sample.channel.rpartition("/")[2]] = sample.array()
            sent.result()
            yield 1e3 * (time.perf_counter() - start) / count, last


def _over_grpc(
    stub: PreprocessServiceStub, inputs: Sequence[Frames]
) -> Generator[Round, None, None]:
    def requests() -> Iterator[pb.PreprocessRequest]:
        yield pb.PreprocessRequest(channel=_camera(FULL_HD).to_proto(), chain=Plan.of(CHAIN).chain)
        while (number := sending.get()) is not None:
            request = pb.PreprocessRequest(batch=SampleBatch(time_ns=[0]))
            request.batch.payload = inputs[number][0].tobytes()
            yield request

    sending: SimpleQueue[int | None] = SimpleQueue()
    responses = stub.Preprocess(requests())
    try:
        while True:
            start, last = time.perf_counter(), {}
            for number in range(len(inputs)):
                sending.put(number)
            for response in islice(responses, 4 * len(inputs)):
                kind = np.float32 if response.output == "tensor" else np.uint8
                last[response.output] = np.frombuffer(response.batch.payload, kind)
            yield 1e3 * (time.perf_counter() - start) / len(inputs), last
    finally:
        sending.put(None)


def _through_service(port: int, pipe: Connection) -> None:
    pipe.send("ready")
    plan, camera, inputs = Plan.of(CHAIN), _camera(FULL_HD), _inputs(FULL_HD)
    peers = [opencv.Chain(camera, plan) for _ in range(5)]
    with closing(_as_a_job(port, 4, inputs)) as job:
        pipe.send(_in_turn(partial(next, job), partial(_four, peers[:4], inputs)))
    with sensorloop.connect(f"127.0.0.1:{port}") as loop:
        address = f"127.0.0.1:{loop.services()['preprocess'].port}"
    with (
        grpc.insecure_channel(address, MESSAGE_OPTIONS) as channel,
        closing(_over_grpc(PreprocessServiceStub(channel), inputs)) as call,
    ):
        pipe.send(_in_turn(partial(next, call), partial(_timed, peers[4], inputs)))


def service(name: str) -> Iterator[Row]:
    """`chain` with its transport, beside the peer without any."""
    with services() as (port, _), started(_through_service, port) as (pipe, _):
        for way in "a job for four cameras", "gRPC":
            ours, peer = hear(pipe)
            yield against_best(f"{name}, {way}", "ms", ours, {"OpenCV in one process": peer})


CASES: dict[str, Case] = {
    "chain": partial(on_cpu, CHAIN, FULL_HD),
    "chain-bilateral": partial(on_cpu, CHAIN | {"bilateral": BILATERAL}, FULL_HD),
    "hdr": partial(on_cpu, {"hdr": {}}, FULL_HD),
    "hdr-mertens": hdr_stock,
    "hdr-plain": partial(on_cpu, {"hdr": {"levels": 0}}, FULL_HD),
    "chain-full-size": partial(on_cpu, FULL_SIZE, FULL_HD),
    "chain-fixed-alpha": partial(on_cpu, CHAIN | {"temporal": {"motion_threshold": 255}}, FULL_HD),
    "chain-vga": partial(on_cpu, CHAIN, (640, 480)),
    "chain-4k": partial(on_cpu, CHAIN, (3840, 2160)),
    "service": service,
    "gpu-four-cameras": gpu_four_cameras,
}
