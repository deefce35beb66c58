"""The files that a chain's outputs go to."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sensorloop import Writer
from sensorloop.errors import InvalidError, file_errors
from sensorloop.formats.mp4 import Packet, write_mp4
from sensorloop.media.encode import to_exr, to_jpeg, to_png
from sensorloop.sender import Sender
from sensorloop_cli.preprocess.sources import Product

Sink = Callable[[Path, Iterable[Product]], None]

# Hard to tell from the original.
JPEG_QUALITY, MP4_QP = 95, 18
_SUFFIXES = {"tensor": ".npy", "nv12": ".npy", "mono32f": ".exr"}
_EIGHT_BITS = ("bgr8", "mono8")
_HOLDS = {
    ".png": (*_EIGHT_BITS, "mono16"),
    ".jpg": _EIGHT_BITS,
    ".jpeg": _EIGHT_BITS,
    ".exr": ("mono32f",),
    ".npy": (*_EIGHT_BITS, "mono16", *_SUFFIXES),
    ".mp4": (*_EIGHT_BITS, "nv12"),
}


def sink_for(out: Path) -> tuple[Sink, bool]:
    """What writes `out`, and whether that is a folder."""
    with file_errors(out):
        suffix = "" if out.is_dir() else out.suffix.lower()
    sinks = dict.fromkeys(_HOLDS, _one_file) | {".rec": to_recording, ".mp4": _video, "": _folder}
    if suffix not in sinks:
        raise InvalidError(f"{out}: preprocess writes {', '.join(filter(None, sinks))} or a folder")
    return sinks[suffix], not suffix


def to_recording(path: Path, products: Iterable[Product], key: bytes | None = None) -> None:
    senders: dict[str, Sender] = {}
    with Writer(path, key=key) as writer:
        for channel, array, _, _, time_ns, stamp in products:
            sender = senders.get(channel.name)
            if sender is None or sender.channel != channel:
                if sender:
                    sender.close()
                sender = senders[channel.name] = writer.channel(channel)
            sender.send(array, time_ns, **stamp)


def _folder(path: Path, products: Iterable[Product]) -> None:
    """Compressing a picture takes several times as long as the chain, so all cores do it."""
    cores = len(os.sched_getaffinity(0))
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for product in products:
            output = "" if product.output == "picture" else f".{product.output}"
            suffix = _SUFFIXES.get(product.channel.encoding, ".png")
            pending.append(threads.submit(_save, path / f"{product.stem}{output}{suffix}", product))
            if len(pending) > 2 * cores:
                pending.popleft().result()
        for future in pending:
            future.result()


def _one_file(path: Path, products: Iterable[Product]) -> None:
    for number, product in enumerate(_of_one_channel(path, products)):
        if number:
            raise InvalidError(
                f"{path.name} holds one frame; write more to a folder or a .rec file"
            )
        _save(path, product)


def _video(path: Path, products: Iterable[Product]) -> None:
    from sensorloop_encoder import Encoder

    def packets(encoder: Encoder) -> Iterator[Packet]:
        stream = None
        for channel, array, _, _, time_ns, _ in _of_one_channel(path, products):
            if stream is None or stream.camera != channel:
                stream = encoder.stream(channel, {"qp": MP4_QP}, channel.name)
            packet = stream.encode(array)
            yield Packet(packet.channel, time_ns, packet.payload, packet.keyframe)

    with Encoder() as encoder:
        write_mp4(path, packets(encoder))


def _of_one_channel(path: Path, products: Iterable[Product]) -> Iterator[Product]:
    first = ""
    for product in products:
        name, encoding = product.channel.name, product.channel.encoding
        if name != (first := first or name):
            raise InvalidError(
                f"{path.name} cannot hold both {first} and {name}; write to a folder or a .rec file"
            )
        if encoding not in _HOLDS[path.suffix.lower()]:
            raise InvalidError(f"{path.name} cannot hold {name}, which is {encoding}")
        yield product


def _save(path: Path, product: Product) -> None:
    with file_errors(path), path.open("xb") as file:
        match path.suffix.lower():
            case ".npy":
                np.save(file, product.array)
            case ".png":
                file.write(to_png(product.array))
            case ".exr":
                file.write(to_exr(product.array))
            case _:
                file.write(to_jpeg(product.array, JPEG_QUALITY))
