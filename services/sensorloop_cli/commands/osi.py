"""Commands for ASAM OSI traces, and the built-in simulator."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Force, Json

app = typer.Typer()
osi_app = typer.Typer(help="Sense, check, score and show ASAM OSI traces.", no_args_is_help=True)
app.add_typer(osi_app, name="osi")

Trace = Annotated[Path, Argument(metavar="TRACE", help=".osi, also as xz or gzip, MCAP or .rec.")]
Channel = Annotated[str, Option(metavar="NAME", help="Where the file has several.")]
Rig = Annotated[
    Path | None,
    Option(metavar="FILE", help="The sensors, as YAML. Default: an ideal one, 200 m all round."),
]
Seed = Annotated[int | None, Option(min=0, max=2**64 - 1, help="Default: the rig's, or 0.")]
HostId = Annotated[int | None, Option(min=0, max=2**64 - 2, help="For a trace that names no host.")]
Type = Annotated[
    str, Option("--type", help="The type that it has to hold, such as GroundTruth or gt.")
]


@osi_app.command()
def sense(
    trace: Trace,
    out: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="X.mcap, or X.osi[.xz|.gz], which with several sensors is X_SENSOR.osi.",
        ),
    ],
    rig: Rig = None,
    seed: Seed = None,
    host_id: HostId = None,
    views: Annotated[
        Path | None, Option(metavar="FILE", help="Write the SensorViews too, named like OUT.")
    ] = None,
    channel: Channel = "",
    force: Force = False,
    json: Json = False,
) -> None:
    """Turn GroundTruth or SensorView into SensorData."""
    from sensorloop_cli.osi import sense, setup

    given = setup.Setup(trace, channel, rig, seed, host_id)
    sense.show(sense.sense(given, out, views, force), json)


@osi_app.command()
def validate(
    trace: Trace,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    message_type: Type = "",
    channel: Channel = "",
    json: Json = False,
) -> None:
    """Check a trace against the standard. Exits 1 if it has errors."""
    from sensorloop_cli.osi import inspect

    inspect.validate(trace, message_type, channel, strict, json)


@osi_app.command()
def dump(
    trace: Trace,
    frame: Annotated[int, Option(min=1, max=2**60, help="The first; they count from 1.")] = 1,
    count: Annotated[
        int | None, Option("--count", "-n", min=1, max=2**60, help="Stop after so many.")
    ] = None,
    message_type: Type = "",
    channel: Channel = "",
    json: Json = False,
) -> None:
    """Print a trace's messages."""
    from sensorloop_cli.osi import inspect

    inspect.dump(trace, message_type, channel, frame, count, json)


@osi_app.command()
def evaluate(
    trace: Annotated[Path, Argument(metavar="TRUTH", help="GroundTruth or SensorView.")],
    detections: Annotated[
        Path | None, Argument(metavar="SENSOR_DATA", help="Default: TRUTH holds it too.")
    ] = None,
    rig: Annotated[
        Path | None, Option(metavar="FILE", help="Default: as the SensorData describes its sensor.")
    ] = None,
    host_id: HostId = None,
    stationary: Annotated[
        bool, Option("--stationary", help="Score stationary objects, not moving ones.")
    ] = False,
    ranges: Annotated[str, Option(help="The borders between the bins, in m.")] = "25,50,100,200",
    min_visible_share: Annotated[
        float, Option(min=0, max=1, help="With this or less, an object could not be seen.")
    ] = 0.0,
    channel: Channel = "",
    json: Json = False,
) -> None:
    """Score anyone's SensorData against the ground truth."""
    from sensorloop_cli.osi import evaluate, setup

    given = setup.Setup(trace, channel, rig, None, host_id)
    report = evaluate.evaluate(given, detections or trace, stationary, ranges, min_visible_share)
    evaluate.show(report, json)


@osi_app.command()
def plot(
    trace: Trace,
    out: Annotated[Path, Option("--output", "-o", metavar="OUT", help="X.png or X.mp4.")],
    rig: Rig = None,
    detections: Annotated[
        Path | None, Option(metavar="FILE", help="SensorData to show. Default: the rig senses.")
    ] = None,
    time: Annotated[
        float | None, Option(metavar="SECONDS", help="The picture's time, or the video's start.")
    ] = None,
    seconds: Annotated[float | None, Option(min=0, help="The video's length.")] = None,
    radius: Annotated[
        float | None, Option(min=1, max=1e5, help="In m. Default: fit the fields of view.")
    ] = None,
    seed: Seed = None,
    host_id: HostId = None,
    channel: Channel = "",
    force: Force = False,
) -> None:
    """Draw a trace from above, with fields of view, hidden objects and detections."""
    from sensorloop_cli.osi import plot, setup

    given = setup.Setup(trace, channel, rig, seed, host_id)
    plot.plot(given, detections, out, time, seconds, radius, force)


@app.command()
def simulate(
    seconds: Annotated[float | None, Option(min=0, help="Default: until Ctrl-C.")] = None,
    seed: Annotated[int, Option(min=0, help="For traffic and sensor noise.")] = 0,
    truth_only: Annotated[
        bool, Option("--truth-only", help="No cameras, lidar, IMU, GNSS or CAN.")
    ] = False,
    lockstep: Annotated[
        bool, Option("--lockstep", help="After each frame, wait for a command to the host.")
    ] = False,
    address: Address = None,
) -> None:
    """Run the built-in simulator on the bus, steered by OSI TrafficCommand."""
    from sensorloop_cli.simulate import simulate

    simulate(address, seconds, seed, truth_only, lockstep)
