"""Commands that run the services, and look at them and their jobs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop.services import HTTP_PORT, SERVICES
from sensorloop_cli.commands.options import (
    Address,
    AllHosts,
    Config,
    Data,
    Force,
    Json,
    Port,
    is_meant_itself,
)

app = typer.Typer()
jobs_app = typer.Typer(help="List, create and stop jobs.", invoke_without_command=True)
app.add_typer(jobs_app, name="jobs")


HttpPort = Annotated[
    int | None, Option(help=f"For REST and /metrics; 0 takes any. Default: {HTTP_PORT}.")
]
Listen = Annotated[
    str | None, Option(metavar="IP", help="Default: 127.0.0.1. Any other takes a token.")
]
Host = Annotated[str | None, Option(metavar="NAME", help="Another host, as `hosts` lists it.")]
Wait = Annotated[float, Option(min=0, metavar="SECONDS", help="Wait so long for the services.")]


@app.command()
def up(
    config: Config = None,
    port: Port = None,
    http_port: HttpPort = None,
    data: Data = None,
    listen: Listen = None,
) -> None:
    """Run all services as local processes, until Ctrl-C."""
    from sensorloop_cli import serving

    serving.up(config, port=port, http_port=http_port, data=data, listen=listen)


@app.command()
def serve(
    service: Annotated[
        str, Argument(metavar="SERVICE", help=f"{', '.join(sorted(SERVICES))} or gateway.")
    ],
    config: Config = None,
    port: Port = None,
    http_port: HttpPort = None,
    data: Data = None,
    listen: Listen = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
) -> None:
    """Run one service, for a supervisor of your own."""
    from sensorloop_cli import serving

    serving.serve(
        service, config, supervised, port=port, http_port=http_port, data=data, listen=listen
    )


@app.command()
def init(
    data: Annotated[Path, Option(metavar="DIR", help="The folder for recordings and jobs.")],
    state: Annotated[Path, Option(metavar="DIR", help="The folder for secrets and databases.")],
    uid: Annotated[int, Option(min=0, max=2**32 - 2, help="Who is to own them.")],
    gid: Annotated[int, Option(min=0, max=2**32 - 2, help="Their group.")],
    gateway: Annotated[
        str, Option(metavar="URL", envvar="SENSORLOOP_GATEWAY", help="What Prometheus scrapes.")
    ] = f"http://127.0.0.1:{HTTP_PORT}",
    hosts: Annotated[
        str,
        Option(
            metavar="NAME,...",
            envvar="SENSORLOOP_HOSTS",
            help="Further names and addresses for the certificate.",
        ),
    ] = "",
) -> None:
    """Prepare folders, passwords and a certificate. compose.yaml runs this first."""
    from sensorloop_cli import workstation

    names = hosts.replace(",", " ").split()
    workstation.init(data, state, workstation.Owner(uid, gid), gateway, names)


@app.command()
def feed(
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long.")] = None,
    wait: Wait = 0,
    address: Address = None,
) -> None:
    """Give running services the demo's sensors and jobs, until Ctrl-C."""
    from sensorloop_cli.demo.feed import feed

    feed(address, seconds, wait)


@app.command()
def demo(
    seconds: Annotated[float, Option(min=0.2, max=600, help="How long to drive.")] = 5.0,
    out: Annotated[
        Path | None,
        Option(
            "--out", "--output", "-o", metavar="DIR", help="Default: a new one in ./demo-output."
        ),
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
    services: Annotated[list[str] | None, Argument(metavar="SERVICE", help="Default: all.")] = None,
    wait: Wait = 0,
    watch: Annotated[bool, Option("--watch", help="Show rates and p95, until Ctrl-C.")] = False,
    all_hosts: AllHosts = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Show the services. Exits 0 once all are ready."""
    if sum([watch, all_hosts, bool(services or wait)]) > 1:
        raise typer.BadParameter("--watch and --all-hosts each stand alone")
    from sensorloop_cli import inspection

    if watch:
        from sensorloop_cli.watch import watch as show

        show(address, json)
    elif all_hosts:
        inspection.all_hosts(address, json)
    else:
        inspection.status(address, services or [], wait, json)


@app.command()
def channels(address: Address = None, json: Json = False) -> None:
    """List the channels on the bus."""
    from sensorloop_cli import inspection

    inspection.channels(address, json)


@app.command()
def hosts(address: Address = None, json: Json = False) -> None:
    """List the hosts that share the Redis, and the links to them."""
    from sensorloop_cli import inspection

    inspection.hosts(address, json)


@jobs_app.callback()
def jobs(
    context: typer.Context,
    host: Host = None,
    all_hosts: AllHosts = False,
    address: Address = None,
    json: Json = False,
) -> None:
    if host and all_hosts:
        raise typer.BadParameter("--host and --all-hosts exclude each other")
    if is_meant_itself(context):
        from sensorloop_cli import job_commands

        job_commands.list_jobs(address, host, all_hosts, json)


@jobs_app.command()
def create(
    file: Annotated[
        Path, Argument(metavar="FILE", help="YAML with a list `jobs`, as for `up --config`.")
    ],
    host: Annotated[str | None, Option(metavar="NAME", help="For jobs that name none.")] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Start the jobs in a file."""
    from sensorloop_cli import job_commands

    job_commands.create(address, file, host, json)


@jobs_app.command()
def stop(
    name: Annotated[str, Argument(metavar="NAME", help="As `jobs` lists it.")],
    service: Annotated[str | None, Option(help="Where several run a job of that name.")] = None,
    host: Host = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Stop a job."""
    from sensorloop_cli import job_commands

    job_commands.stop(address, name, service, json, host)
