"""Commands that play recordings, steer replays, and turn channels into devices."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Detach, Json, Patterns, is_meant_itself, pairs

app = typer.Typer()
replay_app = typer.Typer(help="List and steer replays.", invoke_without_command=True)
device_app = typer.Typer(help="Serve channels as devices.", no_args_is_help=True)
app.add_typer(replay_app, name="replay")
app.add_typer(device_app, name="device")

Name = Annotated[str, Option(help="The replay, where several run.", show_default=False)]
Pattern = Annotated[str, Argument(metavar="CHANNEL", help="A name or a pattern.")]
RATE_HELP = "Times real time, from 0.1 to 10, or unlimited."


@app.command()
def play(
    rec: Annotated[str, Argument(metavar="REC", help="A name, or a path under the data folder.")],
    patterns: Patterns = None,
    rate: Annotated[str | None, Option(metavar="R", help=RATE_HELP)] = None,
    start: Annotated[float | None, Option(metavar="SECONDS", help="From the first sample.")] = None,
    end: Annotated[float | None, Option(metavar="SECONDS", help="From the first sample.")] = None,
    loop: Annotated[bool, Option("--loop", help="Begin again at the end.")] = False,
    laps: Annotated[int | None, Option(min=1, metavar="N", help="Play it N times.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Can be repeated.")] = None,
    prefix: Annotated[str | None, Option(help="Goes before every channel's name.")] = None,
    timestamps: Annotated[str | None, Option(help="recorded (default), scaled or now.")] = None,
    clock: Annotated[str | None, Option(metavar="CHANNEL", help="Tick on this channel.")] = None,
    clock_hz: Annotated[float | None, Option(help="Default: 100.")] = None,
    lockstep: Annotated[
        bool, Option("--lockstep", help="Wait for subscribers to finish each sample.")
    ] = False,
    paused: Annotated[bool, Option("--paused", help="Start paused.")] = False,
    wait_for_subscribers: Annotated[
        int | None, Option(min=0, metavar="N", help="Start with N of them.")
    ] = None,
    scenario: Annotated[
        Path | None, Option(metavar="FILE", help="YAML with faults, triggers and settings.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="For the faults.")] = None,
    name: Annotated[str, Option(help="The job's name.", show_default=False)] = "",
    strict: Annotated[bool, Option("--strict", help="Exit 1 if the report says fail.")] = False,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish a recording again, on time. On a terminal, keys steer it."""
    from sensorloop_cli import play

    options = {
        "channels": patterns or None,
        "rate": rate,
        "start_s": start,
        "end_s": end,
        "loop": loop or None,
        "laps": laps,
        "rename": pairs(rename, "--rename OLD=NEW") or None,
        "prefix": prefix,
        "timestamps": timestamps,
        "clock_channel": clock,
        "clock_hz": clock_hz,
        "lockstep": lockstep or None,
        "paused": paused or None,
        "wait_for_subscribers": wait_for_subscribers,
        "seed": seed,
    }
    play.play(address, rec, name, scenario, options, detach, strict, json)


@replay_app.callback()
def replay(context: typer.Context, address: Address = None, json: Json = False) -> None:
    if is_meant_itself(context):
        from sensorloop_cli import replay_commands

        replay_commands.list_replays(address, json)


def _control(address: str | None, name: str, json: bool, **fields: Any) -> None:
    from sensorloop_cli import replay_commands

    replay_commands.control(address, name, json, **fields)


@replay_app.command()
def pause(name: Name = "", address: Address = None, json: Json = False) -> None:
    """Pause."""
    _control(address, name, json, paused=True)


@replay_app.command()
def resume(name: Name = "", address: Address = None, json: Json = False) -> None:
    """Go on."""
    _control(address, name, json, paused=False)


