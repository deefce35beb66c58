"""RecorderService over gRPC. A recording from the bus is a job."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from prometheus_client import REGISTRY

from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1 import recorder_pb2_grpc as rpc
from sensorloop_recorder.catalog import Catalog
from sensorloop_recorder.job import RecordJob
from sensorloop_recorder.metrics import RecorderMetrics
from sensorloop_recorder.recorder import MAX_SESSIONS, Recorder
from sensorloop_recorder.tuning import tune
from sensorloop_recorder.upload import Upload
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context

IDLE_SECONDS = 0.05


class RecorderServicer(rpc.RecorderServiceServicer):
    def __init__(self, recorder: Recorder, catalog: Catalog) -> None:
        self._recorder, self._catalog = recorder, catalog

    async def Record(
        self, requests: AsyncIterator[pb.RecordRequest], _: Context
    ) -> AsyncIterator[pb.RecordResponse]:
        upload, requests = Upload(self._recorder), aiter(requests)
        # A thread of its own: when the call is cancelled, the close waits for the request in hand.
        thread = ThreadPoolExecutor(1, "record")
        reading = asyncio.ensure_future(anext(requests, None))
        try:
            while not upload.finished:
                await asyncio.wait([reading], timeout=IDLE_SECONDS)
                if not reading.done():
                    work = thread.submit(upload.idle)
                elif request := reading.result():
                    # The next one comes in while this one is written.
                    reading = asyncio.ensure_future(anext(requests, None))
                    work = thread.submit(upload.take, request)
                else:
                    return
                if response := await asyncio.wrap_future(work):
                    yield response
        finally:
            reading.cancel()
            closed = thread.submit(upload.close)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    async def ListRecordings(
        self, request: pb.ListRecordingsRequest, _: Context
    ) -> pb.ListRecordingsResponse:
        found = await asyncio.to_thread(self._catalog.find, request)
        return pb.ListRecordingsResponse(recordings=found)

    async def RebuildCatalog(
        self, request: pb.RebuildCatalogRequest, _: Context
    ) -> pb.RebuildCatalogResponse:
        return pb.RebuildCatalogResponse(recordings=await asyncio.to_thread(self._catalog.rebuild))

    async def DescribeRecording(
        self, request: pb.DescribeRecordingRequest, _: Context
    ) -> pb.DescribeRecordingResponse:
        info = await asyncio.to_thread(self._recorder.describe, request.name)
        return pb.DescribeRecordingResponse(recording=info)

    async def DownloadRecording(
        self, request: pb.DownloadRecordingRequest, _: Context
    ) -> AsyncIterator[pb.DownloadRecordingResponse]:
        chunks = self._recorder.library.chunks(request.name)
        while chunk := await asyncio.to_thread(next, chunks, None):
            yield chunk

    async def DeleteRecording(
        self, request: pb.DeleteRecordingRequest, _: Context
    ) -> pb.DeleteRecordingResponse:
        await asyncio.to_thread(self._recorder.delete, request.name)
        return pb.DeleteRecordingResponse()

    async def AnnotateRecording(
        self, request: pb.AnnotateRecordingRequest, _: Context
    ) -> pb.AnnotateRecordingResponse:
        name = await asyncio.to_thread(self._recorder.annotate, request.name, request.annotations)
        return pb.AnnotateRecordingResponse(name=name)

    async def FlushRecording(
        self, request: pb.FlushRecordingRequest, _: Context
    ) -> pb.FlushRecordingResponse:
        durable = await asyncio.to_thread(self._recorder.flush, request.name)
        return pb.FlushRecordingResponse(durable_samples=durable)

    async def GetRecorderStatus(
        self, request: pb.GetRecorderStatusRequest, _: Context
    ) -> pb.GetRecorderStatusResponse:
        return await asyncio.to_thread(self._recorder.status)


async def install(host: Host) -> None:
    config = host.settings.recorder
    tune(config)
    # Each stop holds a thread until its seal is made, and a mark must not queue behind those.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * MAX_SESSIONS, "call"))
    recorder = await asyncio.to_thread(Recorder, host.settings.data, config)
    catalog = Catalog(recorder, host.description.host, host.redis)
    for closing in catalog.close, recorder.close:
        host.resources.push_async_callback(asyncio.to_thread, closing)
    REGISTRY.register(RecorderMetrics(recorder.status))
    host.offer(
        rpc.add_RecorderServiceServicer_to_server,
        RecorderServicer(recorder, catalog),
        pb.DESCRIPTOR,
    )
    await offer_jobs(host, partial(RecordJob, recorder))
    recorder.begin_retention()
