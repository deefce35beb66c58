"""The replay service over gRPC: a replay is a job."""

from sensorloop_replay.job import ReplayJob
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs


async def install(host: Host) -> None:
    await offer_jobs(host, ReplayJob)
