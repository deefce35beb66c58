"""Videos. Packets are kept where a recording can hold them, and else the exact pictures."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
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

# With 8 bits, and with more.
_PNG_FORMATS = {
    "grey": ("gray", "gray16be"),
    "colour": ("rgb24", "rgb48be"),
    "alpha": ("rgba", "rgba64be"),
}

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
                encoder = _exact_encoder(stream)
                how = "PNG" if encoder.name == "png" else "lossless H.264"
                intake.note(f"a channel cannot hold {what}, so it is stored as {how}")
                exact = map(encoder.encode, chain(_frames(stream, packets, intake), [None]))
                _store(source, intake, stream, encoder, chain.from_iterable(exact))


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
    for number, packet in enumerate(packets):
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


def _exact_encoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Lossless H.264, or PNG for what that would spoil: grey, alpha, and more bits than it has."""
    decoder = stream.codec_context
    colours = decoder.format or av.VideoFormat("yuv420p")
    rgb = colours.is_rgb or colours.has_palette
    deep = max(part.bits for part in colours.components) > 8
    alpha = any(part.is_alpha for part in colours.components)
    grey = len(colours.components) == 1 and not rgb
    even = not (decoder.width % 2 or decoder.height % 2)
    name = "libx264rgb" if rgb else "libx264"
    fits = even and colours.name in {each.name for each in av.Codec(name, "w").video_formats or ()}
    still = grey or alpha or (deep and not fits)
    encoder = av.CodecContext.create("png" if still else name, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height = decoder.width, decoder.height
    encoder.time_base, encoder.thread_type = stream.time_base or Fraction(1, 30), "AUTO"
    if still:
        encoder.pix_fmt = _PNG_FORMATS["grey" if grey else "alpha" if alpha else "colour"][deep]
        return encoder
    encoder.pix_fmt = colours.name if fits else "bgr24" if rgb else "yuv444p"
    if not rgb:
        encoder.colorspace, encoder.color_range = decoder.colorspace, decoder.color_range
    encoder.gop_size = KEYFRAME_INTERVAL
    encoder.options = {"qp": "0", "preset": "ultrafast", "bf": "0"}
    return encoder


def _frames(
    stream: av.VideoStream, packets: Iterator[Packet], intake: Intake
) -> Iterator[av.VideoFrame]:
    """With rising times, which a bare stream lacks and AVI has only in the order of decoding."""
    decoder, tick = stream.codec_context, stream.time_base or Fraction(1, 30)
    decoder.thread_type = "AUTO"
    step = max(1, round(1 / float(tick) / float(stream.guessed_rate or DEFAULT_RATE_HZ)))
    is_avi, size, last = stream.container.format.name == "avi", None, None
    for packet in chain(packets, [None]):
        try:
            decoded = decoder.decode(packet)
        except av.FFmpegError:
            intake.skip("frames that cannot be decoded")
            continue
        for frame in decoded:
            if (size := size or (frame.width, frame.height)) != (frame.width, frame.height):
                intake.note("its size changes, and is scaled to that of its start")
            pts = frame.dts if is_avi else frame.pts
            if last is not None and (pts is None or pts <= last):
                pts = last + step
            frame.pts = last = pts or 0
            frame.pict_type, frame.time_base = av.video.frame.PictureType.NONE, tick
            yield frame
