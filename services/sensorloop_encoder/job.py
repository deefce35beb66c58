"""Encoding channels on the bus."""

from sensorloop.channel import Channel, as_patterns, checked_name
from sensorloop.encodings import BAYER, PIXEL_FORMATS
from sensorloop.errors import InvalidError
from sensorloop.messages.native import holds_pictures
from sensorloop.sample import Flag, Sample
from sensorloop_encoder.encoder import DEFAULT_SUFFIX, Encoder
from sensorloop_encoder.feed import Feed
from sensorloop_encoder.session import MISHAPS
from sensorloop_runtime.job_context import JobContext
from sensorloop_runtime.transform import Result, Transform


class CameraSession:
    def __init__(self, stream: Feed, context: JobContext) -> None:
        self._stream, self._context = stream, context
        self._reason = ""

    def process(self, sample: Sample, after_gap: bool) -> list[Result]:
        # Subscribers stop decoding at a gap, and a keyframe lets them go on at once.
        packet = self._stream.encode(sample, keyframe=after_gap)
        before, self._reason = self._reason, packet.backend.reason
        if self._reason != before and self._reason in MISHAPS:
            self._context.note(f"{sample.channel} went to software: {packet.backend.detail}")
        return [Result(packet.channel, packet.payload, Flag.KEYFRAME if packet.keyframe else 0)]

    def close(self) -> list[Result]:
        self._stream.close()
        return []


def start(encoder: Encoder, context: JobContext) -> Transform:
    job = context.job.encode
    if not job.channels:
        raise InvalidError("an encode job needs channels")
    plan, patterns = encoder.plan(job.settings), as_patterns(list(job.channels))
    suffix = checked_name(job.suffix or DEFAULT_SUFFIX)

    def open_session(camera: Channel) -> CameraSession:
        return CameraSession(Feed(encoder, camera, plan, f"{camera.name}/{suffix}"), context)

    def wanted(channel: Channel) -> bool:
        # A pattern may well match a camera's other channels too; a name is meant as it stands.
        if channel.encoding in BAYER and channel.name not in patterns:
            return plan.codec in ("", "zstd")
        plain = channel.encoding in PIXEL_FORMATS
        return plain or holds_pictures(channel) or channel.name in patterns

    return Transform(
        context,
        inputs=patterns,
        outputs=[f"{pattern}/{suffix}" for pattern in patterns],
        open_session=open_session,
        wanted=wanted,
    )
