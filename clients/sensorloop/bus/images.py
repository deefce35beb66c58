"""Pulling the pictures of one instant from the encoder."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Self

import grpc

from sensorloop.bus import wire
from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint, not_running, rpc_errors
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, UnavailableError
from sensorloop.job import parse
from sensorloop.sample import Sample, Unpacker
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop.v1.channel_pb2 import Channel as ChannelMessage
from sensorloop.v1.encoder_pb2_grpc import EncoderServiceStub

# Beyond the wait for an instant: 64 large pictures in a slow codec.
ENCODING_SECONDS = 60.0


def encode_settings(settings: str | Mapping[str, Any], what: str) -> pb.EncodeSettings:
    """From a profile's name, or from their fields."""
    if not isinstance(settings, str | Mapping):
        raise InvalidError(f"{what} takes a profile or settings by name, not {settings!r:.60}")
    fields = {"profile": settings} if isinstance(settings, str) else settings
    return parse(fields, pb.EncodeSettings(), what)


class Images:
    """Gives each instant once, as samples by their source's name. For one thread."""

    def __init__(self, endpoint: Endpoint, requests: Mapping[str, str | Mapping[str, Any]]) -> None:
        self._endpoint = endpoint
        self._request = pb.GetImagesRequest(stream=secrets.token_hex(8))
        for name, settings in requests.items():
            self._request.images.add(channel=name, settings=encode_settings(settings, name))
        self._channel: grpc.Channel | None = None
        self._unpacker = Unpacker()
        self._described: dict[str, tuple[ChannelMessage, Channel]] = {}
        self.backends: dict[str, pb.Backend] = {}
        """What encoded each of the last pictures."""

    def get(self, timeout: float = CALL_SECONDS) -> dict[str, Sample]:
        """The newest instant that all channels have; `WaitError` if no new one comes in time."""
        self._channel = self._channel or self._endpoint.dial("encoder")
        self._request.timeout_s = max(timeout, 1e-6)
        try:
            with rpc_errors(not_running("encoder")):
                call = EncoderServiceStub(self._channel).GetImages
                response = call(self._request, timeout=timeout + ENCODING_SECONDS)
        except UnavailableError:
            # A service that is started again has another port.
            self.close()
            raise
        self._request.last_ns = response.time_ns
        self.backends = {image.channel.source: image.backend for image in response.images}
        return {image.channel.source: self._sample(image) for image in response.images}

    def close(self) -> None:
        if channel := self._channel:
            self._channel = None
            channel.close()

    def __iter__(self) -> Iterator[dict[str, Sample]]:
        while True:
            yield self.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sample(self, image: pb.EncodeResponse) -> Sample:
        known = self._described.get(image.channel.name)
        if known is None or known[0] != image.channel:
            known = image.channel, Channel.from_proto(image.channel)
            self._described[image.channel.name] = known
        batch = wire.to_batch(image.batch, known[1], memoryview(image.batch.payload))
        return next(self._unpacker.samples(batch))
