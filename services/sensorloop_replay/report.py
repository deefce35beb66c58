"""How well a replay kept time, and its verdict."""

import json
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from sensorloop.bus.connection import Connection
from sensorloop.bus.lateness import Lateness
from sensorloop.bus.link import TICK_SECONDS
from sensorloop.channel import Channel, matches
from sensorloop.errors import file_errors
from sensorloop.protobuf import as_dict
from sensorloop.v1.replay_pb2 import ReplayReport

DEFAULT_TOLERANCE_NS = 1_000_000
ACCURACY_FACTOR = 1.5
# Subscribers report at each tick; one that is further behind than this is not waited for.
LAST_REPORTS_SECONDS = 2 * TICK_SECONDS
CHECK_SECONDS = 0.02


def tolerance_ns(channels: Iterable[Channel]) -> float:
    """A recording is as well synchronised as the coarsest of its clocks."""
    declared = [channel.clock_accuracy_ns for channel in channels if channel.clock_accuracy_ns]
    return ACCURACY_FACTOR * max(declared) if declared else DEFAULT_TOLERANCE_NS


def measured(loop: Connection, sent: Mapping[str, Lateness], wait: bool) -> dict[str, Lateness]:
    """What subscribers have reported of our channels; with `wait`, of the last samples too."""
    deadline = time.monotonic() + wait * LAST_REPORTS_SECONDS
    while True:
        status, found = loop.channels(), {}
        for channel in status.channels:
            if channel.publisher == loop.client:
                found[channel.channel.name] = Lateness()
                found[channel.channel.name].merge(channel.lateness)
        reporters = [s.start.patterns for s in status.subscribers if s.start.early]
        complete = all(
            found[name].samples >= own.samples * sum(matches(name, r) for r in reporters)
            for name, own in sent.items()
            if name in found
        )
        if complete or time.monotonic() >= deadline:
            return found
        time.sleep(CHECK_SECONDS)


def judge(
    report: ReplayReport,
    counts: Mapping[str, int],
    sent: Mapping[str, Lateness],
    received: Mapping[str, Lateness],
) -> None:
    """Fills in the channels, the phase error and the verdict.

    A subscriber's figure leaves out the time that it was busy, and so can miss a late sending.
    Each of the two is a lower bound, and the greater counts.
    """
    timed = []
    for name, count in sorted(counts.items()):
        theirs = received.get(name, Lateness())
        row = report.channels.add(name=name, samples=count, measured=theirs.samples)
        if name in sent:
            row.p50_us, row.p99_us, row.max_us = (
                max(sent[name].percentile_ns(percent), theirs.percentile_ns(percent)) / 1e3
                for percent in (50, 99, 100)
            )
            timed.append(row)
    # Of a handful of samples, such as a calibration, the median is no phase.
    steady = [row for row in timed if row.samples > 1] or timed
    earliest_us = min((row.p50_us for row in steady), default=0)
    for row in timed:
        row.phase_us = round(max(0, row.p50_us - earliest_us), 3)
        if row.p99_us > report.tolerance_us:
            report.failures.append(
                f"{row.name} was {row.p99_us:,.0f} us late at the 99th percentile; "
                f"the tolerance is {report.tolerance_us:,g} us"
            )
    report.phase_error_us = max((row.phase_us for row in steady), default=0)
    if report.phase_error_us > report.tolerance_us:
        report.failures.append(f"the channels were {report.phase_error_us:,.0f} us out of phase")
    if report.slowed_s:
        report.failures.append(
            f"it could not keep the rate, and took {report.slowed_s:.1f} s longer"
        )
    report.verdict = "fail" if report.failures else "pass" if timed else "untimed"


def store(report: ReplayReport, data_folder: Path) -> None:
    path = data_folder / "reports" / f"{report.name}-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.json"
    report.file = str(path)
    with file_errors(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("x") as file:
            print(json.dumps(as_dict(report), indent=2), file=file)
