"""Each way of getting payloads from one process to others, written as its best user would."""

import json
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import grpc
import numpy as np
import zenoh
from google.protobuf.wrappers_pb2 import BytesValue
from numpy.typing import NDArray

import sensorloop
from sensorloop.bus.access import CHANNEL_OPTIONS

NAME = "bench"
Buffer = bytes | bytearray | memoryview
Stamp = Callable[[Any], None]


class Transport(ABC):
    """Made in each process. `ports` has the bus's port, and then one for each subscriber."""

    def __init__(self, ports: list[int], resources: ExitStack) -> None:
        self.ports, self.resources = ports, resources
        self._canvas = bytearray()

    @abstractmethod
    def subscribe(self, number: int) -> Iterator[Buffer]: ...

    @abstractmethod
    def open(self, shape: tuple[int, ...]) -> Callable[[Any], None]:
        """Returns the function that sends one payload, once all subscribers will get it."""

    def render(self, send: Callable[[Any], None], picture: bytearray, stamp: Stamp) -> None:
        """Draws a frame where that is cheapest, and sends it. Drawing is a copy of `picture`."""
        self._canvas[:] = picture
        stamp(self._canvas)
        send(self._canvas)

    def send_many(self, send: Callable[[Any], None], rows: NDArray[np.uint8]) -> None:
        """For a peer: all rows in one message, which its subscriber has to cut up."""
        send(rows.tobytes())


class Ours(Transport):
    shared_memory = True

    def _connect(self) -> sensorloop.Connection:
        loop = sensorloop.connect(f"127.0.0.1:{self.ports[0]}", shared_memory=self.shared_memory)
        return self.resources.enter_context(loop)

    def subscribe(self, number: int) -> Iterator[Buffer]:
        return map(attrgetter("payload"), self._connect().subscribe(NAME))

    def open(self, shape: tuple[int, ...]) -> Callable[[Any], None]:
        layout: dict[str, Any] = {"width": shape[1], "height": shape[0]} if len(shape) == 3 else {}
        encoding = "bgr8" if layout else "raw"
        self._publisher = self._connect().publisher(NAME, encoding=encoding, live=False, **layout)
        return partial(self._publisher.send, time_ns=0)

    def render(self, send: Callable[[Any], None], picture: bytearray, stamp: Stamp) -> None:
        with self._publisher.lend(time_ns=0) as frame:
            frame.reshape(-1)[:] = np.frombuffer(picture, np.uint8)
            stamp(frame)

    def send_many(self, send: Callable[[Any], None], rows: NDArray[np.uint8]) -> None:
        self._publisher.send_many(rows, times_ns=time.time_ns() + np.arange(len(rows)))


class OursInline(Ours):
    shared_memory = False


class Zenoh(Transport):
    """Peer to peer on loopback, reliable and blocking, and otherwise as it comes.

    That includes moving large payloads through shared memory of its own accord.
    """

    settings: tuple[tuple[str, object], ...] = ()

    def _session(self, role: str, ports: list[int]) -> zenoh.Session:
        config = zenoh.Config()
        for key, value in {
            "scouting/multicast/enabled": False,
            "scouting/gossip/enabled": False,
            "listen/endpoints": [],
            f"{role}/endpoints": [f"tcp/127.0.0.1:{port}" for port in ports],
            **dict(self.settings),
        }.items():
            config.insert_json5(key, json.dumps(value))
        return self.resources.enter_context(zenoh.open(config))

    def subscribe(self, number: int) -> Iterator[Buffer]:
        subscriber = self._session("listen", [self.ports[1 + number]]).declare_subscriber(NAME)
        return (sample.payload.to_bytes() for sample in self.resources.enter_context(subscriber))

    def open(self, shape: tuple[int, ...]) -> Callable[[Any], None]:
        self._publisher = self._session("connect", self.ports[1:]).declare_publisher(
            NAME, congestion_control=zenoh.CongestionControl.BLOCK
        )
        # Nothing says when the last subscriber's declaration has come.
        time.sleep(0.3)
        return self._publisher.put


class ZenohTcp(Zenoh):
    """As between two hosts."""

    settings = (("transport/shared_memory/enabled", False),)


class ZenohShared(Zenoh):
    """With frames written straight into its shared-memory provider, an API it marks unstable."""

    frames = 16

    def open(self, shape: tuple[int, ...]) -> Callable[[Any], None]:
        super().open(shape)
        self._size = int(np.prod(shape))
        self._provider = zenoh.shm.ShmProvider.default_backend(self.frames * self._size)
        self._policy = zenoh.shm.BlockOn(zenoh.shm.GarbageCollect())
        return lambda payload: self._publisher.put(self._filled(payload))

    def render(self, send: Callable[[Any], None], picture: bytearray, stamp: Stamp) -> None:
        buffer, head = self._filled(picture), bytearray(8)
        stamp(head)
        buffer[:8] = head
        self._publisher.put(buffer)

    def _filled(self, payload: bytearray) -> "zenoh.shm.ZShmMut":
        buffer = self._provider.alloc(self._size, self._policy)
        buffer[:] = payload
        return buffer


class PlainGrpc(Transport):
    """One streaming call with a protobuf message a payload, straight to one subscriber."""

    def subscribe(self, number: int) -> Iterator[Buffer]:
        calls: queue.SimpleQueue[Iterator[BytesValue]] = queue.SimpleQueue()
        done: queue.SimpleQueue[None] = queue.SimpleQueue()

        def take(requests: Iterator[BytesValue], _: object) -> bytes:
            calls.put(requests)
            done.get()
            return b""

        handler: Any = grpc.stream_unary_rpc_method_handler(take, BytesValue.FromString)
        server = grpc.server(ThreadPoolExecutor(1), options=CHANNEL_OPTIONS)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(NAME, {"Put": handler})]
        )
        server.add_insecure_port(f"127.0.0.1:{self.ports[1 + number]}")
        server.start()
        self.resources.callback(lambda: server.stop(1).wait())
        self.resources.callback(done.put, None)
        return (message.value for requests in iter(calls.get, None) for message in requests)

    def open(self, shape: tuple[int, ...]) -> Callable[[Any], None]:
        channel = grpc.insecure_channel(f"127.0.0.1:{self.ports[1]}", CHANNEL_OPTIONS)
        self.resources.enter_context(channel)
        grpc.channel_ready_future(channel).result(10)
        messages: queue.Queue[BytesValue | None] = queue.Queue(4)
        put: Any = channel.stream_unary(f"/{NAME}/Put", BytesValue.SerializeToString)
        self._call = put.future(iter(messages.get, None))
        self.resources.callback(messages.put, None)
        return lambda payload: messages.put(BytesValue(value=bytes(payload)))
