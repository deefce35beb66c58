"""Videos. Packets are kept where a recording can hold them, and else the exact pictures."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, count
from typing import Any, TypeAlias

import av
from av.container import InputContainer

from sensorloop.errors import InvalidError
from sensorloop.formats.footage import DEFAULT_RATE_HZ, opened_video
from sensorloop.formats.importers.intake import Intake
from sensorloop.formats.importers.source import Source
from sensorloop.media.packets import KEPT, packet_channel, whole
from sensorloop.sample import Flag

KEYFRAME_INTERVAL = 30

Packet: TypeAlias = "av.Packet[Any]"


def read(source: Source, intake: Intake) -> None:
    with opened_video(source.path) as container:
        numbers = [stream.index for stream in container.streams.video if stream.codec_context]
    if not numbers:
        raise InvalidError(f"{source.path} holds no video in a known codec")
    for number in numbers:
        reordered = _is_reordered(source, number)
        with opened_video(source.path) as container:
            stream = container.streams[number]
            assert isinstance(stream, av.VideoStream)
            packets = _packets(container, stream, intake, count_others=number == numbers[0])
            if stream.codec_context.name in KEPT and not reordered:
                _store(source, intake, stream, stream.codec_context, whole(stream, packets))
            else:
                what = "B-frames" if reordered else stream.codec_context.name
                intake.note(f"a channel cannot hold {what}, so it is stored as lossless H.264")
                _store_exactly(source, intake, stream, packets)


def _is_reordered(source: Source, number: int) -> bool:
    """Whether pictures leave the decoder late, or in another order than they went in."""
    with opened_video(source.path) as container:
        stream = container.streams[number]
        if getattr(stream.codec_context, "has_b_frames", False):
            return True
        last = None
        try:
            for packet in container.demux(stream):
                if packet.pts is not None and last is not None and packet.pts < last:
                    return True
                last = packet.pts
        except av.FFmpegError:
            pass
    return False


def _packets(
    container: InputContainer, stream: av.VideoStream, intake: Intake, count_others: bool
) -> Iterator[Packet]:
    found = 0
    try:
        for packet in container.demux():
            if not packet.size:
                continue
            if packet.stream is stream and not packet.is_corrupt:
                found += 1
                intake.reached(packet.pos or 0)
                yield packet
            elif packet.stream and packet.stream.type != "video" and count_others:
                intake.skip(f"{packet.stream.type} packets")
    except av.FFmpegError as error:
        intake.note(f"it cannot be read to its end: {error.strerror}")
    intake.skip("frames that are listed, and missing or damaged", stream.frames - found)


def _store(
    source: Source,
    intake: Intake,
    stream: av.VideoStream,
    codec: av.VideoCodecContext,
    packets: Iterator[Packet],
) -> None:
    rate_hz = source.rate_hz or float(stream.guessed_rate or DEFAULT_RATE_HZ)
    inlet, start = None, None
    for number, packet in zip(count(), packets):
        time_ns = round(number * 10**9 / Fraction(rate_hz))
        if packet.pts is not None and stream.time_base and not source.rate_hz:
            start = packet.pts if start is None else start
            tick = Fraction(stream.time_base.numerator, stream.time_base.denominator)
            time_ns = round((packet.pts - start) * tick * 10**9)
        if not (inlet or packet.is_keyframe):
            intake.skip("frames before the first keyframe")
            continue
        inlet = inlet or intake.inlet(packet_channel(source.stem, codec, rate_hz))
        intake.add(inlet, time_ns, bytes(packet), Flag.KEYFRAME * packet.is_keyframe)


def _store_exactly(
    source: Source, intake: Intake, stream: av.VideoStream, packets: Iterator[Packet]
) -> None:
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    colours = decoder.format
    rgb = bool(colours and (colours.is_rgb or colours.has_palette))
    encoder = av.CodecContext.create("libx264rgb" if rgb else "libx264", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height = decoder.width, decoder.height
    takes = {known.name for known in encoder.codec.video_formats or ()}
    even = not (decoder.width % 2 or decoder.height % 2)
    fallback = "bgr24" if rgb else "yuv444p"
    encoder.pix_fmt = colours.name if colours and colours.name in takes and even else fallback
    encoder.time_base, encoder.gop_size = stream.time_base or Fraction(1, 30), KEYFRAME_INTERVAL
    if not rgb:
        encoder.colorspace, encoder.color_range = decoder.colorspace, decoder.color_range
    encoder.options = {"qp": "0", "preset": "ultrafast", "bf": "0"}
    encoder.thread_type = "AUTO"

    def frames() -> Iterator[av.VideoFrame | None]:
        for packet in chain(packets, [None]):
            try:
                decoded = decoder.decode(packet)
            except av.FFmpegError:
                intake.skip("frames that cannot be decoded")
                continue
            for frame in decoded:
                frame.pict_type = av.video.frame.PictureType.NONE
                frame.time_base = encoder.time_base
                yield frame
        yield None

    _store(source, intake, stream, encoder, chain.from_iterable(map(encoder.encode, frames())))
