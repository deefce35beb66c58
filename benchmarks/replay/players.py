"""Each player and its subscriber, as functions that run in processes of their own.

A subscriber notes the time at which it has each sample, if the run is timed, and then computes the
CRC32C of every byte. Each function says when it is ready, and a player then waits for a word.
"""

import bisect
import math
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import grpc
import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from mcap.reader import make_reader

import sensorloop
from benchmarks.bus.transports import Zenoh, ZenohShared
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.replay.drive import CAMERA, Drive, Part
from sensorloop.bus.access import CHANNEL_OPTIONS
from sensorloop.sender import LARGE_BYTES

# Before each payload of the gRPC player: its recorded time and its length.
HEAD = struct.Struct("<qI")
# For the gRPC player's threads to start.
HEAD_START_NS = 100_000_000
BATCH_SAMPLES = 1000


class Run(NamedTuple):
    drive: Drive
    part: Part
    bus_port: int
    port: int
    """For a peer's subscriber to listen on."""
    variant: str = ""


class Heard(NamedTuple):
    checksum: int
    ended_ns: int
    arrivals_ns: list[int]
    times_ns: list[int]


def our_player(run: Run, pipe: Connection) -> None:
    part, (start_ns, end_ns) = run.part, run.part.span_ns(run.drive)
    with sensorloop.connect(f"127.0.0.1:{run.bus_port}") as loop:
        pipe.send("ready")
        pipe.recv()
        replay = loop.replays.start(
            "drive.rec",
            start_ns=start_ns,
            end_ns=end_ns,
            rate=part.rate,
            lockstep=part.lockstep,
        )
        pipe.recv()
        replay.wait()
        pipe.send(None)


def our_subscriber(run: Run, pipe: Connection) -> None:
    count, _ = run.part.expected(run.drive)
    checksum, arrivals, times, now = 0, [], [], time.monotonic_ns
    with sensorloop.connect(f"127.0.0.1:{run.bus_port}") as loop:
        samples = loop.subscribe()
        pipe.send("ready")
        if run.part.rate == math.inf:
            checksum = sum([crc32c(sample.payload) for sample in islice(samples, count)])
            pipe.send(Heard(checksum, now(), [], []))
        else:
            for sample in islice(samples, count - 1):
                arrivals.append(now())
                times.append(sample.time_ns)
                checksum += crc32c(sample.payload)
            last = next(samples)
            # Only the schedule's origin is taken from the player, as it is from the peer.
            origin_ns = last.due_ns - round((last.time_ns - times[0]) / run.part.rate)
            arrivals = [arrival - origin_ns for arrival in arrivals]
            pipe.send(Heard(checksum + crc32c(last.payload), now(), arrivals, times))
    pipe.poll(TIMEOUT_SECONDS)


def _messages(run: Run) -> Iterator[tuple[int, bytes]]:
    start_ns, end_ns = run.part.span_ns(run.drive)
    with (run.drive.folder / "drive.mcap").open("rb") as f:
        reader = make_reader(f, validate_crcs=True)
        for _, _, message in reader.iter_messages(start_time=start_ns, end_time=end_ns):
            yield message.log_time, message.data


def grpc_player(run: Run, pipe: Connection) -> None:
    """Sleeps until each absolute deadline, and then sends.

    It has read and serialised everything beforehand, and the camera has a connection of its own.
    Batched, it sends all that is due in one message.
    """
    messages = [(time_ns, HEAD.pack(time_ns, len(data)) + data) for time_ns, data in _messages(run)]
    lanes: dict[bool, tuple[list[float], list[bytes]]] = {False: ([], []), True: ([], [])}
    for time_ns, data in messages:
        offsets_ns, payloads = lanes[len(data) >= LARGE_BYTES]
        offsets_ns.append((time_ns - messages[0][0]) / run.part.rate)
        payloads.append(data)

    def on_time(large: bool, origin_ns: int) -> Iterator[bytes]:
        offsets_ns, payloads = lanes[large]
        sent = 0
        while sent < len(payloads):
            if (left_ns := origin_ns + offsets_ns[sent] - time.monotonic_ns()) > 0:
                time.sleep(left_ns / 1e9)
            start, sent = sent, sent + 1
            if "batched" in run.variant and not large:
                sent = bisect.bisect(offsets_ns, time.monotonic_ns() - origin_ns, lo=sent)
            yield b"".join(payloads[start:sent])

    with ExitStack() as resources:
        puts: list[Any] = []
        for _ in range(2):
            channel = grpc.insecure_channel(f"127.0.0.1:{run.port}", CHANNEL_OPTIONS)
            grpc.channel_ready_future(resources.enter_context(channel)).result(10)
            puts.append(channel.stream_stream("/bench/Put"))
        pipe.send("ready")
        pipe.recv()
        origin_ns = time.monotonic_ns() + HEAD_START_NS
        if run.part.lockstep:
            _in_lockstep(puts[0], [data for _, data in messages])
        else:
            calls = [put(on_time(bool(n), origin_ns)) for n, put in enumerate(puts)]
            for call in calls:
                list(call)
        pipe.recv()
        pipe.send(origin_ns)


