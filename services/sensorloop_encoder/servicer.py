"""EncoderService over gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator

from sensorloop.bus import wire
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError
from sensorloop.sample import Unpacker
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop.v1 import encoder_pb2_grpc as rpc
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_encoder import job
from sensorloop_encoder.sessions import open_session
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context
from sensorloop_runtime.transform import derived_flags


class EncoderServicer(rpc.EncoderServiceServicer):
    async def Encode(
        self, requests: AsyncIterator[pb.EncodeRequest], _: Context
    ) -> AsyncIterator[pb.EncodeResponse]:
        session, unpacker, counter = None, Unpacker(), 0
        async for request in requests:
            if session is None:
                if not request.HasField("channel"):
                    raise InvalidError("the first request has to set channel")
                camera = Channel.from_proto(request.channel)
                session = open_session(camera, request.settings)
                output = session.outputs[0].to_proto()
            data = memoryview(request.batch.payload)
            wire.complete(request.batch, camera, len(data), counter, time.time_ns())
            for frame in unpacker.samples(wire.to_batch(request.batch, camera, data)):
                [(packet, flags)] = await asyncio.to_thread(
                    session.process, frame, frame.missed > 0
                )
                batch = SampleBatch(
                    counter=counter,
                    time_ns=[frame.time_ns],
                    sequence=[frame.sequence],
                    publish_ns=[time.time_ns()],
                    exposure_ns=[frame.exposure_ns],
                    flags=[derived_flags(frame, flags)],
                    missed=[frame.missed],
                    size=[len(packet)],
                    payload=packet,
                )
                counter += 1
                yield pb.EncodeResponse(channel=output, batch=batch)


async def install(host: Host) -> None:
    host.offer(rpc.add_EncoderServiceServicer_to_server, EncoderServicer(), pb.DESCRIPTOR)
    await offer_jobs(host, job.start)
