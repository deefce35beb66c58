"""Commands that make recordings and look after them."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sensorloop_cli.commands.options import (
    Address,
    AllHosts,
    Bound,
    Channels,
    Config,
    Data,
    Detach,
    Force,
    Json,
    KeyFile,
    Patterns,
    Rec,
    is_meant_itself,
)

app = typer.Typer()
recordings_app = typer.Typer(
    help="List the recorder's recordings, and work on them.", invoke_without_command=True
)
app.add_typer(recordings_app, name="recordings")

Name = Annotated[str, Argument(metavar="NAME", help="A recording's name.")]
Out = Annotated[Path, Option("--output", "-o", metavar="OUT.rec", help="The new file.")]
Tags = Annotated[list[str] | None, Option("--tag", metavar="NAME[=VALUE]", help="Can be repeated.")]
Compress = Annotated[bool | None, Option(help="Default: as the source.", show_default=False)]
Encrypt = Annotated[bool | None, Option(help="Default: as the source.", show_default=False)]


def _moment_ns(text: str) -> int:
    try:
        return round(datetime.fromisoformat(text.strip().upper()).timestamp() * 1e6) * 1000
    except (ValueError, OverflowError):
        raise typer.BadParameter("write it as 2027-01-04, or as 2027-01-04T13:30") from None


Moment = Annotated[
    int | None,
    Option(metavar="TIME", parser=_moment_ns, help="In ISO 8601; local unless it has an offset."),
]


def _pairs(words: list[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words or ())}


@app.command()
def record(
    name: Annotated[str, Option(help="The recording's name.")],
    patterns: Patterns = None,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long.")] = None,
    tags: Tags = None,
    compress: Annotated[bool, Option("--compress", help="With zstd.")] = False,
    encrypt: Annotated[bool, Option("--encrypt", help="With the service's key.")] = False,
    segment_gb: Annotated[float, Option(min=0, help="Begin a new file at this size.")] = 16,
    segment_seconds: Annotated[float | None, Option(min=0, help="Or at this age.")] = None,
    ring: Annotated[
        float | None, Option(metavar="SECONDS", help="Keep only this much, and save it at a mark.")
    ] = None,
    after: Annotated[
        float | None, Option(metavar="SECONDS", help="How long a ring saves on after a mark.")
    ] = None,
    mark_on: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Channels whose samples set a mark.")
    ] = None,
    mark_when: Annotated[
        list[str] | None, Option(metavar="EXPR", help="Sets a mark when it becomes true.")
    ] = None,
    hosts: Annotated[
        list[str] | None,
        Option("--host", metavar="NAME", help="Record there; on several, each its own channels."),
    ] = None,
    all_hosts: Annotated[
        bool, Option("--all-hosts", help="Each host records its own channels, under this name.")
    ] = False,
    detach: Detach = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Record channels, until Ctrl-C."""
    if detach and seconds is not None:
        raise typer.BadParameter("--seconds and --detach exclude each other")
    if hosts and all_hosts:
        raise typer.BadParameter("--host and --all-hosts exclude each other")
    if after is not None and ring is None:
        raise typer.BadParameter("--after goes with --ring")
    from sensorloop_cli import job_commands

    settings = {
        "channels": patterns,
        "tags": _pairs(tags),
        "compress": compress,
        "encrypt": encrypt,
        "segment_gb": segment_gb,
        "segment_seconds": segment_seconds,
        "ring": None if ring is None else {"before_seconds": ring, "after_seconds": after},
        "mark_on": mark_on,
        "hosts": hosts or (),
        "all_hosts": all_hosts,
        "mark_when": mark_when,
    }
    job_commands.record(address, name, settings, seconds, detach, json)


@app.command()
def info(rec: Rec, key_file: KeyFile = None, address: Address = None, json: Json = False) -> None:
    """Describe a recording."""
    from sensorloop_cli import recordings

    recordings.info(recordings.find(rec, address, incomplete=True), key_file, json)


@app.command()
def verify(rec: Rec, address: Address = None, json: Json = False) -> None:
    """Check every byte of a recording. Exits 1 if one is wrong or missing."""
    from sensorloop_cli import recordings

    recordings.check(recordings.find(rec, address, fresh=True, incomplete=True), json)


