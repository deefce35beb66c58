"""H.264 and HEVC packets into an MP4 file, as they are."""

from collections.abc import Iterable
from fractions import Fraction
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, StorageError, file_errors

TICKS_A_SECOND = 90_000
# MP4 stores a frame's duration in 31 bits, and nobody wants to watch a jump of the clock.
MAX_STEP_TICKS = 3600 * TICKS_A_SECOND


class Packet(NamedTuple):
    channel: Channel
    time_ns: int
    payload: bytes
    keyframe: bool


def write_mp4(path: Path, packets: Iterable[Packet]) -> int:
    """Starts at the first packet, a keyframe, and keeps the times between. Returns the count."""
    packets = iter(packets)
    if not (first := next(packets, None)):
        return 0
    channel, count = first.channel, 0
    step = round(TICKS_A_SECOND / (channel.rate_hz or 30))
    try:
        with file_errors(path), path.open("wb") as file, av.open(file, "w", format="mp4") as out:
            # Reading the keyframe gives the stream's size, profile and colour tags.
            with av.open(BytesIO(first.payload), "r", format=channel.encoding) as sample:
                stream = out.add_stream_from_template(sample.streams.video[0], opaque=True)
            stream.time_base = time_base = Fraction(1, TICKS_A_SECOND)
            ticks, before = -step, None
            for packet in chain([first], packets):
                if _shape(packet.channel) != _shape(channel):
                    raise InvalidError(
                        f"{channel.name} changes its codec or size; export it as pictures"
                    )
                now = round(packet.time_ns * TICKS_A_SECOND, -9) // 10**9
                if before is not None and 0 < now - before <= MAX_STEP_TICKS:
                    step = now - before
                ticks, before = ticks + step, now
                muxed = av.Packet(packet.payload)
                muxed.stream, muxed.time_base, muxed.is_keyframe = (
                    stream,
                    time_base,
                    packet.keyframe,
                )
                muxed.pts, muxed.dts, muxed.duration = ticks, ticks, step
                out.mux(muxed)
                count += 1
    except av.FFmpegError as error:
        raise StorageError(f"{channel.name} cannot be written as MP4: {error.strerror}") from None
    return count


def _shape(channel: Channel) -> tuple[str, int, int, str]:
    return channel.encoding, channel.width, channel.height, channel.color_matrix
