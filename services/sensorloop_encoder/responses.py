"""An encoded frame as the API's message."""

from sensorloop.sample import Flag, Sample
from sensorloop.v1.encoder_pb2 import EncodeResponse
from sensorloop_encoder.feed import Feed
from sensorloop_runtime.inline import fill_derived


def encoded(stream: Feed, frame: Sample, keyframe: bool) -> EncodeResponse:
    packet = stream.encode(frame, keyframe)
    response = EncodeResponse(channel=packet.channel.to_proto(), backend=packet.backend)
    fill_derived(response.batch, frame, packet.payload, Flag.KEYFRAME if packet.keyframe else 0)
    return response
