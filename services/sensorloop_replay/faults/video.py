"""Faults of inter-coded video, whose pictures depend on the ones before.

From the first picture that is altered, the stream is encoded anew. The recorded packets take over
again at their first keyframe that is not hit, so a subscriber can decode every picture.
"""

from abc import abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import FLAGS, MISSED, Batch
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.media.color import to_i420
from sensorloop.media.decode import Decoder
from sensorloop.media.video import VideoTrack
from sensorloop.media.video_encoder import SoftwareEncoder, coded_side, padded, tagged
from sensorloop.sample import Flag
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.camera import PICTURE_WORK_NS, Grain
from sensorloop_replay.faults.effect import Effect, Files, Strike

QP = 20
_KEYFRAME = int(Flag.KEYFRAME)

Picture = NDArray[Any]


class _Encoder:
    """Pictures to packets in the colours that the channel declares, repeatably."""

    def __init__(self, channel: Channel, first: Picture) -> None:
        self._codec, self._colors = channel.encoding, (channel.color_matrix, channel.color_range)
        height, width = self._size = tuple(map(coded_side, first.shape[:2]))
        alone = ["pools=none"] * (self._codec == "hevc")
        self._encoder = SoftwareEncoder(self._codec, width, height, [f"qp={QP}", *alone])

    def encode(self, picture: Picture, keyframe: bool) -> tuple[bytes, bool]:
        planes = to_i420(padded(picture, *self._size), *self._colors)
        packet, keyframe = self._encoder.encode(planes, keyframe)
        return tagged(packet, self._codec, *self._colors) if keyframe else packet, keyframe


class _VideoEffect(Effect):
    work_ns = PICTURE_WORK_NS
    _last_good: Decoder
    _encoder: _Encoder | None
    _shown: Picture | None
    """The last picture of our own stream. It stays while the recorded one cannot be decoded."""

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        if channel.palette or channel.color_matrix == "identity":
            raise InvalidError(
                f"{channel.name} holds exact pictures, which would not stay so if encoded again"
            )
        self.flush()

    @abstractmethod
    def picture(self, recorded: Decoder, key: int) -> Picture:
        """What to show for a sample that is hit. `DecodeError` leaves the sample as it is."""

    def apply(self, batch: Batch, strike: Strike) -> list[Batch]:
        payloads = {}
        for index, row in enumerate(batch.rows):
            keyframe, after_gap = bool(row[FLAGS] & _KEYFRAME), bool(row[MISSED])
            payload = batch.take(slice(index, index + 1)).payloads()
            recorded, hit = self._track.follow(payload, keyframe, after_gap), strike.hit[index]
            if keyframe or after_gap:
                self._shown = None
            with suppress(DecodeError):
                if hit:
                    self._shown = self.picture(recorded, strike.keys.item(index))
                elif self._shown is not None:
                    self._shown = _decoded(recorded)
            if not hit:
                self._last_good = recorded
            if self._shown is None:
                self._encoder = None
                continue
            self._encoder = self._encoder or _Encoder(self.channel, self._shown)
            payloads[index], keyframe = self._encoder.encode(self._shown, keyframe or after_gap)
            row[FLAGS] = row[FLAGS] & ~_KEYFRAME | keyframe
        return self.replaced(batch, payloads)

    @property
    def owes(self) -> bool:
        return self._shown is not None

    def flush(self) -> list[Batch]:
        self._track = self._last_good = VideoTrack(self.channel)
        self._shown = self._encoder = None
        return []


def _decoded(packet: Decoder) -> Picture:
    # A packet's decoder has its group, and needs no payload.
    return packet.array(memoryview(b""))


class Blackout(_VideoEffect):
    def picture(self, recorded: Decoder, key: int) -> Picture:
        channel = self.channel
        if not (channel.width and channel.height):
            return np.zeros_like(_decoded(recorded))
        colors = () if channel.pixel_format == "mono8" else (3,)
        return np.zeros((channel.height, channel.width, *colors), np.uint8)


class Noise(_VideoEffect):
    takes = ("sigma",)

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._grain = Grain(fault, np.dtype(np.uint8))

    def picture(self, recorded: Decoder, key: int) -> Picture:
        self._grain.add(pixels := _decoded(recorded), key)
        return pixels


class Freeze(_VideoEffect):
    _frozen: tuple[Decoder, Picture] | None = None

    def picture(self, recorded: Decoder, key: int) -> Picture:
        if not self._frozen or self._frozen[0] is not self._last_good:
            try:
                self._frozen = self._last_good, _decoded(self._last_good)
            except DecodeError:
                self._frozen = recorded, _decoded(recorded)
                self._last_good = recorded
        return self._frozen[1]
