"""Faults of inter-coded video, whose pictures depend on the ones before.

From the first picture that is altered, the stream is encoded anew. The recorded packets take over
again at their first keyframe that is not hit, so a subscriber can decode every picture.
"""

from abc import abstractmethod
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np
from av.video.frame import PictureType
from numpy.typing import NDArray

from sensorloop.batch import FLAGS, MISSED, Batch
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, InvalidError
from sensorloop.media.decode import Decoder
from sensorloop.media.video import VideoTrack
from sensorloop.sample import Flag
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.camera import NO_COLOR, PICTURE_WORK_NS, Grain
from sensorloop_replay.faults.effect import Effect, Files, Strike

QP = 20
LEAST_SIDE = 16
_KEYFRAME = int(Flag.KEYFRAME)

Picture = NDArray[Any]


class _Encoder:
    """One packet for each picture. It has one thread, so that its output is repeatable."""

    def __init__(self, encoding: str, height: int, width: int) -> None:
        library = "x264" if encoding == "h264" else "x265"
        codec = self._codec = av.Codec(f"lib{library}", "w").create("video")
        codec.height, codec.width = (max(side + side % 2, LEAST_SIDE) for side in (height, width))
        codec.pix_fmt, codec.time_base, codec.thread_count = "yuv420p", Fraction(1, 30), 1
        own = ":log-level=none:repeat-headers=1:open-gop=0:info=0:pools=none" * (library == "x265")
        codec.options = {
            "preset": "ultrafast",
            "tune": "zerolatency",
            "forced-idr": "1",
            f"{library}-params": f"qp={QP}:scenecut=0{own}",
        }
        self._frames = 0

    def encode(self, picture: Picture, keyframe: bool) -> av.Packet[Any]:
        height, width = self._codec.height, self._codec.width
        below, right = height - picture.shape[0], width - picture.shape[1]
        padded = cv2.copyMakeBorder(picture, 0, below, 0, right, cv2.BORDER_REPLICATE)
        if padded.ndim == 2:
            planes = np.vstack([padded, np.full((height // 2, width), NO_COLOR, np.uint8)])
        else:
            planes = cv2.cvtColor(padded, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts, frame.pict_type = self._frames, PictureType.I if keyframe else PictureType.NONE
        self._frames += 1
        (packet,) = self._codec.encode(frame)
        return packet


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
            self._encoder = self._encoder or _Encoder(self.channel.encoding, *self._shown.shape[:2])
            packet = self._encoder.encode(self._shown, keyframe or after_gap)
            row[FLAGS] = row[FLAGS] & ~_KEYFRAME | packet.is_keyframe
            payloads[index] = bytes(packet)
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
