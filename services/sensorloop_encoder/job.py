"""Encoding channels on the bus."""

from sensorloop.channel import as_patterns
from sensorloop.encodings import PIXEL_FORMATS
from sensorloop.errors import InvalidError
from sensorloop_encoder.sessions import encoding_of, open_session
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Transform


def start(context: JobContext) -> Transform:
    job = context.job.encode
    if not job.channels:
        raise InvalidError("an encode job needs channels")
    encoding = encoding_of(job.settings)
    patterns = as_patterns(list(job.channels))
    return Transform(
        context,
        inputs=patterns,
        outputs=[f"{pattern}/{encoding}" for pattern in patterns],
        open_session=lambda camera: open_session(camera, job.settings),
        # A pattern may well match a camera's other channels too; a name is meant as it stands.
        wanted=lambda channel: channel.encoding in PIXEL_FORMATS or channel.name in patterns,
    )
