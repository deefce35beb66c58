"""`play`: starts a replay, follows it with the keyboard, and prints its report."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

import sensorloop
from sensorloop.bus.replays import Replay
from sensorloop.errors import Error, InvalidError, NotFoundError
from sensorloop.protobuf import as_dict
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED, JOB_STATE_RUNNING, JobStatus
from sensorloop.v1.replay_pb2 import ReplayStatus
from sensorloop_cli.following import CHECK_SECONDS, Patience, print_ending, state_text, totals
from sensorloop_cli.keyboard import keyboard
from sensorloop_cli.output import note, print_json, printable
from sensorloop_cli.replay_commands import check_verdict, print_report, rate_text
from sensorloop_cli.signals import stop_signal

RATES = (0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, math.inf)
SEEK_SECONDS = 5.0
KEYS = "space: pause   s: step   left, right: seek 5 s   up, down: rate   q: stop"


def play(
    address: str | None,
    recording: str,
    name: str,
    scenario: Path | None,
    options: dict[str, Any],
    detach: bool,
    strict: bool,
    as_json: bool,
) -> None:
    """`options` are fields of `ReplayJob`. Those that are not None win over the scenario's."""
    fields = _read_scenario(scenario) if scenario else {}
    for field, value in options.items():
        if value is not None:
            # start_s takes the place of start_ns too.
            fields.pop(field.removesuffix("_s") + "_ns", None)
            fields[field] = value
    # The service has another working directory.
    path = Path(recording)
    if ("/" in recording or path.suffix == ".rec") and path.exists():
        recording = str(path.resolve())
    interrupted = stop_signal()
    with sensorloop.connect(address) as loop:
        replay = loop.replays.start(recording, name, **fields)
        if detach:
            print_json({"name": replay.name}) if as_json else print(replay.name)
            return
        note(f"the replay {replay.name} is running; Ctrl-C stops it")
        status = _follow(loop, replay, interrupted)
        try:
            report = replay.report()
        except NotFoundError:
            # It has failed to go on after a restart.
            raise Error(status.message) from None
    if as_json:
        head = {"name": replay.name, "state": state_text(status), "message": status.message}
        print_json(head | totals(status) | {"report": as_dict(report)})
    else:
        print_report(report)
        print_ending(status)
    if status.state == JOB_STATE_FAILED:
        raise Error(status.message)
    if strict:
        check_verdict(report)


def _read_scenario(path: Path) -> dict[str, Any]:
    from sensorloop_runtime.config import read_yaml

    fields = read_yaml(path)
    if given := fields.keys() & {"recording", "name"}:
        raise InvalidError(f"{path}: a scenario has no {min(given)}; the command gives that")
    return fields


def _follow(loop: sensorloop.Connection, replay: Replay, interrupted: threading.Event) -> JobStatus:
    patience = Patience()
    with keyboard() as keys, _display(KEYS if keys else "") as show:
        while True:
            pressed = keys(CHECK_SECONDS) if keys else []
            stopping = interrupted.wait(0 if keys else CHECK_SECONDS) or "q" in pressed
            with patience.asking():
                status = (loop.jobs.stop if stopping else loop.jobs.status)(replay.name, "replay")
                if status.state != JOB_STATE_RUNNING:
                    return status
                # It can end at any moment.
                with suppress(NotFoundError):
                    for key in pressed:
                        _press(replay, key)
                    if show:
                        show(replay.status())


def _press(replay: Replay, key: str) -> None:
    match key:
        case " " | "p":
            replay.control(paused=not replay.status().paused)
        case "s" | ".":
            replay.step()
        case "left" | "right":
            replay.seek(by_s=SEEK_SECONDS if key == "right" else -SEEK_SECONDS)
        case "up" | "+" | "=":
            rate = replay.status().rate
            replay.set_rate(min((other for other in RATES if other > rate), default=rate))
        case "down" | "-":
            rate = replay.status().rate
            replay.set_rate(max((other for other in RATES if other < rate), default=rate))


@contextmanager
def _display(hint: str) -> Iterator[Callable[[ReplayStatus], None] | None]:
    """Gives what shows the replay's position, on a terminal only."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    from rich.progress import BarColumn, Progress, TextColumn

    if hint:
        console.print(hint, highlight=False)
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bars:
        bar = bars.add_task("")

        def show(status: ReplayStatus) -> None:
            words = [
                f"{status.position_s:.2f} of {status.end_s:.2f} s",
                "paused" if status.paused else rate_text(status.rate),
                f"lap {status.lap + 1}" * bool(status.lap),
                f"faults: {len(status.faults)}" * bool(status.faults),
                printable(status.message),
            ]
            done, total = status.position_s - status.start_s, status.end_s - status.start_s
            text = "  ".join(filter(None, words))
            bars.update(bar, description=text, completed=done, total=total, refresh=True)

        yield show
