"""`encode`: a video or a folder of pictures into a recording, without any service."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from sensorloop import Flag, Palette, Writer
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError
from sensorloop.formats.footage import Footage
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

T = TypeVar("T")


def encode(
    source: Path,
    out: Path,
    name: str,
    rate_hz: float | None,
    palette: Path | None,
    settings: dict[str, Any],
    force: bool,
    as_json: bool,
) -> None:
    if out.suffix.lower() != ".rec":
        raise InvalidError(f"{out}: encode writes a .rec file, which `export` can turn into others")
    refuse_to_overwrite(out, force)
    settings = {key: value for key, value in settings.items() if value not in (None, "")}
    if palette:
        settings["palette"] = Palette.load(palette).hex_colors()
    footage = Footage(source, rate_hz)
    frames = size = 0
    with (
        Encoder() as encoder,
        encoder.stream(footage.channel(name), settings, name) as stream,
        drafted(out.parent, force) as scratch,
        Writer(scratch / out.name) as writer,
        progress(source.name, footage.count) as advance,
    ):
        sender: Sender | None = None
        for time_ns, pixels in _read_ahead(iter(footage)):
            packet = stream.encode(pixels)
            if sender is None or sender.channel is not packet.channel:
                if sender:
                    sender.close()
                sender = writer.channel(packet.channel)
            flags = Flag.KEYFRAME if packet.keyframe else 0
            sender.send(packet.payload, time_ns, sequence=frames, flags=flags)
            frames, size = frames + 1, size + len(packet.payload)
            advance(1)
    backend = packet.backend
    if as_json:
        report = {"recording": str(out), "channel": name, "encoding": packet.channel.encoding}
        counts = {"frames": frames, "payload_bytes": size}
        print_json(report | counts | {"backend": backend.name, "reason": backend.reason})
    else:
        what = (
            f"{frames} frames of {encoding_text(packet.channel)}, {size_text(size / frames)} each"
        )
        print(printable(f"{out}: {what}, {backend_text(backend)}"))


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Reading a frame takes about as long as encoding one, so they overlap."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
