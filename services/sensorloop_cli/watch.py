"""`status --watch`: rates and latencies over the last few seconds."""

import json
import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from rich.cells import chop_cells
from rich.console import Console
from rich.live import Live
from rich.text import Text

import sensorloop
from sensorloop.errors import UnavailableError
from sensorloop_cli.metrics import AllServices
from sensorloop_cli.output import lines_of, size_text
from sensorloop_cli.signals import stop_signal

EVERY_SECONDS = 1.0
WINDOW_READINGS = 6
PAGE_SECONDS = 3


class Reading(NamedTuple):
    at: float
    up: dict[str, bool]
    channels: dict[str, tuple[int, int, int]]
    """Samples, bytes and drops."""
    latencies: dict[str, dict[float, float]]
    """By a job's output: how many samples took up to so many seconds."""


def watch(address: str | None, as_json: bool) -> None:
    stop, console = stop_signal(), Console()
    metrics = AllServices(partial(sensorloop.connect, address))
    with sensorloop.connect(address) as loop, Live(console=console, auto_refresh=False) as live:
        readings = deque([_read(loop, metrics)], WINDOW_READINGS)
        while not stop.wait(EVERY_SECONDS):
            readings.append(_read(loop, metrics))
            report = {"services": readings[-1].up, "channels": rates(list(readings))}
            if as_json:
                print(json.dumps(report), file=console.file, flush=True)
            elif console.is_terminal:
                live.update(
                    page(report, *console.size, int(readings[-1].at / PAGE_SECONDS)), refresh=True
                )
            else:
                print(_states(report), *_lines(report), "", sep="\n", flush=True)


def rates(readings: list[Reading]) -> list[dict[str, Any]]:
    """For each channel, from the oldest reading since which its counts have not begun anew."""
    *earlier, now = readings
    rows = []
    for name, (samples, size, dropped) in sorted(now.channels.items()):
        then = now
        for reading in reversed(earlier):
            if name not in reading.channels or reading.channels[name][0] > then.channels[name][0]:
                break
            then = reading
        seconds, (old_samples, old_size, _) = now.at - then.at, then.channels[name]
        p95 = quantile(0.95, then.latencies.get(name, {}), now.latencies.get(name, {}))
        rows.append(
            {
                "name": name,
                "hz": round((samples - old_samples) / seconds, 1) if seconds else None,
                "bytes_per_s": round((size - old_size) / seconds) if seconds else None,
                "dropped": dropped,
                "p95_ms": None if p95 is None else round(p95 * 1e3, 1),
            }
        )
    return rows


def quantile(share: float, then: Mapping[float, float], now: Mapping[float, float]) -> float | None:
    """Of what a histogram has gained, interpolated within a bucket as Prometheus does it."""
    bounds = sorted(now)
    counts = [now[bound] - then.get(bound, 0) for bound in bounds]
    if not counts or counts[-1] <= 0:
        return None
    bounds = [0, *(bound if bound < math.inf else bounds[-2] for bound in bounds)]
    return float(np.interp(share * counts[-1], [0, *counts], bounds))


def _read(loop: sensorloop.Connection, metrics: AllServices) -> Reading:
    up, channels = {}, {}
    latencies: defaultdict[str, dict[float, float]] = defaultdict(dict)
    for family in metrics.collect():
        for name, labels, value, *_ in family.samples:
            if name == "sensorloop_up":
                up[labels["service"]] = bool(value)
            elif name == "sensorloop_job_latency_seconds_bucket":
                latencies[labels["channel"]][float(labels["le"])] = value
    with suppress(UnavailableError):
        listed = loop.channels().channels
        channels = {c.channel.name: (c.samples, c.payload_bytes, c.dropped) for c in listed}
    return Reading(time.monotonic(), up, channels, latencies)


def page(report: dict[str, Any], width: int, height: int, turn: int) -> Text:
    """A display that is redrawn cannot scroll, so rows that do not fit are shown in turn."""
    states = list(_states(report).wrap(Console(), width))
    header, *rows = (chop_cells(line, width) for line in _lines(report))
    room = height - len(states) - len(header) - 1
    each = max(room // max(map(len, rows), default=1), 1)
    first = turn % max(math.ceil(len(rows) / each), 1) * each
    shown = rows[first : first + each]
    place = [f"{first + 1} to {first + len(shown)} of {len(rows)}"] * (len(rows) > each)
    return Text("\n").join([*states, *map(Text, chain(header, *shown, place))])


def _states(report: dict[str, Any]) -> Text:
    return Text("  ").join(
        Text(f"{name} {'ready' if up else 'DOWN'}", "green" if up else "bold red")
        for name, up in sorted(report["services"].items())
    )


def _lines(report: dict[str, Any]) -> list[str]:
    rows = [
        (
            row["name"],
            "" if row["hz"] is None else row["hz"],
            "" if row["hz"] is None else f"{size_text(row['bytes_per_s'])}/s",
            "" if row["p95_ms"] is None else row["p95_ms"],
            row["dropped"],
        )
        for row in report["channels"]
    ]
    return lines_of(["channel", ">Hz", ">payload", ">p95 ms", ">dropped"], rows)
