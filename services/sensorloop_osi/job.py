"""Sensing a channel on the bus."""

from sensorloop.channel import checked_name
from sensorloop_osi.rig import sensors_of
from sensorloop_osi.sessions import ChannelSession
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Transform


def start(context: JobContext) -> Transform:
    job = context.job.sense
    name = checked_name(job.channel)
    return Transform(
        context,
        inputs=[name],
        outputs=[f"{name}/{sensor.name}" for sensor in sensors_of(job.rig)],
        open_session=lambda truth: ChannelSession(job.rig, truth),
    )
