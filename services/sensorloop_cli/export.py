"""`export`: a camera channel as an MP4 file, or as pictures."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sensorloop import Channel, Flag, Recording, Sample
from sensorloop.channel import matches
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.encodings import PICTURES, VIDEO
from sensorloop.errors import DecodeError, InvalidError, NotFoundError, file_errors
from sensorloop.formats.footage import channel_for
from sensorloop.formats.mp4 import Packet, write_mp4
from sensorloop.media.encode import to_exr, to_png
from sensorloop.rec.recording import ChannelSummary
from sensorloop_cli.output import print_json, printable, progress
from sensorloop_encoder import Encoder

# Where pictures have to be encoded for an MP4: hard to tell from the original.
MP4_QP = 18


def export(rec: Path, out: Path, pattern: str, force: bool, as_json: bool) -> None:
    suffix = "" if out.is_dir() else out.suffix.lower()
    if suffix not in (".mp4", ".png", ""):
        raise InvalidError(f"{out}: export writes an .mp4 file, or .png files or a folder of them")
    if suffix == ".mp4":
        refuse_to_overwrite(out, force)
    with Recording(rec) as recording:
        camera = _camera(recording, pattern)
        name = camera.channel.name
        with (
            drafted(out.parent if suffix else out, force) as scratch,
            progress(name, camera.count) as advance,
        ):
            samples = _counted(recording.samples(name), advance)
            if suffix == ".mp4":
                frames = write_mp4(scratch / out.name, _packets(samples, camera.channel))
            else:
                frames = _write_pictures(
                    scratch, f"{out.stem}-" if suffix else "", samples, camera.count
                )
            if not frames:
                raise DecodeError(f"{name} has no picture that can be decoded")
    skipped = camera.count - frames
    if as_json:
        print_json({"output": str(out), "channel": name, "frames": frames, "skipped": skipped})
    else:
        where = out.with_name(f"{out.stem}-*") if suffix == ".png" else out
        lost = f"; {skipped} could not be decoded, and were skipped" if skipped else ""
        print(printable(f"{where}: {frames} frames of {name}{lost}"))


def _camera(recording: Recording, pattern: str) -> ChannelSummary:
    cameras = [s for s in recording.summary() if s.channel.encoding in PICTURES and s.count]
    chosen = [camera for camera in cameras if matches(camera.channel.name, [pattern])]
    if len(chosen) == 1:
        return chosen[0]
    if not cameras:
        raise NotFoundError(f"{recording.path} has no pictures")
    names = ", ".join(sorted(camera.channel.name for camera in chosen or cameras))
    raise InvalidError(f"choose one camera with --channel: {names}")


def _counted(samples: Iterable[Sample], advance: Callable[[float], None]) -> Iterator[Sample]:
    for sample in samples:
        yield sample
        advance(1)


def _decodable(samples: Iterable[Sample]) -> Iterator[tuple[int, Sample, NDArray[Any]]]:
    """Each sample that has a picture, with its place among all of them."""
    for number, sample in enumerate(samples):
        try:
            picture = sample.array()
        except DecodeError:
            continue
        yield number, sample, picture


def _write_pictures(folder: Path, prefix: str, samples: Iterable[Sample], count: int) -> int:
    """Numbered by their place in the channel. Floats go to EXR, as PNG cannot hold them."""
    written = 0
    for number, _, picture in _decodable(samples):
        suffix, encode = ("exr", to_exr) if picture.dtype.kind == "f" else ("png", to_png)
        path = folder / f"{prefix}{number:0{max(6, len(str(count)))}}.{suffix}"
        with file_errors(path):
            path.write_bytes(encode(picture))
        written += 1
    return written


def _packets(samples: Iterable[Sample], channel: Channel) -> Iterator[Packet]:
    """Video goes in as it is, less what follows a gap; other pictures are encoded."""
    if channel.encoding in VIDEO:
        decodable = False
        for sample in samples:
            keyframe = bool(sample.flags & Flag.KEYFRAME)
            if decodable := keyframe or (decodable and not sample.missed):
                yield Packet(sample.info, sample.time_ns, bytes(sample.payload), keyframe)
        return
    with Encoder() as encoder:
        stream = None
        for _, sample, picture in _decodable(samples):
            if picture.itemsize > 1:
                raise InvalidError(f"{channel.name} has more than 8 bits; export it as pictures")
            camera = channel_for(channel.name, picture, channel.rate_hz)
            if stream is None or stream.camera != camera:
                stream = encoder.stream(camera, {"qp": MP4_QP}, channel.name)
            packet = stream.encode(picture)
            yield Packet(packet.channel, sample.time_ns, packet.payload, packet.keyframe)
