"""EncoderService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
from prometheus_client import REGISTRY

from sensorloop import aio
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop.v1 import encoder_pb2_grpc as rpc
from sensorloop_encoder import job
from sensorloop_encoder.encoder import Encoder
from sensorloop_encoder.feed import Feed
from sensorloop_encoder.images import Images
from sensorloop_encoder.metrics import EncoderMetrics
from sensorloop_encoder.responses import encoded
from sensorloop_runtime.host import Host
from sensorloop_runtime.inline import declared_channel, inline_samples
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context


class EncoderServicer(rpc.EncoderServiceServicer):
    def __init__(self, encoder: Encoder, images: Images) -> None:
        self._encoder, self._images = encoder, images

    async def Encode(
        self, requests: AsyncIterator[pb.EncodeRequest], _: Context
    ) -> AsyncIterator[pb.EncodeResponse]:
        requests = aiter(requests)
        if not (request := await anext(requests, None)):
            return
        camera = declared_channel(request)
        stream = Feed(self._encoder, camera, self._encoder.plan(request.settings))
        # A thread of its own: when the call is cancelled, the close waits for the frame in hand.
        thread = ThreadPoolExecutor(1, "encode")
        try:
            async for frame in inline_samples(camera, request, requests):
                yield await asyncio.wrap_future(
                    thread.submit(encoded, stream, frame, frame.missed > 0)
                )
        finally:
            closed = thread.submit(stream.close)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    async def GetImages(self, request: pb.GetImagesRequest, _: Context) -> pb.GetImagesResponse:
        return await self._images.get(request)

    async def GetEncoderStatus(
        self, request: pb.GetEncoderStatusRequest, _: Context
    ) -> pb.GetEncoderStatusResponse:
        return self._encoder.status()


async def install(host: Host) -> None:
    # Each camera has its own thread, and OpenCV's would only spin beside them.
    cv2.setNumThreads(1)
    config = host.settings.encoder
    encoder = await asyncio.to_thread(Encoder, config)
    host.resources.push_async_callback(asyncio.to_thread, encoder.close)
    loop = await host.resources.enter_async_context(
        aio.connect(host.settings.address, name="encoder", access=host.settings.access)
    )
    images = Images(encoder, loop, config.idle_seconds)
    host.resources.push_async_callback(images.close)
    REGISTRY.register(EncoderMetrics(encoder))
    host.offer(
        rpc.add_EncoderServiceServicer_to_server, EncoderServicer(encoder, images), pb.DESCRIPTOR
    )
    await offer_jobs(host, partial(job.start, encoder))
