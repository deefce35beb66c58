"""Commands that run the services, and look at them and their jobs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop.services import HTTP_PORT
from sensorloop_cli.commands.options import (
    Address,
    Config,
    Data,
    Force,
    Json,
    Port,
)

app = typer.Typer()
jobs_app = typer.Typer(help="List, create and stop jobs.", invoke_without_command=True)
app.add_typer(jobs_app, name="jobs")


@app.command()
def up(
    config: Config = None,
    port: Port = None,
    http_port: Annotated[
        int | None, Option(help=f"For REST and /metrics; 0 takes any. Default: {HTTP_PORT}.")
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
