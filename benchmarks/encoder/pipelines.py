"""Two ways from a simulator's pictures to a client's, with a thread a camera at each end."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from numpy.typing import NDArray

import sensorloop
from sensorloop.bus.access import CHANNEL_OPTIONS

Picture = NDArray[Any]
Send = Callable[[int, Picture, Picture], None]
# A scene and its labels, decoded, and the bytes that they took.
Received = Iterator[tuple[Picture, Picture, int]]


@dataclass(frozen=True)
class Load:
    clip: Path
    size: tuple[int, int]
    cameras: int
    frames: int
    in_flight: int
    """How many frames of a camera may be on their way."""
    jpeg_quality: int
    bus_port: int
    peer_port: int


class Pipeline(ABC):
    def __init__(self, load: Load, resources: ExitStack) -> None:
        self.load, self.resources = load, resources

    @abstractmethod
    def senders(self) -> list[Send]:
        """In the simulator's process: one for each camera."""

    @abstractmethod
    def receivers(self) -> list[Received]:
        """In the client's process, which starts second."""


class Ours(Pipeline):
    """Plain frames onto the bus, through the encoder's jobs with their defaults."""

    def _connect(self) -> sensorloop.Connection:
        return self.resources.enter_context(sensorloop.connect(f"127.0.0.1:{self.load.bus_port}"))

    def senders(self) -> list[Send]:
        loop, (width, height) = self._connect(), self.load.size
        for profile in "scene", "labels":
            encode = {"channels": f"*/{profile}", "settings": {"profile": profile}}
            loop.jobs.create({"name": profile, "encode": encode})
            self.resources.callback(loop.jobs.stop, profile)

        def sender(camera: int) -> Send:
            scenes, labels = (
                loop.publisher(f"{camera}/{name}", encoding="bgr8", width=width, height=height)
                for name in ("scene", "labels")
            )

            def send(number: int, scene: Picture, label: Picture) -> None:
                scenes.send(scene, time_ns=number)
                labels.send(label, time_ns=number)

            return send

        return [sender(camera) for camera in range(self.load.cameras)]

    def receivers(self) -> list[Received]:
        loop = self._connect()

        def receiver(camera: int) -> Received:
            # Labels come first, and are decoded while the scene is still being encoded.
            streams = [loop.subscribe(f"{camera}/{name}/encoded") for name in ("labels", "scene")]
            labels, scenes = (((s.array(), len(s.payload)) for s in stream) for stream in streams)
            return ((s, label, a + b) for (label, a), (s, b) in zip(labels, scenes, strict=True))

        return [receiver(camera) for camera in range(self.load.cameras)]


class JpegAndPng(Pipeline):
    """OpenCV's libjpeg-turbo and its fastest PNG, in a streaming gRPC call for each camera."""

    def senders(self) -> list[Send]:
        queues = [queue.SimpleQueue[BytesValue | None]() for _ in range(self.load.cameras)]
        handler: Any = grpc.unary_stream_rpc_method_handler(
            lambda camera, _: iter(queues[int(camera)].get, None),
            response_serializer=BytesValue.SerializeToString,
        )
        server = grpc.server(ThreadPoolExecutor(len(queues)), options=CHANNEL_OPTIONS)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("sim", {"Get": handler})]
        )
        server.add_insecure_port(f"127.0.0.1:{self.load.peer_port}")
        server.start()
        self.resources.callback(lambda: server.stop(1).wait())

        def sender(out: queue.SimpleQueue[BytesValue | None]) -> Send:
            def send(number: int, scene: Picture, label: Picture) -> None:
                out.put(BytesValue(value=to_png(label)))
                out.put(BytesValue(value=to_jpeg(scene, self.load.jpeg_quality)))

            self.resources.callback(out.put, None)
            return send

        return [sender(out) for out in queues]

    def receivers(self) -> list[Received]:
        channel = grpc.insecure_channel(f"127.0.0.1:{self.load.peer_port}", CHANNEL_OPTIONS)
        get: Any = self.resources.enter_context(channel).unary_stream(
            "/sim/Get", None, BytesValue.FromString
        )

        def receiver(camera: int) -> Received:
            pictures = ((decode(m.value), len(m.value)) for m in get(b"%d" % camera))
            return (
                (s, label, a + b) for (label, a), (s, b) in zip(pictures, pictures, strict=True)
            )

        return [receiver(camera) for camera in range(self.load.cameras)]


def to_jpeg(picture: Picture, quality: int) -> bytes:
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def to_png(picture: Picture) -> bytes:
    """OpenCV's defaults are its settings for speed."""
    return cv2.imencode(".png", picture)[1].tobytes()


def decode(data: bytes) -> Picture:
    picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    assert picture is not None
    return picture
