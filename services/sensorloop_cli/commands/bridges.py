"""Commands that bring simulators onto the bus."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Json

ESMINI_PORT, AIRSIM_PORT = 48198, 41451
RECONNECT_SECONDS = 2.0
LEAST_RATE = 0.01

app = typer.Typer()
bridge_app = typer.Typer(help="Publish a simulator, until it stops.", no_args_is_help=True)
app.add_typer(bridge_app, name="bridge")


def _rate(text: str) -> float:
    from sensorloop.job import rate_field

    with suppress(ValueError):
        if (rate := float(str(rate_field(text)))) >= LEAST_RATE:
            return rate
    raise typer.BadParameter(f"it is a number from {LEAST_RATE:g} on, or unlimited")


Seconds = Annotated[float | None, Option(min=0, help="Of simulation time. Default: all.")]
Rate = Annotated[float, Option(metavar="R", parser=_rate, help="Times real time, or unlimited.")]
Lockstep = Annotated[
    bool, Option("--lockstep", help="After each step, wait for a command to the host.")
]
Reconnect = Annotated[
    float, Option(min=0, metavar="SECONDS", help="How long to wait for it to come back, or inf.")
]


@bridge_app.command()
def sumo(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="FILE", help="A .sumocfg, or a .net.xml and routes."),
    ] = None,
    host: Annotated[
        str | None, Option("--host-vehicle", metavar="NAME", help="Default: the first.")
    ] = None,
    vehicles: Annotated[int | None, Option(help="On the circuit. Default: 40.")] = None,
    step_ms: Annotated[int, Option(min=1, max=10_000, help="Of simulation time.")] = 50,
    seed: Annotated[int | None, Option(min=0, max=2**31 - 1, help="For traffic.")] = None,
    options: Annotated[str, Option(metavar="TEXT", help="SUMO's own, in quotes.")] = "",
    seconds: Seconds = None,
    rate: Rate = 1.0,
    lockstep: Lockstep = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Run SUMO, steered by OSI TrafficCommand. With no files, on a generated circuit."""
    if files and vehicles is not None:
        raise typer.BadParameter("--vehicles is for the generated circuit")
    try:
        theirs = shlex.split(options)
    except ValueError as error:
        raise typer.BadParameter(f"--options: {error}") from None

    from sensorloop.bridges.simulators.stepped import drive
    from sensorloop.bridges.simulators.sumo.bridge import Sumo
    from sensorloop.bridges.simulators.sumo.scenario import USUAL_VEHICLES
    from sensorloop_cli.bridging import bridge

    count = USUAL_VEHICLES if vehicles is None else vehicles
    with (
        bridge(address, "SUMO", json, live=False) as (feed, stop, ready),
        Sumo(
            files or (), host=host, step_ms=step_ms, seed=seed, vehicles=count, options=theirs
        ) as it,
    ):
        ready(f"SUMO, with {files[0] if files else 'a generated circuit'}")
        drive(it, feed, stop, seconds=seconds, speed=rate, lockstep=lockstep)


