"""Commands that show live channels, and that capture sensors."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Json, KeyFile, Patterns, pairs

VIEW_PORT = 8765

app = typer.Typer()
capture_app = typer.Typer(help="Publish a live sensor, until Ctrl-C.", no_args_is_help=True)
app.add_typer(capture_app, name="capture")

Name = Annotated[str | None, Option(metavar="NAME", help="Default: after the sensor.")]


@app.command()
def echo(
    patterns: Patterns = None,
    count: Annotated[int | None, Option("--count", "-n", min=1, help="Stop after so many.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Print the newest samples. It never holds a publisher back."""
    from sensorloop_cli import echo

    echo.echo(address, patterns or [], count, json)


@app.command()
def view(
    words: Annotated[
        list[str] | None,
        Argument(metavar="PATTERN", help="Channels. A .rec file or a folder can come first."),
    ] = None,
    recording: Annotated[str | None, Option(metavar="REC", help="A recording by its name.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="On loopback; 0 takes any.")] = VIEW_PORT,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let in a viewer that is served from there.")
    ] = None,
    rate: Annotated[
        float, Option(min=0.01, max=100, help="Times real time, for a recording.")
    ] = 1.0,
    loop: Annotated[bool, Option("--loop", help="Play a recording again and again.")] = False,
    key_file: KeyFile = None,
    address: Address = None,
) -> None:
    """Serve live channels, or a recording, to Foxglove and Lichtblick."""
    from sensorloop_cli.recordings import find
    from sensorloop_cli.view import command

    patterns, origins = list(words or []), allow_origin or []
    if not recording and patterns and command.is_recording(patterns[0]):
        recording = patterns.pop(0)
    if recording:
        command.recording(find(recording, address), patterns, port, origins, rate, loop)
    elif loop or rate != 1:
        raise typer.BadParameter("--rate and --loop are for a recording")
    else:
        command.channels(address, patterns, port, origins)


@capture_app.command()
def udp(
    at: Annotated[str, Argument(metavar="HOST:PORT", help="Where to listen, as 0.0.0.0:2368.")],
    channel: Name = None,
    sender: Annotated[str, Option("--from", metavar="HOST", help="Only what it sends.")] = "",
    interface: Annotated[str, Option(metavar="NAME", help="For a multicast group.")] = "",
    ouster: Annotated[Path | None, Option(metavar="FILE", help="An Ouster's JSON.")] = None,
    model: Annotated[str, Option(help="A Velodyne's, if its packets do not tell.")] = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish datagrams, such as a lidar's packets. A port alone listens on loopback."""
    from sensorloop.bridges.udp import UdpSensor
    from sensorloop_cli import capture

    sensor = partial(
        UdpSensor,
        f"127.0.0.1:{at}" if at.isdecimal() else at,
        channel or f"udp/{at.rpartition(':')[2]}",
        sender=sender,
        interface=interface,
        ouster=capture.content_of(ouster).decode("utf-8-sig", "replace") if ouster else "",
        metadata={"model": model} if model else {},
    )
    capture.run(address, sensor, json)


@capture_app.command()
def can(
    device: Annotated[str, Argument(metavar="DEVICE", help="Such as can0.")],
    channel: Name = None,
    interface: Annotated[str, Option(help="One of python-can's.")] = "socketcan",
    bitrate: Annotated[int | None, Option(min=1, help="Where the interface needs it.")] = None,
    fd: Annotated[bool, Option("--fd", help="Open it for CAN FD.")] = False,
    dbc: Annotated[list[Path] | None, Option(metavar="FILE", help="Names its signals.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish the frames of a CAN bus."""
    from sensorloop.bridges.can_bus import CanSensor
    from sensorloop.rec.annotations import Attachment
    from sensorloop_cli import capture

    dbcs = [Attachment(f"{path.stem}.dbc", "", 0, capture.content_of(path)) for path in dbc or []]
    name = channel or (device if re.fullmatch(r"[a-z]*can\d+", device) else "can")
    sensor = partial(
        CanSensor, device, name, interface=interface, bitrate=bitrate, fd=fd, dbcs=dbcs
    )
    capture.run(address, sensor, json)


@capture_app.command()
def serial(
    device: Annotated[str, Argument(metavar="DEVICE", help="Such as /dev/ttyACM0.")],
    channel: Name = None,
    baud: Annotated[int, Option(min=50, max=12_000_000, help="Always with 8N1.")] = 115200,
    raw: Annotated[bool, Option("--raw", help="Every byte as it is read, unsplit.")] = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish a GNSS receiver's UBX, NMEA and RTCM messages."""
    from sensorloop.bridges.serial_port import SerialSensor
    from sensorloop_cli import capture

    name = channel or ("serial" if raw else "gnss")
    capture.run(address, partial(SerialSensor, device, name, baud=baud, raw=raw), json)


@capture_app.command()
def video(
    source: Annotated[
        str, Argument(metavar="SRC", help="Such as /dev/video0, an rtsp:// URL or a file.")
    ],
    channel: Name = None,
    format: Annotated[str, Option(metavar="NAME", help="FFmpeg's input format.")] = "",
    option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="FFmpeg's, as video_size=1280x720.")
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Publish plain pictures.")] = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish a camera's frames."""
    from sensorloop.bridges.video import VideoSensor
    from sensorloop_cli import capture

    options = pairs(option, "--option KEY=VALUE")
    name = channel or "camera"
    sensor = partial(VideoSensor, source, name, format=format, options=options, decode=decode)
    capture.run(address, sensor, json)
