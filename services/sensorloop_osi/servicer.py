"""OsiService over gRPC."""

import asyncio
from collections.abc import AsyncIterator

from sensorloop.v1 import osi_pb2 as pb
from sensorloop.v1 import osi_pb2_grpc as rpc
from sensorloop_osi import job
from sensorloop_osi.sessions import RigSession
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context


class OsiServicer(rpc.OsiServiceServicer):
    async def Sense(
        self, requests: AsyncIterator[pb.SenseRequest], _: Context
    ) -> AsyncIterator[pb.SenseResponse]:
        session = None
        async for request in requests:
            session = session or RigSession(request.rig)
            data = await asyncio.to_thread(session.sense, request.ground_truth)
            yield pb.SenseResponse(sensor_data=data)


async def install(host: Host) -> None:
    host.offer(rpc.add_OsiServiceServicer_to_server, OsiServicer(), pb.DESCRIPTOR)
    await offer_jobs(host, job.start)