@bridge_app.command()
def esmini(
    at: Annotated[
        str, Argument(metavar="[HOST:]PORT", help="Where to listen. A port alone: on loopback.")
    ] = str(ESMINI_PORT),
    channel: Annotated[str, Option(metavar="NAME", help="For its messages.")] = "truth",
    type: Annotated[str | None, Option(metavar="NAME", help="Such as sv. Default: detect.")] = None,
    rate_hz: Annotated[float, Option(min=0, max=1e6, help="If its step is fixed.")] = 0,
    host_id: Annotated[int | None, Option(min=0, max=2**64 - 2, help="The host's OSI id.")] = None,
    as_sent: Annotated[
        bool, Option("--as-sent", help="Latch static content on NAME/static, not in each frame.")
    ] = False,
    seconds: Seconds = None,
    reconnect: Reconnect = RECONNECT_SECONDS,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish the OSI that esmini, or any other program, sends over UDP."""
    from sensorloop.bridges.simulators.osi_udp import Messages, OsiOverUdp
    from sensorloop.bridges.simulators.running import follow
    from sensorloop.formats.osi_messages import TYPES, type_named
    from sensorloop_cli.bridging import bridge
    from sensorloop_cli.output import note

    kind = type_named(type) if type else None
    if type and not kind:
        raise typer.BadParameter(f"--type is one of {', '.join(TYPES)}")
    place = f"127.0.0.1:{at}" if at.isdecimal() else at
    with (
        bridge(address, "esmini", json, live=True) as (feed, stop, ready),
        OsiOverUdp(place, Messages(channel, note, kind, rate_hz, host_id, as_sent)) as listener,
    ):
        ready(f"udp {place}")
        follow([listener.stream], feed, stop, seconds=seconds, reconnect_seconds=reconnect)


@bridge_app.command()
def airsim(
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Sensors, as YAML. Default: camera 0, IMU, GPS.")
    ] = None,
    at: Annotated[str, Option(metavar="HOST[:PORT]", help="The simulator.")] = "127.0.0.1",
    seconds: Seconds = None,
    reconnect: Reconnect = RECONNECT_SECONDS,
    address: Address = None,
    json: Json = False,
) -> None:
    """Publish the sensors of AirSim, Colosseum or Cosys-AirSim."""
    from sensorloop.bridges.simulators.airsim.bridge import AirSim
    from sensorloop.bridges.simulators.airsim.rig import USUAL_RIG, rig_of
    from sensorloop.bridges.simulators.running import follow
    from sensorloop_cli.bridging import bridge
    from sensorloop_cli.output import note
    from sensorloop_runtime.config import read_yaml

    rig = rig_of(read_yaml(config, keep_empty=True), config) if config else USUAL_RIG
    place = at if ":" in at.rpartition("]")[2] else f"{at}:{AIRSIM_PORT}"
    simulator = AirSim(place, rig, note)
    with bridge(address, "AirSim", json, live=True) as (feed, stop, ready):
        follow(
            simulator.streams,
            feed,
            stop,
            seconds=seconds,
            reconnect_seconds=reconnect,
            on_contact=lambda: ready(f"AirSim at {place}"),
        )


@bridge_app.command()
def metadrive(
    preset: Annotated[str, Option(help="state, cameras or openpilot.")] = "state",
    placeholder_cameras: Annotated[
        bool, Option("--placeholder-cameras", help="Made-up pictures, flagged invalid.")
    ] = False,
    blocks: Annotated[str, Option("--map", metavar="BLOCKS", help="A count, or as SCS.")] = "7",
    traffic: Annotated[float, Option(min=0, max=1, help="Its density.")] = 0.1,
    seed: Annotated[int, Option(min=0, max=2**31 - 2, help="For the map and traffic.")] = 0,
    seconds: Seconds = None,
    rate: Rate = 1.0,
    lockstep: Lockstep = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Run MetaDrive, with ground truth, IMU, GNSS and cameras, steered on `control`."""
    from sensorloop.bridges.simulators.metadrive.presets import PRESETS

    if not (sensors := PRESETS.get(preset.lower())):
        raise typer.BadParameter(f"--preset is one of {', '.join(PRESETS)}")
    if placeholder_cameras and not sensors.cameras:
        raise typer.BadParameter("--placeholder-cameras is for a preset with cameras")

    from sensorloop.bridges.simulators.metadrive.bridge import MetaDrive
    from sensorloop.bridges.simulators.stepped import drive
    from sensorloop_cli.bridging import bridge

    with (
        bridge(address, "MetaDrive", json, live=False) as (feed, stop, ready),
        MetaDrive(sensors, blocks, traffic, seed, placeholders=placeholder_cameras) as it,
    ):
        ready(f"MetaDrive; the host is vehicle {it.host_id}")
        drive(it, feed, stop, seconds=seconds, speed=rate, lockstep=lockstep)
        if it.ending:
            feed.note(f"the simulator has stopped: {it.ending}")
