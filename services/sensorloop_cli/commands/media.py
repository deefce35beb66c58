"""Commands that turn other people's files into recordings, and back."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import (
    Address,
    Force,
    Json,
    KeyFile,
    Rec,
)

app = typer.Typer()


def _for_sources(value: str, text: str) -> Any:
    return Option(metavar=f"[SRC=]{value}", help=text)


@app.command()
def encode(
    source: Annotated[
        str, Argument(metavar="SRC", help="A video, a folder of pictures, or a recording.")
    ],
    out: Annotated[Path, Option("--output", "-o", metavar="OUT.rec", help="The recording.")],
    profile: Annotated[str, Option(help="scene (the default), labels, depth or infrared.")] = "",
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
    channel: Annotated[
        list[str] | None, Option(help="Its name, or a pattern for a recording's cameras.")
    ] = None,
    fps: Annotated[float | None, Option(help="Default: the video's own times, or 30.")] = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Encode a video or pictures into a recording, or the cameras of one."""
    from sensorloop_cli.encode import encode, show
    from sensorloop_cli.recordings import find

    settings = {"profile": profile, "codec": codec, "qp": qp, "bit_rate": bit_rate, "gop": gop}
    settings |= {"quality": quality, "preset": preset, "backend": backend, "lossy": lossy}
    made = encode(find(source, address), out, channel or [], fps, palette, settings, force)
    show(out, made, json)


@app.command("import")
def import_(
    sources: Annotated[list[Path], Argument(metavar="SRC", help="Files and folders.")],
    out: Annotated[Path, Option("--output", "-o", metavar="OUT.rec", help="The recording.")],
    offset: Annotated[list[str] | None, _for_sources("SECONDS", "Added to its times.")] = None,
    name: Annotated[
        list[str] | None, _for_sources("NAME", "Of its channel, or before those of several.")
    ] = None,
    fps: Annotated[list[str] | None, _for_sources("HZ", "Of pictures. Default: 30.")] = None,
    time_column: Annotated[
        list[str] | None, _for_sources("COLUMN", "Of a table: a name, or a number from 0.")
    ] = None,
    time_format: Annotated[
        list[str] | None, _for_sources("FORMAT", "s, ms, us, ns, or like %d/%m/%Y %H:%M:%S.")
    ] = None,
    raw_layout: Annotated[
        list[str] | None, _for_sources("LAYOUT", "Of Bayer files, like 1920x1080_rggb_12bit.")
    ] = None,
    compress: Annotated[bool, Option("--compress", help="Compress the recording.")] = False,
    seal: Annotated[bool, Option(help="Store the recording's SHA-256.")] = True,
    force: Force = False,
    json: Json = False,
) -> None:
    """Make a recording of bags, MCAP, pcap, CAN, GNSS, OSI, video or tables.

    It reads MCAP, ROS 1 and ROS 2 bags, pcap, pcapng, candump, ASC, BLF, MDF, UBX, NMEA, OSI
    traces, videos, pictures, Bayer RAW, CSV and NumPy, and attaches DBC files. An option is for all
    sources, or with SRC= for that one.
    """
    from sensorloop_cli.converting import import_

    settings = {"offset": offset, "name": name, "fps": fps, "raw-layout": raw_layout}
    settings |= {"time-column": time_column, "time-format": time_format}
    import_(sources, out, settings, json, overwrite=force, compress=compress, seal=seal)


@app.command()
def export(
    rec: Rec,
    out: Annotated[Path, Option("--output", "-o", metavar="OUT", help="A file, or a folder.")],
    channel: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Default: all that the format can hold.")
    ] = None,
    format_: Annotated[
        str, Option("--format", help="Where OUT does not say it; for a folder, ros2 or png.")
    ] = "",
    fps: Annotated[
        float | None, Option(help="The tick of an MP4. Default: that of the fastest camera.")
    ] = None,
    overlay: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Points and OSI objects to draw over an MP4; '*' for all."),
    ] = None,
    extra_topics: Annotated[
        bool | None,
        Option(help="Add decoded points, signals and scenes for viewers. Default: not for topics."),
    ] = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Write a recording as MCAP, a bag, pcap, CAN, MDF, OSI, CSV or video.

    OUT ends in .mcap, .db3, .pcap, .log (candump), .asc, .blf, .mf4, .osi, .csv, .mp4 or .png. A
    folder gets a ROS 2 bag of ROS messages, and else pictures.
    """
    from sensorloop_cli import recordings
    from sensorloop_cli.converting import export

    options = {"format": format_, "rate_hz": fps, "extra_topics": extra_topics, "overwrite": force}
    export(
        recordings.find(rec, address), out, channel or [], json, overlay=overlay or (), **options
    )
