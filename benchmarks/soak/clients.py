"""What the soak's subscribers and callers do, each in a process of its own."""

import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import grpc

from benchmarks.soak.ledger import Ledger
from benchmarks.soak.member import PATIENCE_SECONDS, Failure, Tally
from benchmarks.soak.vehicle import CHAIN, CLIP, ENCODED, RADAR, REPLAY, RIG, TENSOR, Load
from sensorloop import Connection, Sample
from sensorloop.bus.access import MESSAGE_OPTIONS
from sensorloop.bus.subscription import Subscription
from sensorloop.bus.wire import MAX_QUEUE_BYTES
from sensorloop.job import parse
from sensorloop.v1 import encoder_pb2, encoder_pb2_grpc, preprocess_pb2, preprocess_pb2_grpc
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_sim.highway import Highway

Role = Callable[[Connection, Load, Tally], None]

# By their names, since nobody could check what the jobs of a configuration derive beside them.
FIRST_CAMERA = "cam0", f"cam0{ENCODED}", f"cam0{TENSOR}"
# Starts the names of all that a visitor can leave behind.
GUEST = "guest-"
WAIT_SECONDS = 0.05
SMALL_QUEUE_BYTES = 4 << 20
HOARDED_SAMPLES = 40
# The longest is beyond the 10 s after which a waiting publisher gives up.
STALL_SECONDS = 0.5, 0.5, 1, 2, 2, 5, 5, 15


def _taken(samples: Subscription, ledger: Ledger, tally: Tally) -> Iterator[Sample]:
    tally.missed = samples.missed
    while tally.goes_on():
        if samples.wait(WAIT_SECONDS):
            ledger.note(sample := next(samples))
            tally.samples[sample.channel] += 1
            yield sample


def _read(samples: Subscription, ledger: Ledger, tally: Tally) -> None:
    deque(_taken(samples, ledger, tally), maxlen=0)


def witness(loop: Connection, load: Load, tally: Tally) -> None:
    """Is there from the first sample to the last, decodes all, and may miss none."""
    samples = loop.subscribe(load.sources, f"{REPLAY}/*", queue_bytes=MAX_QUEUE_BYTES)
    _read(samples, Ledger(load, lossless=True), tally)


def laggard(loop: Connection, load: Load, tally: Tally) -> None:
    """Is there throughout too, and stalls again and again, first of all at once."""
    samples = loop.subscribe(load.sources, queue_bytes=SMALL_QUEUE_BYTES)
    dice, stall_at = random.Random(load.seed), 0.0
    for _ in _taken(samples, Ledger(load, lossless=False, decoding=False), tally):
        if time.monotonic() > stall_at:
            tally.goes_on(after=dice.choice(STALL_SECONDS) if stall_at else max(STALL_SECONDS))
            stall_at = time.monotonic() + dice.uniform(2, 10)


def reader(loop: Connection, load: Load, tally: Tally) -> None:
    """Its queue outlasts any stall, so it may miss nothing."""
    samples = loop.subscribe("cam0", f"cam0{ENCODED}", "lidar", "can", queue_bytes=MAX_QUEUE_BYTES)
    _read(samples, Ledger(load, lossless=True), tally)


def cramped_reader(loop: Connection, load: Load, tally: Tally) -> None:
    """When it stalls, it loses live samples and holds the replay back."""
    samples = loop.subscribe(FIRST_CAMERA, "imu", f"{REPLAY}/*", queue_bytes=SMALL_QUEUE_BYTES)
    _read(samples, Ledger(load, lossless=False), tally)


def viewer(loop: Connection, load: Load, tally: Tally) -> None:
    samples = loop.subscribe(FIRST_CAMERA, "lidar", RADAR, latest=True)
    for _ in _taken(samples, Ledger(load, lossless=False), tally):
        time.sleep(WAIT_SECONDS)


def inline_reader(loop: Connection, load: Load, tally: Tally) -> None:
    with Connection(loop.address, shared_memory=False) as own:
        samples = own.subscribe(f"cam*{ENCODED}", "lidar", "imu", queue_bytes=MAX_QUEUE_BYTES)
        _read(samples, Ledger(load, lossless=True, decoding=False), tally)


def hoarder(loop: Connection, load: Load, tally: Tally) -> None:
    """Keeps frames in shared memory, which have to stay intact."""
    ledger, kept = Ledger(load, lossless=False), deque[Sample](maxlen=HOARDED_SAMPLES)
    for sample in _taken(loop.subscribe("cam0", "lidar"), ledger, tally):
        kept.append(sample)
        ledger.check(kept[0])
    for sample in kept:
        ledger.check(sample)