@app.command()
def recover(
    rec: Rec,
    out: Out,
    compress: Compress = None,
    encrypt: Encrypt = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Write all that is sound to a new file, and report what was lost."""
    from sensorloop_cli import recordings, rewriting

    target = rewriting.Target(out, force, compress, encrypt, key_file, json)
    rewriting.recover(recordings.find(rec, address), target)


@app.command()
def cut(
    rec: Rec,
    out: Out,
    channels: Channels = None,
    start: Bound = None,
    end: Bound = None,
    mark: Annotated[
        str | None, Option(metavar="NAME", help="Count --start and --end from this mark.")
    ] = None,
    start_ns: Annotated[int | None, Option(help="On the recording's own clock.")] = None,
    end_ns: Annotated[int | None, Option(help="On the recording's own clock.")] = None,
    compress: Compress = None,
    encrypt: Encrypt = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Copy some channels, or a span of time, to a new file."""
    if None not in (start, start_ns) or None not in (end, end_ns):
        raise typer.BadParameter("give each bound either in seconds or in nanoseconds")
    if mark and start is None and end is None:
        raise typer.BadParameter("--mark goes with --start or --end, such as --start -5 --end 2")
    from sensorloop_cli import recordings, rewriting

    target = rewriting.Target(out, force, compress, encrypt, key_file, json)
    window = rewriting.Window(start, end, mark, start_ns, end_ns)
    rewriting.cut(recordings.find(rec, address), channels or [], window, target)


@app.command()
def merge(
    recs: Annotated[list[str], Argument(metavar="REC", help="Files, folders or names.")],
    out: Out,
    compress: Compress = None,
    encrypt: Encrypt = None,
    key_file: KeyFile = None,
    force: Force = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Copy several recordings, or the segments of one, into one file."""
    from sensorloop_cli import recordings, rewriting

    target = rewriting.Target(out, force, compress, encrypt, key_file, json)
    rewriting.merge([recordings.find(rec, address) for rec in recs], target)


@app.command()
def keygen(
    file: Annotated[Path, Argument(metavar="FILE", help="It is never overwritten.")],
) -> None:
    """Make a key for encrypted recordings."""
    from sensorloop.rec.keys import create_key

    create_key(file)


@app.command()
def doctor(
    config: Config = None,
    data: Data = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to try the disk.")] = 5,
    need: Annotated[
        float | None, Option(min=0, metavar="GB/S", help="Fail if the disk is slower.")
    ] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Check this host, and say how to cure what is amiss. Exits 1 on a problem."""
    from sensorloop_cli.doctor import command

    command.doctor(config, data, seconds, need, address, json)


@recordings_app.callback()
def list_recordings(
    context: typer.Context,
    tags: Tags = None,
    channels: Annotated[
        list[str] | None, Option("--channel", metavar="PATTERN", help="Can be repeated.")
    ] = None,
    since: Moment = None,
    until: Moment = None,
    all_hosts: AllHosts = False,
    address: Address = None,
    json: Json = False,
) -> None:
    if is_meant_itself(context):
        from sensorloop_cli import recorder_calls

        query = {
            "tags": _pairs(tags),
            "channels": channels or (),
            "since_ns": since,
            "until_ns": until,
            "all_hosts": all_hosts,
        }
        recorder_calls.list_recordings(address, query, json)


@recordings_app.command()
def reindex(address: Address = None) -> None:
    """Make this host's part of the catalog in Redis anew, from its files."""
    from sensorloop_cli import recorder_calls

    recorder_calls.reindex(address)


@recordings_app.command()
def describe(name: Name, address: Address = None, json: Json = False) -> None:
    """As `info`, but asks the service."""
    from sensorloop_cli import recorder_calls

    recorder_calls.describe(address, name, json)


@recordings_app.command()
def stop(name: Name, address: Address = None, json: Json = False) -> None:
    """Stop a recording, and wait for its seal."""
    from sensorloop_cli import job_commands

    job_commands.stop(address, name, "recorder", json)


@recordings_app.command()
def download(
    name: Name,
    out: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: ./NAME.")
    ] = None,
    force: Force = False,
    address: Address = None,
) -> None:
    """Copy a recording from the service into a folder."""
    from sensorloop_cli import recorder_calls

    recorder_calls.download(address, name, out, force)


@recordings_app.command()
def delete(name: Name, address: Address = None) -> None:
    """Delete a recording for good."""
    import sensorloop

    with sensorloop.connect(address) as loop:
        loop.recordings.delete(name)


@recordings_app.command()
def mark(
    name: Name,
    event: Annotated[str, Argument(metavar="EVENT", help="What has happened.")],
    details: Annotated[
        list[str] | None, Argument(metavar="DETAIL=VALUE", help="Kept with it.")
    ] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Note an event now. It spares the recording from retention, and makes a ring save."""
    from sensorloop_cli import recorder_calls

    recorder_calls.mark(address, name, event, _pairs(details), json)


@recordings_app.command()
def tag(
    name: Name,
    tags: Annotated[list[str] | None, Argument(metavar="TAG[=VALUE]", help="Those to set.")] = None,
    remove: Annotated[list[str] | None, Option(metavar="TAG", help="Can be repeated.")] = None,
    address: Address = None,
) -> None:
    """Set or remove tags. The tag `keep` spares the recording from retention."""
    if not (tags or remove):
        raise typer.BadParameter("give a tag to set, or --remove")
    import sensorloop

    with sensorloop.connect(address) as loop:
        loop.recordings.tag(name, {**dict.fromkeys(remove or ()), **_pairs(tags)})


@recordings_app.command()
def attach(
    name: Name,
    file: Annotated[Path, Argument(metavar="FILE", help="It keeps its name.")],
    address: Address = None,
) -> None:
    """Store a file, such as a DBC, with a recording."""
    from sensorloop_cli import recorder_calls

    recorder_calls.attach(address, name, file)


@recordings_app.command()
def status(address: Address = None, json: Json = False) -> None:
    """Show the disk, the clocks, and how much of each running recording is on the disk."""
    from sensorloop_cli import recorder_calls

    recorder_calls.status(address, json)
