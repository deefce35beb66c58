"""Preprocessing channels on the bus."""

from importlib import import_module
from typing import TYPE_CHECKING

from sensorloop.channel import Channel, as_patterns, checked_name
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.payload import as_bytes
from sensorloop.sample import Sample
from sensorloop_preprocess.plan import Finder, Plan
from sensorloop_preprocess.preprocessor import DEFAULT_SUFFIX, Preprocessor, has_pictures
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Result, Transform

if TYPE_CHECKING:
    from sensorloop_preprocess.stream import Stream


class CameraSession:
    def __init__(self, stream: "Stream") -> None:
        self._stream = stream

    def process(self, sample: Sample, after_gap: bool) -> list[Result]:
        try:
            made = self._stream.feed(sample, after_gap)
        except DecodeError as error:
            # That costs this frame, and not the job.
            raise InvalidError(str(error)) from None
        if not made:
            return []
        source, channels = made.source, self._stream.channels
        return [
            Result(channels[name], as_bytes(channels[name], array), source=source)
            for name, array in made.arrays.items()
        ]

    def close(self) -> list[Result]:
        return []


def start(preprocessor: Preprocessor, find: Finder, context: JobContext) -> Transform:
    job = context.job.preprocess
    if not job.channels:
        raise InvalidError("a preprocess job needs channels")
    plan, patterns = Plan.of(job.chain, find), as_patterns(list(job.channels))
    suffix = checked_name(job.suffix or DEFAULT_SUFFIX)
    # Now, and not when a publisher is waiting.
    import_module("sensorloop_preprocess.kernels.cpu")

    def open_session(_: Channel) -> CameraSession:
        return CameraSession(preprocessor.stream(plan, suffix=suffix, to_host=True))

    return Transform(
        context,
        inputs=patterns,
        outputs=[f"{pattern}/{suffix}{more}" for pattern in patterns for more in ("", "/*")],
        open_session=open_session,
        # A pattern may well match a camera's other channels too; a name is meant as it stands.
        wanted=lambda channel: has_pictures(channel) or channel.name in patterns,
    )
