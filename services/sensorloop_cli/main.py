"""The commands and their options. Each imports its work when it runs, so that --help is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sensorloop
from sensorloop.services import ADDRESS_VARIABLE, BUS_PORT, HTTP_PORT

app = typer.Typer(
    help="Carries sensor data from driving simulators and test vehicles to algorithms.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
jobs_app = typer.Typer(help="List, create and stop jobs.", invoke_without_command=True)
app.add_typer(jobs_app, name="jobs")

Address = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT", help=f"The bus. Default: ${ADDRESS_VARIABLE}, or localhost:{BUS_PORT}."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A YAML file of settings and jobs.")]
Port = Annotated[int | None, Option(help=f"The bus's port. Default: {BUS_PORT}.")]
Data = Annotated[Path | None, Option(metavar="DIR", help="The folder for recordings and jobs.")]
Patterns = Annotated[
    list[str] | None, Argument(metavar="[PATTERN]...", help="Channels. Default: all.")
]
Rec = Annotated[
    str, Argument(metavar="REC", help="A file, a folder of segments, or a recording's name.")
]
Force = Annotated[bool, Option("--force", help="Overwrite files that exist.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and leave the job running.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sensorloop {sensorloop.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def up(
    config: Config = None,
    port: Port = None,
    http_port: Annotated[
        int | None, Option(help=f"The port for /metrics; 0 takes any. Default: {HTTP_PORT}.")
    ] = None,
    data: Data = None,
) -> None:
    """Run all services as local processes, until Ctrl-C."""
    from sensorloop_cli import serving

    serving.up(config, port, http_port, data)


@app.command()
def serve(
    service: Annotated[str, Argument(help="bus, encoder, osi, recorder or replay.")],
    config: Config = None,
    port: Port = None,
    data: Data = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
) -> None:
    """Run one service, for a supervisor of your own."""
    from sensorloop_cli import serving

    serving.serve(service, config, port, data, supervised)


@app.command()
def demo(
    seconds: Annotated[float, Option(min=0.2, max=600, help="How long to drive.")] = 5.0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new folder in ./demo-output.")
    ] = None,
    osi: Annotated[Path | None, Option(metavar="TRACE", help="Drive this OSI trace.")] = None,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Show it to the front camera.")
    ] = None,
    labels: Annotated[Path | None, Option(metavar="DIR", help="The front camera's labels.")] = None,
    host_id: Annotated[int | None, Option(min=0, help="For a trace that names no host.")] = None,
    seed: Annotated[int, Option(min=0, help="For traffic and sensor noise.")] = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Publish, encode, sense, record and replay a drive, and compare both ends."""
    from sensorloop_cli.demo import command

    command.demo(command.Drive(seconds, seed, osi, video, labels, host_id), out, force, json)


@app.command()
def status(
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="Wait for them this long.")] = 0,
    address: Address = None,
    json: Json = False,
) -> None:
    """Show the services. Exits 0 once all are ready."""
    from sensorloop_cli import inspection

    inspection.status(address, wait, json)


@app.command()
def channels(address: Address = None, json: Json = False) -> None:
    """List the channels on the bus."""
    from sensorloop_cli import inspection

    inspection.channels(address, json)


@app.command()
def echo(
    patterns: Patterns = None,
    count: Annotated[int | None, Option("--count", "-n", min=1, help="Stop after so many.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Print the newest samples. It never holds a publisher back."""
    from sensorloop_cli import inspection

    inspection.echo(address, patterns or [], count, json)


@jobs_app.callback()
def jobs(context: typer.Context, address: Address = None, json: Json = False) -> None:
    if context.invoked_subcommand is None:
        from sensorloop_cli import job_commands

        job_commands.list_jobs(address, json)
    elif address or json:
        raise typer.BadParameter(f"put the options after `{context.invoked_subcommand}`")


@jobs_app.command()
def create(
    file: Annotated[Path, Argument(help="YAML with a list `jobs`, as for `up --config`.")],
    address: Address = None,
    json: Json = False,
) -> None:
    """Start the jobs in a file."""
    from sensorloop_cli import job_commands

    job_commands.create(address, file, json)


@jobs_app.command()
def stop(
    name: str,
    service: Annotated[str | None, Option(help="Where several run a job of that name.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Stop a job."""
    from sensorloop_cli import job_commands

    job_commands.stop(address, name, service, json)


@app.command()
def record(
    name: Annotated[str, Option(help="The recording's name.")],
    patterns: Patterns = None,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long.")] = None,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Record channels, until Ctrl-C."""
    if detach and seconds is not None:
        raise typer.BadParameter("--seconds and --detach exclude each other")
    from sensorloop_cli import job_commands

    job_commands.record(address, name, patterns or [], seconds, detach, json)


@app.command()
def play(
    rec: Annotated[str, Argument(metavar="REC", help="A name, or a path under the data folder.")],
    patterns: Patterns = None,
    rate: Annotated[float, Option(help="From 0.1 to 10.")] = 1.0,
    wait_for_subscribers: Annotated[
        int, Option(min=0, metavar="N", help="Start with N of them.")
    ] = 0,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish a recording again, on time."""
    from sensorloop_cli import job_commands

    job_commands.play(address, rec, patterns or [], rate, wait_for_subscribers, detach, json)


@app.command()
def info(rec: Rec, address: Address = None, json: Json = False) -> None:
    """Describe a recording."""
    from sensorloop_cli import recordings

    recordings.info(recordings.find(rec, address), json)


@app.command()
def verify(rec: Rec, address: Address = None, json: Json = False) -> None:
    """Check every byte of a recording. Exits 1 if one is wrong or missing."""
    from sensorloop_cli import recordings

    recordings.check(recordings.find(rec, address), json)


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


def main() -> None:
    # gRPC's own log would come between the user and the one line that names the cause.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="sensorloop")
    except sensorloop.Error as error:
        from sensorloop_cli.output import printable

        sys.exit(f"error: {printable(str(error))}")
