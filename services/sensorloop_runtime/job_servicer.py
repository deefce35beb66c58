"""JobService, the same on every service that has jobs."""

import asyncio
from collections.abc import Callable

from prometheus_client import REGISTRY

from sensorloop.v1 import job_pb2 as pb
from sensorloop.v1 import job_pb2_grpc as rpc
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_context import JobContext, Work
from sensorloop_runtime.jobs import JobRunner
from sensorloop_runtime.status import Context


class JobServicer(rpc.JobServiceServicer):
    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner

    async def CreateJob(self, request: pb.CreateJobRequest, _: Context) -> pb.CreateJobResponse:
        return pb.CreateJobResponse(
            status=await asyncio.to_thread(self._runner.create, request.job)
        )

    async def ListJobs(self, request: pb.ListJobsRequest, _: Context) -> pb.ListJobsResponse:
        return pb.ListJobsResponse(jobs=self._runner.statuses())

    async def StopJob(self, request: pb.StopJobRequest, _: Context) -> pb.StopJobResponse:
        return pb.StopJobResponse(status=await asyncio.to_thread(self._runner.stop, request.name))


async def offer_jobs(host: Host, start: Callable[[JobContext], Work]) -> None:
    """Offers JobService with `start` as the work, and resumes the jobs from before."""
    runner = JobRunner(host.name, host.settings, start)
    host.resources.push_async_callback(asyncio.to_thread, runner.drain)
    await asyncio.to_thread(runner.resume, host.redis)
    REGISTRY.register(runner)
    host.offer(rpc.add_JobServiceServicer_to_server, JobServicer(runner), pb.DESCRIPTOR)
