"""`encode`: a video, a folder of pictures or a recording's cameras, without any service."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from sensorloop import Channel, Flag, Palette, Recording, Writer
from sensorloop.batch import FLAGS, Batch, place_payloads
from sensorloop.channel import as_patterns, matches
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.encodings import BAYER, PIXEL_FORMATS
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.formats.folders import is_recording
from sensorloop.formats.footage import Footage
from sensorloop.messages.native import holds_pictures
from sensorloop.rec.edit import rewrite
from sensorloop.sample import Sample, Unpacker
from sensorloop.sender import Sender
from sensorloop_cli.output import (
    backend_text,
    encoding_text,
    print_json,
    printable,
    progress,
    size_text,
)
from sensorloop_encoder import Encoder
from sensorloop_encoder.feed import Feed
from sensorloop_encoder.session import Packet
from sensorloop_preprocess.plan import names_labels

T = TypeVar("T")


class Encoded:
    """What has been made, by channel."""

    def __init__(self) -> None:
        self.frames: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()
        self.last: dict[str, Packet] = {}

    def add(self, packet: Packet) -> Packet:
        name = packet.channel.name
        self.frames[name] += 1
        self.sizes[name] += len(packet.payload)
        self.last[name] = packet
        return packet


def encode(
    source: Path,
    out: Path,
    channels: Sequence[str],
    rate_hz: float | None,
    palette: Path | None,
    settings: dict[str, Any],
    force: bool,
) -> Encoded:
    """`channels` are patterns for a recording, and for anything else its one name."""
    if out.suffix.lower() != ".rec":
        raise InvalidError(f"{out}: encode writes a .rec file, which `export` can turn into others")
    refuse_to_overwrite(out, force)
    settings = {key: value for key, value in settings.items() if value not in (None, "")}
    if palette:
        settings["palette"] = Palette.load(palette).hex_colors()
    with Encoder() as encoder, drafted(out.parent, force) as scratch:
        if is_recording(source):
            if rate_hz is not None:
                raise InvalidError(f"{source} is a recording, whose frames keep their times")
            with Recording(source) as recording:
                return _recording(recording, scratch / out.name, channels, encoder, settings)
        name, *more = channels or ["camera"]
        if more:
            raise InvalidError(f"{source} gives one channel, and so takes one name")
        with progress(source.name, (footage := Footage(source, rate_hz)).count) as advance:
            feed = encoder.stream(footage.channel(name), settings, name).encode
            return _footage(footage, scratch / out.name, feed, advance)


def show(out: Path, encoded: Encoded, as_json: bool) -> None:
    reports = []
    for name, (channel, _, _, backend) in encoded.last.items():
        frames, size = encoded.frames[name], encoded.sizes[name]
        reports.append(
            {"channel": name, "encoding": channel.encoding, "frames": frames, "payload_bytes": size}
            | {"backend": backend.name, "reason": backend.reason}
        )
        if not as_json:
            where = f"{out}, {name}" if len(encoded.last) > 1 else out
            what = f"{frames} frames of {encoding_text(channel)}, {size_text(size / frames)} each"
            print(printable(f"{where}: {what}, {backend_text(backend)}"))
    if as_json:
        totals = {"frames": encoded.frames.total(), "payload_bytes": encoded.sizes.total()}
        print_json({"recording": str(out), **totals, "channels": reports})


def _footage(
    footage: Footage, out: Path, feed: Callable[[Any], Packet], advance: Callable[[float], None]
) -> Encoded:
    encoded = Encoded()
    with Writer(out) as writer:
        sender: Sender | None = None
        for number, (time_ns, pixels) in enumerate(_read_ahead(iter(footage))):
            packet = encoded.add(feed(pixels))
            if sender is None or sender.channel is not packet.channel:
                if sender:
                    sender.close()
                sender = writer.channel(packet.channel)
            flags = Flag.KEYFRAME if packet.keyframe else 0
            sender.send(packet.payload, time_ns, sequence=number, flags=flags)
            advance(1)
    return encoded


def _recording(
    recording: Recording,
    out: Path,
    patterns: Sequence[str],
    encoder: Encoder,
    settings: dict[str, Any],
) -> Encoded:
    """Cameras keep their names, and all else is copied."""
    counts = {
        total.channel.name: total.count
        for total in recording.summary()
        if total.count and _is_plain(total.channel)
        if matches(total.channel.name, as_patterns(patterns))
    }
    for pattern in as_patterns(patterns):
        if not any(matches(name, [pattern]) for name in counts):
            raise NotFoundError(f"{recording.path} has no plain pictures in {pattern}")
    encoded, unpacker = Encoded(), Unpacker()
    feeds: dict[str, Feed] = {}
    times_ns: dict[str, int] = {}

    def packet_of(sample: Sample) -> Packet:
        name = sample.channel
        if name not in feeds or feeds[name].channel is not sample.info:
            if name in feeds:
                feeds[name].close()
            plan = encoder.plan(_settings_for(sample, settings))
            feeds[name] = Feed(encoder, sample.info, plan, name)
        # Readers sort by time, and stop decoding at a gap.
        broken = bool(sample.missed) or sample.time_ns < times_ns.get(name, sample.time_ns)
        times_ns[name] = sample.time_ns
        return encoded.add(feeds[name].encode(sample, keyframe=broken))

    def change(batch: Batch) -> Iterator[Batch]:
        if batch.channel.name not in counts or not _is_plain(batch.channel):
            yield batch
            return
        for row, packet in enumerate(map(packet_of, unpacker.samples(batch))):
            rows = batch.rows[row : row + 1].copy()
            rows[:, FLAGS] = rows[:, FLAGS] & ~int(Flag.KEYFRAME) | Flag.KEYFRAME * packet.keyframe
            yield Batch(packet.channel, rows, place_payloads(rows, [packet.payload]))
            advance(1)

    with progress(recording.path.name, sum(counts.values())) as advance:
        rewrite(recording, out, change, "encode")
    return encoded


def _is_plain(channel: Channel) -> bool:
    is_compressed = channel.schema and "Compressed" in channel.schema.name
    return channel.encoding in PIXEL_FORMATS or (holds_pictures(channel) and not is_compressed)


def _settings_for(sample: Sample, settings: dict[str, Any]) -> dict[str, Any]:
    """Unless a profile is named, whatever is no scene stays exact."""
    picture = sample.native().info
    if "profile" in settings:
        return settings
    if picture.encoding in ("mono16", "mono32f", *BAYER):
        return {"profile": "depth"}
    return {"profile": "labels"} if picture.palette or names_labels(picture.name) else settings


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Reading a frame takes about as long as encoding one, so they overlap."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