def publisher(loop: Connection, load: Load, tally: Tally) -> None:
    """A further camera, which the running jobs take up."""
    name, ledger = f"{GUEST}camera", Ledger(load, lossless=True)
    samples, sensor = loop.subscribe(name + ENCODED, name + TENSOR), load.sensors["cam0"]
    camera = loop.publisher(name, encoding="bgr8", width=load.width, height=load.height)
    for number in _ticks(load, tally):
        camera.send(sensor.payload(number), sensor.time_ns(number))
        for _ in range(2):
            ledger.note(samples.receive(PATIENCE_SECONDS))


def puller(loop: Connection, load: Load, tally: Tally) -> None:
    ledger = Ledger(load, lossless=True)
    with loop.images({"cam0": "scene"}) as images:
        for _ in _ticks(load, tally):
            ledger.check(images.get(PATIENCE_SECONDS)["cam0"])


def osi_caller(loop: Connection, load: Load, tally: Tally) -> None:
    frames = (truth for _, truth in zip(_ticks(load, tally), Highway(load.seed), strict=False))
    _check_answers(sum(1 for _ in loop.sense(frames, RIG)), tally)


def encoder_caller(loop: Connection, load: Load, tally: Tally) -> None:
    with _dial(loop, "encoder") as channel:
        requests = _frames(encoder_pb2.EncodeRequest, load, tally)
        responses = encoder_pb2_grpc.EncoderServiceStub(channel).Encode(requests)
        _check_answers(sum(1 for _ in responses), tally)


def preprocess_caller(loop: Connection, load: Load, tally: Tally) -> None:
    chain = parse(CHAIN, preprocess_pb2.PreprocessChain(), "the chain")
    with _dial(loop, "preprocess") as channel:
        requests = _frames(preprocess_pb2.PreprocessRequest, load, tally, chain=chain)
        responses = preprocess_pb2_grpc.PreprocessServiceStub(channel).Preprocess(requests)
        _check_answers(sum(1 for _ in responses), tally)


def uploader(loop: Connection, load: Load, tally: Tally) -> None:
    """Records without the bus. Retention takes what it leaves."""
    lidar = load.sensors["lidar"]
    with loop.recordings.writer(_own_name(), compress=True, segment_seconds=1) as out:
        sender = out.channel(lidar.channel)
        for number in _ticks(load, tally):
            sender.send(lidar.payload(number), lidar.time_ns(number))
        out.flush()
        _check_answers(out.durable, tally)


def player(loop: Connection, load: Load, tally: Tally) -> None:
    """A replay of its own, in lockstep."""
    name = _own_name()
    samples = loop.subscribe(f"{name}/*")
    fields = {"channels": ["cam0", "imu"], "loop": True, "lockstep": True, "rate": 1}
    loop.replays.start(CLIP, name, prefix=name, **fields)
    _read(samples, Ledger(load, lossless=True), tally)


VISITORS: list[Role] = [
    *(reader, cramped_reader, viewer, inline_reader, hoarder, publisher),
    *(puller, osi_caller, encoder_caller, preprocess_caller, uploader, player),
]


def _own_name() -> str:
    return f"{GUEST}{os.getpid()}"


def _ticks(load: Load, tally: Tally) -> Iterator[int]:
    """At the cameras' rate, until it is time to leave."""
    for number in count():
        tally.samples["sent"] += 1
        yield number
        if not tally.goes_on(after=1 / load.fps):
            return


def _check_answers(answers: int, tally: Tally) -> None:
    if answers != tally.samples["sent"]:
        raise Failure(f"{answers} answers to {tally.samples['sent']} samples")


def _dial(loop: Connection, service: str) -> grpc.Channel:
    return grpc.insecure_channel(f"127.0.0.1:{loop.services()[service].port}", MESSAGE_OPTIONS)


def _frames(request: Any, load: Load, tally: Tally, **settings: Any) -> Iterator[Any]:
    camera = load.sensors["cam0"]
    yield request(channel=camera.channel.to_proto(), **settings)
    for number in _ticks(load, tally):
        payload = camera.payload(number).tobytes()
        yield request(batch=SampleBatch(time_ns=[camera.time_ns(number)], payload=payload))
