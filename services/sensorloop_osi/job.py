"""Sensing a channel on the bus."""

from sensorloop.channel import Channel
from sensorloop_osi.rig import sensors_of
from sensorloop_osi.sessions import ChannelSession
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Transform


def start(context: JobContext) -> Transform:
    job = context.job.sense
    name = Channel(job.channel, "protobuf").name
    return Transform(
        context,
        inputs=[name],
        outputs=[f"{name}/{sensor.name}" for sensor in sensors_of(job.rig)],
        open_session=lambda truth: ChannelSession(job.rig, truth),
    )
