"""Real footage from one host to another: compressed or encoded, and unpacked again."""

import statistics
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Literal

import av
import cv2
import numpy as np
import zstandard
from numpy.typing import NDArray

import sensorloop
from benchmarks.bus.transports import NAME, ZenohTcp
from benchmarks.processes import hear, started
from sensorloop_runtime.host import free_port

STAMP = struct.Struct("<q")
LEAST_PSNR_DB = 30

Picture = NDArray[np.uint8]
Send = Callable[[Picture, int], None]


@dataclass(frozen=True)
class Load:
    how: Literal["compress", "encode"]
    file: str
    """The frames, as NumPy saves them."""
    count: int
    period: float = 0.0


class Ours:
    def __init__(self, load: Load, ports: list[int], resources: ExitStack) -> None:
        self._load, self._resources = load, resources
        self._loop = resources.enter_context(sensorloop.connect(f"127.0.0.1:{ports[0]}"))

    def open(self, height: int, width: int) -> Send:
        return self._loop.publisher(NAME, encoding="bgr8", width=width, height=height).send

    def subscribe(self, height: int, width: int) -> Iterator[tuple[Picture, int]]:
        there, encoded = (
            self._resources.enter_context(self._loop.on("b")),
            self._load.how == "encode",
        )
        samples = there.subscribe(NAME, compress=not encoded, encode="scene" if encoded else None)
        return ((sample.array(), sample.time_ns) for sample in samples)


class Peer:
    """Zenoh over TCP, with zstd or x264 at our settings in the publisher's own process."""

    def __init__(self, load: Load, ports: list[int], resources: ExitStack) -> None:
        self._encoded, self._zenoh = load.how == "encode", ZenohTcp(ports, resources)

    def open(self, height: int, width: int) -> Send:
        put, zstd = self._zenoh.open(()), zstandard.ZstdCompressor(1)
        x264 = av.Codec("libx264", "w").create("video")
        x264.width, x264.height, x264.pix_fmt, x264.gop_size = width, height, "yuv420p", 30
        x264.options = {"preset": "ultrafast", "tune": "zerolatency", "qp": "23"}

        def send(picture: Picture, time_ns: int) -> None:
            if self._encoded:
                planes: Any = cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420)
                (packet,) = x264.encode(av.VideoFrame.from_numpy_buffer(planes, "yuv420p"))
                put(STAMP.pack(time_ns) + bytes(packet))
            else:
                put(STAMP.pack(time_ns) + zstd.compress(picture.data))

        return send

    def subscribe(self, height: int, width: int) -> Iterator[tuple[Picture, int]]:
        zstd, h264 = zstandard.ZstdDecompressor(), av.Codec("h264", "r").create("video")

        def unpack(message: Any) -> tuple[Any, int]:
            data, (time_ns,) = memoryview(message)[STAMP.size :], STAMP.unpack_from(message)
            if self._encoded:
                (frame,) = h264.decode(av.Packet(bytes(data)))
                return cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2BGR_I420), time_ns
            return np.frombuffer(zstd.decompress(data), np.uint8).reshape(height, width, 3), time_ns

        return map(unpack, self._zenoh.subscribe(0))


def run(side: type[Ours | Peer], load: Load, bus_port: int) -> float:
    """Frames a second; with a period, the median ms until the subscriber has the picture."""
    ports = [bus_port, free_port()]
    with (
        started(_subscribe, side, load, ports) as (subscriber, _),
        started(_publish, side, load, ports) as (publisher, _),
    ):
        figure: float = hear(subscriber)
        publisher.send("all have arrived")
        return figure


def _publish(side: type[Ours | Peer], load: Load, ports: list[int], pipe: Connection) -> None:
    frames = np.load(load.file)
    with ExitStack() as resources:
        send = side(load, ports, resources).open(*frames.shape[1:3])
        pipe.send("ready")
        for number in range(load.count + load.count // 5):
            send(frames[number % len(frames)], time.monotonic_ns())
            time.sleep(load.period)
        pipe.recv()


def _subscribe(side: type[Ours | Peer], load: Load, ports: list[int], pipe: Connection) -> None:
    frames = np.load(load.file, mmap_mode="r")
    with ExitStack() as resources:
        pictures = side(load, ports, resources).subscribe(*frames.shape[1:3])
        pipe.send("ready")
        times, latencies = [], []
        for number, (picture, sent_ns) in enumerate(islice(pictures, load.count + load.count // 5)):
            times.append(time.monotonic_ns())
            latencies.append((times[-1] - sent_ns) / 1e6)
            if number % 20 == 0:
                _check(picture, frames[number % len(frames)], load)
        rate = load.count * 1e9 / (times[-1] - times[-1 - load.count])
        pipe.send(statistics.median(latencies[-load.count :]) if load.period else rate)


def _check(picture: Picture, sent: Picture, load: Load) -> None:
    lossy = load.how == "encode"
    if not (cv2.PSNR(picture, sent) > LEAST_PSNR_DB if lossy else np.array_equal(picture, sent)):
        raise RuntimeError("a picture is not the one that was sent")
