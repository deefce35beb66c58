"""The command that runs a preprocessing chain on files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import Address, Force, Json, KeyFile

app = typer.Typer()


@app.command()
def preprocess(
    source: Annotated[
        str, Argument(metavar="SRC", help="A picture, a folder of them, a video or a recording.")
    ],
    out: Annotated[
        Path,
        Option("--output", "-o", metavar="OUT", help="X.rec, X.mp4, X.png, X.npy or a folder."),
    ],
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="OpenCV YAML, or ROS camera_info.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The chain, in YAML. Default: undistort.")
    ] = None,
    channel: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="A recording's cameras. Default: all.")
    ] = None,
    labels: Annotated[
        bool, Option("--labels", help="Sample by nearest neighbour, and never filter.")
    ] = False,
    backend: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Undistort, denoise, balance and resize camera frames, or turn them into tensors."""
    from sensorloop_cli import recordings
    from sensorloop_cli.preprocess.command import plan_for, preprocess, show

    plan = plan_for(config, calibration, labels)
    made = preprocess(recordings.find(source, address), out, plan, channel or [], backend, force)
    show(out, made, json)
