"""The recorder over gRPC: a recording is a job."""

from sensorloop_recorder.job import RecordJob
from sensorloop_runtime.host import Host
from sensorloop_runtime.job_servicer import offer_jobs


async def install(host: Host) -> None:
    await offer_jobs(host, RecordJob)
