"""Streaming frames through the OSI service."""

import queue
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sensorloop.bus.endpoint import Endpoint
from sensorloop.errors import InvalidError
from sensorloop.job import parse
from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1.osi_pb2_grpc import OsiServiceStub

# A request takes the frames that are waiting, up to these. A lone frame goes at once.
REQUEST_FRAMES, REQUEST_BYTES = 32, 1 << 20

_FIELDS = {"osi3.GroundTruth": "ground_truth", "osi3.SensorView": "sensor_view"}
_CHECK_SECONDS = 0.1


def sense(
    endpoint: Endpoint, frames: Iterable[Any], rig: Mapping[str, Any], views: bool
) -> Iterator[pb.Measurement]:
    """`frames` is read on a thread of its own, so it may wait for an earlier frame's results."""
    request = pb.SenseRequest(rig=parse(rig, pb.Rig(), "the rig"), views=views)
    waiting: queue.Queue[pb.Frame | None] = queue.Queue(REQUEST_FRAMES)
    ended, failures = threading.Event(), []

    def offer(frame: pb.Frame | None) -> None:
        while not ended.is_set():
            with suppress(queue.Full):
                waiting.put(frame, timeout=_CHECK_SECONDS)
                return

    def read() -> None:
        try:
            for frame in frames:
                offer(_frame(frame))
                if ended.is_set():
                    return
        except Exception as error:
            failures.append(error)
        offer(None)

    def requests() -> Iterator[pb.SenseRequest]:
        yield request
        while not ended.is_set():
            with suppress(queue.Empty):
                taken, size = [waiting.get(timeout=_CHECK_SECONDS)], 0
                while taken[-1] is not None and len(taken) < REQUEST_FRAMES and not waiting.empty():
                    if (size := size + taken[-1].ByteSize()) > REQUEST_BYTES:
                        break
                    taken.append(waiting.get())
                yield pb.SenseRequest(frames=[frame for frame in taken if frame is not None])
                if taken[-1] is None:
                    return

    with endpoint.service("osi") as channel:
        threading.Thread(target=read, name="frames", daemon=True).start()
        try:
            for response in OsiServiceStub(channel).Sense(requests()):
                yield from response.measurements
        finally:
            ended.set()
    if failures:
        raise failures[0]


def _frame(frame: Any) -> pb.Frame:
    if isinstance(frame, bytes | bytearray | memoryview):
        return pb.Frame(ground_truth=bytes(frame))
    name = frame.DESCRIPTOR.full_name if hasattr(frame, "DESCRIPTOR") else type(frame).__name__
    if name not in _FIELDS:
        raise InvalidError(f"a frame is bytes, an {' or an '.join(_FIELDS)}, not {name}")
    return pb.Frame(**{_FIELDS[name]: frame.SerializeToString()})
