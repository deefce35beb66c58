"""Commands that turn footage into recordings, and back."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import (
    Address,
    Force,
    Json,
    Rec,
)

app = typer.Typer()


@app.command()
def encode(
    source: Annotated[Path, Argument(metavar="SRC", help="A video, or a folder of pictures.")],
    out: Annotated[Path, Option("--output", "-o", metavar="OUT.rec", help="The recording.")],
    profile: Annotated[str, Option(help="scene, labels, depth or infrared.")] = "scene",
    codec: Annotated[
        str, Option(help="h264, hevc or jpeg; when exact, zstd, hevc, png or exr.")
    ] = "",
    qp: Annotated[int | None, Option(help="1 to 51; lower is better. Default: 23.")] = None,
    bit_rate: Annotated[int | None, Option(help="Bits a second, instead of --qp.")] = None,
    gop: Annotated[
        int | None, Option(help="Frames from keyframe to keyframe. Default: 30.")
    ] = None,
    quality: Annotated[int | None, Option(help="For jpeg: 1 to 100. Default: 85.")] = None,
    preset: Annotated[str, Option(help="P1 (fastest) to P7 (smallest).")] = "",
    backend: Annotated[str, Option(help="auto, nvenc or software.")] = "",
    lossy: Annotated[
        bool, Option("--lossy", help="Labels as 4:2:0 video; needs --palette.")
    ] = False,
    palette: Annotated[Path | None, Option(metavar="FILE", help="seg_rgbs.txt, or JSON.")] = None,
    channel: Annotated[str, Option(help="The channel's name.")] = "camera",
    fps: Annotated[float | None, Option(help="Default: the video's own times, or 30.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Encode a video or a folder of pictures into a recording."""
    from sensorloop_cli.encode import encode

    settings = {"profile": profile, "codec": codec, "qp": qp, "bit_rate": bit_rate, "gop": gop}
    settings |= {"quality": quality, "preset": preset, "backend": backend, "lossy": lossy}
    encode(source, out, channel, fps, palette, settings, force, json)


@app.command()
def export(
    rec: Rec,
    out: Annotated[Path, Option("--output", "-o", metavar="OUT", help="X.mp4, X.png or a folder.")],
    channel: Annotated[str, Option(help="The camera, where there are several.")] = "*",
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Write a camera channel as an MP4 file, or as PNG files."""
    from sensorloop_cli import recordings
    from sensorloop_cli.export import export

    export(recordings.find(rec, address), out, channel, force, json)
