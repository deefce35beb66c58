"""`probe`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sensorloop
from sensorloop import probe
from sensorloop.channel import matches
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import Error, InvalidError, NotFoundError, file_errors
from sensorloop.probe.trace import Trace
from sensorloop_cli.output import print_json, print_table, progress
from sensorloop_cli.signals import stop_signal


def recorded(path: Path, patterns: Sequence[str], decode: bool) -> list[Trace]:
    with sensorloop.Recording(path) as recording:
        size = sum(total.payload_bytes for total in recording.summary())
        with progress("probing", size) as advance:
            return probe.of_recording(recording, patterns, decode=decode, progress=advance)


def live(address: str | None, patterns: Sequence[str], seconds: float, decode: bool) -> list[Trace]:
    stop = stop_signal()
    with sensorloop.connect(address, name="sensorloop probe") as loop, progress("listening", None):
        return probe.of_bus(loop, patterns, seconds=seconds, decode=decode, stop=stop)


def check_timeline(path: Path | None, force: bool) -> None:
    if path:
        if path.suffix.lower() != ".png":
            raise InvalidError(f"{path}: the timeline is a .png file")
        refuse_to_overwrite(path, force)


def examine(
    traces: list[Trace], patterns: Sequence[str], limits: probe.Limits, ignored: Sequence[str]
) -> probe.Report:
    # Or a sensor that is dead, or misspelt, would pass.
    names = [trace.channel.name for trace in traces]
    for pattern in patterns or ["*"]:
        if not any(matches(name, [pattern]) for name in names):
            raise NotFoundError(f"there is no sample on a channel that matches {pattern}")
    return probe.examine(traces, limits, ignored)


def objection(report: probe.Report) -> str:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
    return kinds and f"the timing cannot be trusted: {kinds}"


def conclude(
    traces: list[Trace],
    patterns: Sequence[str],
    limits: probe.Limits,
    ignored: Sequence[str],
    timeline: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    report = examine(traces, patterns, limits, ignored)
    if timeline:
        _draw(report, timeline, force)
    result = report.as_dict()
    print_json(result) if as_json else _print(result)
    if cause := objection(report):
        raise Error(cause)


def _draw(report: probe.Report, path: Path, force: bool) -> None:
    import cv2

    from sensorloop.probe.timeline import draw

    with drafted(path.parent, force) as scratch, file_errors(path):
        (scratch / path.name).write_bytes(cv2.imencode(".png", draw(report))[1].tobytes())


def _print(result: dict[str, Any]) -> None:
    def pair(quantiles: dict[str, float] | None, mark: str = "") -> str:
        return f"{mark}{quantiles['p50']:.2f} / {quantiles['p95']:.2f}" if quantiles else ""

    is_live = any(row["receipt_ms"] for row in result["channels"])
    headers = ["channel", ">samples", ">Hz", ">nominal", ">jitter ms", ">gaps", ">latency ms"]
    print_table(
        headers + [">receipt ms"] * is_live,
        [
            [
                *(row["name"], row["samples"]),
                *(
                    "" if row[k] is None else f"{row[k]:.4g}"
                    for k in ("distinct_hz", "nominal_hz", "jitter_ms")
                ),
                row["gaps"],
                pair(row["latency_ms"], "* " * (row["latency_beside"] == "others")),
                *[pair(row["receipt_ms"])] * is_live,
            ]
            for row in result["channels"]
        ],
    )
    print("latencies are p50 / p95; * is beside the other channels, not from the measurement\n")
    if result["findings"]:
        fields = "channel", "kind", "count", "detail"
        rows = ([finding[field] for field in fields] for finding in result["findings"])
        print_table(["channel", "finding", ">samples", ""], rows)
    else:
        print("no findings")
