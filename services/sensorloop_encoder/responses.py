"""An encoded frame as the API's message."""

import time

from sensorloop.sample import Flag, Sample
from sensorloop.v1.encoder_pb2 import EncodeResponse
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_encoder.feed import Feed
from sensorloop_runtime.transform import derived_flags


def encoded(stream: Feed, frame: Sample, keyframe: bool) -> EncodeResponse:
    packet = stream.encode(frame, keyframe)
    batch = SampleBatch(
        time_ns=[frame.time_ns],
        sequence=[frame.sequence],
        publish_ns=[time.time_ns()],
        exposure_ns=[frame.exposure_ns],
        flags=[derived_flags(frame, Flag.KEYFRAME if packet.keyframe else 0)],
        missed=[frame.missed],
        size=[len(packet.payload)],
        payload=packet.payload,
    )
    return EncodeResponse(channel=packet.channel.to_proto(), batch=batch, backend=packet.backend)