@replay_app.command()
def step(
    count: Annotated[int, Argument(min=1, metavar="N", help="So many.")] = 1,
    channel: Annotated[
        str, Option(metavar="NAME", help="Count only its samples.", show_default=False)
    ] = "",
    name: Name = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Pause, and send the next samples."""
    _control(address, name, json, step={"count": count, "channel": channel})


@replay_app.command()
def seek(
    second: Annotated[
        float | None, Argument(metavar="SECOND", help="Counted from the first sample.")
    ] = None,
    by: Annotated[float | None, Option(metavar="SECONDS", help="From where it stands.")] = None,
    mark: Annotated[str | None, Option(metavar="NAME", help="To this event mark.")] = None,
    name: Name = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Go on from another place."""
    if [second, by, mark].count(None) != 2:
        raise typer.BadParameter("give one of SECOND, --by and --mark")
    _control(address, name, json, to_s=second, by_s=by, to_mark=mark)


@replay_app.command()
def rate(
    rate: Annotated[str, Argument(metavar="R", help=RATE_HELP)],
    name: Name = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Change the rate."""
    _control(address, name, json, rate=rate)


@replay_app.command()
def inject(
    channel: Pattern,
    kind: Annotated[str, Argument(metavar="TYPE", help="Such as delay, drop or z_zero.")],
    fields: Annotated[
        list[str] | None, Argument(metavar="FIELD=VALUE", help="Such as delay_us=50000.")
    ] = None,
    name: Name = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Add a fault."""
    from sensorloop_cli import replay_commands

    replay_commands.inject(address, name, channel, kind, pairs(fields, "FIELD=VALUE"), json)


@replay_app.command()
def clear(
    fault: Annotated[int | None, Argument(min=1, metavar="ID", help="Default: all.")] = None,
    name: Name = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Remove faults."""
    from sensorloop_cli import replay_commands

    replay_commands.clear(address, name, fault, json)


@replay_app.command()
def report(name: Name = "", address: Address = None, json: Json = False) -> None:
    """Print the report of the replay that runs, or else of the last. Exits 1 if it says fail."""
    from sensorloop_cli import replay_commands

    replay_commands.report(address, name, json)


@replay_app.command()
def stop(name: Name = "", address: Address = None, json: Json = False) -> None:
    """Stop it, and print its report."""
    from sensorloop_cli import replay_commands

    replay_commands.stop(address, name, json)


@device_app.command()
def folder(
    path: Annotated[Path, Argument(metavar="DIR", help="An empty folder.")],
    patterns: Patterns = None,
    address: Address = None,
) -> None:
    """Mount a file for each channel, such as adascam0, whose read() gives the next sample."""
    from sensorloop_cli import device_commands

    device_commands.folder(address, path, patterns or [])


@device_app.command()
def udp(
    channel: Pattern,
    to: Annotated[str, Argument(metavar="HOST:PORT", help="Where to.")],
    address: Address = None,
) -> None:
    """Send each payload as a datagram."""
    from sensorloop_cli import device_commands

    device_commands.udp(address, channel, to)


@device_app.command()
def can(
    channel: Pattern,
    device: Annotated[str, Argument(metavar="DEVICE", help="Such as vcan0.")],
    interface: Annotated[str, Option(help="One of python-can's.")] = "socketcan",
    bitrate: Annotated[int | None, Option(min=1, help="Where the interface needs it.")] = None,
    fd: Annotated[bool, Option("--fd", help="Open it for CAN FD.")] = False,
    address: Address = None,
) -> None:
    """Send CAN frames through python-can."""
    from sensorloop_cli import device_commands

    device_commands.can(address, channel, interface, device, bitrate, fd)


@device_app.command()
def serial(
    channel: Pattern,
    link: Annotated[Path | None, Option(metavar="PATH", help="Link the port here.")] = None,
    address: Address = None,
) -> None:
    """Open a pseudo-terminal that speaks for a GNSS receiver."""
    from sensorloop_cli import device_commands

    device_commands.serial(address, channel, link)
