"""OsiService over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.formats.osi_messages import MessageType
from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1 import osi_pb2_grpc as rpc
from sensorloop_osi import job
from sensorloop_osi.metrics import counted
from sensorloop_osi.plugin import Finder, models_in
from sensorloop_osi.session import Measurement, Session
from sensorloop_osi.warm_up import warm_up
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context

# A stream's response ends once it is past this, well below the 4 MiB that clients take by default.
RESPONSE_BYTES = 1 << 20


class OsiServicer(rpc.OsiServiceServicer):
    def __init__(self, models: Finder) -> None:
        self._models = models

    async def SenseFrame(self, request: pb.SenseFrameRequest, _: Context) -> pb.SenseFrameResponse:
        def work() -> pb.SenseFrameResponse:
            session = Session(request.rig, request.views, self._models)
            measurements = session.snapshot(*_content(request.frame))
            return pb.SenseFrameResponse(measurements=_messages(measurements))

        return await asyncio.to_thread(work)

    async def SenseBatch(self, request: pb.SenseBatchRequest, _: Context) -> pb.SenseBatchResponse:
        def measure() -> Iterator[Measurement]:
            session = Session(request.rig, request.views, self._models)
            yield from _sense(session, request.frames, 0)
            yield from session.finish()

        return pb.SenseBatchResponse(measurements=await asyncio.to_thread(_messages, measure()))

    async def Sense(
        self, requests: AsyncIterator[pb.SenseRequest], _: Context
    ) -> AsyncIterator[pb.SenseResponse]:
        session, count = None, 0
        async for request in requests:
            if not session:
                session = await asyncio.to_thread(Session, request.rig, request.views, self._models)
            measurements = _sense(session, request.frames, count)
            more = True
            while more:
                part, more, error = await asyncio.to_thread(_some, measurements)
                if part.measurements or not error:
                    yield part
                if error:
                    raise error
            count += len(request.frames)
        held = iter(session.finish() if session else ())
        while (part := _some(held)[0]).measurements:
            yield part


def _content(frame: pb.Frame) -> tuple[bytes, MessageType]:
    if not (field := frame.WhichOneof("message")):
        raise InvalidError("a frame needs a ground_truth or a sensor_view")
    return getattr(frame, field), GroundTruth if field == "ground_truth" else SensorView


def _sense(session: Session, frames: Iterable[pb.Frame], before: int) -> Iterator[Measurement]:
    for number, frame in enumerate(frames, before + 1):
        try:
            yield from session.sense(*_content(frame))
        except Error as error:
            raise type(error)(f"frame {number}: {error}") from None


def _some(measurements: Iterator[Measurement]) -> tuple[pb.SenseResponse, bool, Error | None]:
    """The next response, whether more may follow, and the error that came after its content."""
    response, size = pb.SenseResponse(), 0
    try:
        for sensor, _, data, view, *_ in map(counted, measurements):
            response.measurements.add(sensor=sensor, sensor_data=data, sensor_view=view)
            if (size := size + len(data) + len(view)) > RESPONSE_BYTES:
                return response, True, None
    except Error as error:
        return response, False, error
    return response, False, None


def _messages(measurements: Iterable[Measurement]) -> list[pb.Measurement]:
    messages, size = [], 0
    for sensor, _, data, view, *_ in map(counted, measurements):
        if (size := size + len(data) + len(view)) > MAX_PAYLOAD_BYTES:
            raise LimitError(
                f"the results are over {MAX_PAYLOAD_BYTES} bytes, the limit of a response; "
                "use the stream, or send fewer frames"
            )
        messages.append(pb.Measurement(sensor=sensor, sensor_data=data, sensor_view=view))
    return messages


async def install(host: Host) -> None:
    await asyncio.to_thread(warm_up)
    models = models_in(host.settings.data / "models")
    host.offer(rpc.add_OsiServiceServicer_to_server, OsiServicer(models), pb.DESCRIPTOR)
    await offer_jobs(host, partial(job.start, models))