def _in_lockstep(put: Any, messages: list[bytes]) -> None:
    """Sends each message when the last one has been answered."""
    answered = threading.Semaphore()
    for _ in put(message for message in messages if answered.acquire()):
        answered.release()


def grpc_subscriber(run: Run, pipe: Connection) -> None:
    count, _ = run.part.expected(run.drive)
    heard: list[tuple[int, int, int]] = []
    done = threading.Event()

    def take(requests: Iterator[bytes], _: object) -> Iterator[bytes]:
        for data in requests:
            end, view = 0, memoryview(data)
            while end < len(data):
                at_ns, (time_ns, size) = time.monotonic_ns(), HEAD.unpack_from(data, end)
                end += HEAD.size + size
                heard.append((at_ns, time_ns, crc32c(view[end - size : end])))
            if run.part.lockstep:
                yield b""
        if len(heard) == count:
            done.set()

    handler: Any = grpc.stream_stream_rpc_method_handler(take)
    server = grpc.server(ThreadPoolExecutor(2), options=CHANNEL_OPTIONS)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("bench", {"Put": handler})]
    )
    server.add_insecure_port(f"127.0.0.1:{run.port}")
    server.start()
    pipe.send("ready")
    done.wait(TIMEOUT_SECONDS)
    arrivals, times, checksums = np.array(heard).T.tolist()
    pipe.send(Heard(sum(checksums), max(arrivals), arrivals, times))
    pipe.poll(TIMEOUT_SECONDS)
    server.stop(1).wait()


class _ZenohFrames(ZenohShared):
    """Frames through its shared-memory API, and the rest as it comes."""

    def open(self, shape: tuple[int, ...]) -> Any:
        shared = super().open(shape)
        return lambda data: (shared if len(data) == self._size else self._publisher.put)(data)


def zenoh_player(run: Run, pipe: Connection) -> None:
    """`mcap`'s reader, with its checksums on. All channels share one key, and no time is sent."""
    with ExitStack() as resources:
        kind = _ZenohFrames if "shared" in run.variant else Zenoh
        send = kind([0, run.port], resources).open((CAMERA.sample_bytes,))
        pipe.send("ready")
        pipe.recv()
        batch: list[bytes] = []
        for _, data in _messages(run):
            if "batched" not in run.variant:
                send(data)
                continue
            if (large := len(data) >= LARGE_BYTES) or len(batch) == BATCH_SAMPLES:
                send(b"".join(batch))
                batch.clear()
            send(data) if large else batch.append(bytes([len(data)]) + data)
        if batch:
            send(b"".join(batch))
        pipe.recv()
        pipe.send(None)


def zenoh_subscriber(run: Run, pipe: Connection) -> None:
    def unbatched(messages: Iterator[Any]) -> Iterator[Any]:
        for message in messages:
            if len(message) == CAMERA.sample_bytes:
                yield message
                continue
            end = 0
            while end < len(message):
                start, end = end + 1, end + 1 + message[end]
                yield message[start:end]

    count, _ = run.part.expected(run.drive)
    with ExitStack() as resources:
        payloads = Zenoh([0, run.port], resources).subscribe(0)
        payloads = unbatched(payloads) if "batched" in run.variant else payloads
        pipe.send("ready")
        checksum = sum([crc32c(payload) for payload in islice(payloads, count)])
        pipe.send(Heard(checksum, time.monotonic_ns(), [], []))
        pipe.poll(TIMEOUT_SECONDS)
