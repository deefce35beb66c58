"""The replay service over gRPC: a replay is a job, and ReplayService steers it."""

import asyncio
import sys
from collections.abc import Callable
from typing import TypeVar

from prometheus_client import REGISTRY

from sensorloop.v1 import replay_pb2 as pb
from sensorloop.v1 import replay_pb2_grpc as rpc
from sensorloop_replay.job import Replays
from sensorloop_replay.metrics import ReplayMetrics
from sensorloop_replay.replay import Replay
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context

T = TypeVar("T")

# How long a trigger that is due can wait for another thread's Python. The default is 5 ms.
SWITCH_SECONDS = 0.0005


class ReplayServicer(rpc.ReplayServiceServicer):
    def __init__(self, replays: Replays) -> None:
        self._replays = replays

    async def ListReplays(
        self, request: pb.ListReplaysRequest, _: Context
    ) -> pb.ListReplaysResponse:
        jobs = self._replays.running().values()
        return pb.ListReplaysResponse(replays=[job.replay.status() for job in jobs])

    async def ControlReplay(
        self, request: pb.ControlReplayRequest, _: Context
    ) -> pb.ControlReplayResponse:
        if request == pb.ControlReplayRequest(name=request.name):
            return pb.ControlReplayResponse(status=self._replays.find(request.name).replay.status())
        status = await self._change(request.name, lambda replay: replay.control(request))
        return pb.ControlReplayResponse(status=status)

    async def AddFault(self, request: pb.AddFaultRequest, _: Context) -> pb.AddFaultResponse:
        fault = await self._change(request.name, lambda replay: replay.add_fault(request.fault))
        return pb.AddFaultResponse(fault=fault)

    async def RemoveFault(
        self, request: pb.RemoveFaultRequest, _: Context
    ) -> pb.RemoveFaultResponse:
        number = request.id if request.HasField("id") else None
        status = await self._change(request.name, lambda replay: replay.remove_fault(number))
        return pb.RemoveFaultResponse(status=status)

    async def GetReport(self, request: pb.GetReportRequest, _: Context) -> pb.GetReportResponse:
        report = await asyncio.to_thread(self._replays.report, request.name)
        return pb.GetReportResponse(report=report)

    async def _change(self, name: str, change: Callable[[Replay], T]) -> T:
        job = self._replays.find(name)
        result = await asyncio.to_thread(change, job.replay)
        await asyncio.to_thread(job.replay.checkpoint)
        await asyncio.to_thread(job.save)
        return result


async def install(host: Host) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    replays = Replays()
    REGISTRY.register(ReplayMetrics(replays))
    host.offer(rpc.add_ReplayServiceServicer_to_server, ReplayServicer(replays), pb.DESCRIPTOR)
    await offer_jobs(host, replays.start)
