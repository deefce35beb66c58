"""The packets of FFmpeg's video streams, where a channel can hold them as they are."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import av
from av.bitstream import BitStreamFilterContext

from sensorloop.channel import Channel
from sensorloop.encodings import STILLS, VIDEO
from sensorloop.media.color import FFMPEG_MATRICES, FFMPEG_RANGES

KEPT = {"h264": "h264", "hevc": "hevc", "mjpeg": "jpeg", "png": "png"}
"""Our encodings, by FFmpeg's names. Video must have no B-frames."""


def whole(stream: av.VideoStream, packets: Iterable[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
    """With start codes, and with the parameter sets in every keyframe."""
    codec = stream.codec_context
    if codec.name not in VIDEO or not codec.extradata:
        return iter(packets)
    # MP4 and Matroska keep the sets in a record of version 1, and RTSP as they are.
    how = f"{codec.name}_mp4toannexb" if codec.extradata[0] == 1 else "dump_extra"
    return chain.from_iterable(map(BitStreamFilterContext(how, stream).filter, packets))


def packet_channel(name: str, codec: av.VideoCodecContext, rate_hz: float) -> Channel:
    """For a codec in KEPT, or else for x264."""
    encoding = KEPT.get(codec.name, "h264")
    channel = Channel(name, encoding, width=codec.width, height=codec.height, rate_hz=rate_hz)
    return channel if encoding in STILLS else Channel.of(channel, **colors_of(codec))


def colors_of(source: av.VideoCodecContext | av.VideoFrame) -> dict[str, str]:
    """As fields of a channel."""
    matrix = "bt709" if source.colorspace == FFMPEG_MATRICES["bt709"] else "bt601"
    return {
        "color_matrix": "identity" if source.format and source.format.is_rgb else matrix,
        "color_range": "full" if source.color_range == FFMPEG_RANGES["full"] else "limited",
    }
