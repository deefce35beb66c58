"""H.264 and HEVC inside Foxglove's CompressedVideo, whose keyframes no flag marks."""

from dataclasses import replace
from typing import Any

from sensorloop.channel import Channel
from sensorloop.encodings import VIDEO
from sensorloop.errors import DecodeError, Error
from sensorloop.media.decode import Decoder, Native
from sensorloop.media.video import VideoTrack, is_keyframe
from sensorloop.messages.decoder import decoder_of
from sensorloop.messages.native import MISFITS


class MessageTrack(Decoder):
    """Follows one channel's messages, and hands their packets to a `VideoTrack`."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.messages = decoder_of(channel)
        self._track: VideoTrack | None = None
        self._sequence: int | None = None
        # How many more of the steps between sequence numbers have been 1 than anything else.
        self._density = 0

    def has_jumped(self, sequence: int) -> bool:
        """Whether the next sample's number shows a seek, which here begins at no keyframe."""
        last, self._sequence = self._sequence, sequence
        if last is None:
            return False
        dense, self._density = self._density >= 0, self._density + (sequence == last + 1 or -1)
        return dense and sequence != last + 1

    def follow(self, payload: memoryview, keyframe: bool, after_gap: bool) -> Decoder:
        try:
            return _Message(self.messages, self._packet(payload, after_gap))
        except (Error, *MISFITS) as error:
            self._track, name = None, self.channel.name
            return _Message(self.messages, f"{name}: {str(error).removeprefix(f'{name}: ')}")

    def _packet(self, payload: memoryview, after_gap: bool) -> Native:
        message = self.messages.message(payload)
        encoding = message.format.lower().replace("h265", "hevc")
        if encoding not in VIDEO:
            raise DecodeError(f"video of the format {message.format!r:.60} is not supported")
        if not self._track or self._track.channel.encoding != encoding:
            self._track = VideoTrack(replace(self.channel, encoding=encoding, schema=None))
        packet = memoryview(message.data).toreadonly()
        return Native(self._track.follow(packet, is_keyframe(encoding, packet), after_gap), packet)


class _Message(Decoder):
    __slots__ = ("_messages", "_packet")

    def __init__(self, messages: Decoder, packet: Native | str) -> None:
        """In place of a `packet`, why there is none."""
        super().__init__(messages.channel)
        self._messages, self._packet = messages, packet

    def native(self, payload: memoryview, time_ns: int) -> Native:
        if isinstance(self._packet, str):
            raise DecodeError(self._packet)
        return self._packet

    def message(self, payload: memoryview) -> Any:
        return self._messages.message(payload)

    def values(self, payload: memoryview) -> dict[str, Any]:
        return self._messages.values(payload)
