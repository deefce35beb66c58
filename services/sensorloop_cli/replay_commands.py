"""`replay`: steering replays that run, and their reports."""

import math
from collections.abc import Sequence
from typing import Any

import sensorloop
from sensorloop.errors import Error
from sensorloop.protobuf import as_dict
from sensorloop.v1.replay_pb2 import Fault, ReplayReport, ReplayStatus
from sensorloop_cli.output import print_json, print_table, printable


def list_replays(address: str | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        statuses = loop.replays.list()
    print_json(list(map(as_dict, statuses))) if as_json else _print_statuses(statuses)


def control(address: str | None, name: str, as_json: bool, **fields: Any) -> None:
    with sensorloop.connect(address) as loop:
        _print_status(loop.replays.get(name).control(**fields), as_json)


def inject(
    address: str | None, name: str, channel: str, kind: str, pairs: dict[str, str], as_json: bool
) -> None:
    fields = {key: _value(key, text) for key, text in pairs.items()}
    with sensorloop.connect(address) as loop:
        fault = loop.replays.get(name).add_fault(**fields | {"channel": channel, "type": kind})
    print_json(as_dict(fault)) if as_json else print(printable(_fault_text(fault)))


def clear(address: str | None, name: str, number: int | None, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        _print_status(loop.replays.get(name).remove_fault(number), as_json)


def report(address: str | None, name: str, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        result = loop.replays.get(name).report()
    print_json(as_dict(result)) if as_json else print_report(result)
    check_verdict(result)


def stop(address: str | None, name: str, as_json: bool) -> None:
    with sensorloop.connect(address) as loop:
        result = loop.replays.get(name).stop()
    print_json(as_dict(result)) if as_json else print_report(result)


def check_verdict(result: ReplayReport) -> None:
    if result.failures:
        raise Error(result.failures[0])


def print_report(result: ReplayReport) -> None:
    figures = "p50_us", "p99_us", "max_us", "phase_us"
    print_table(
        ["channel", ">samples", ">measured", ">late p50 us", ">p99", ">max", ">phase us"],
        [
            [row["name"], row["samples"], row["measured"]]
            + ["" if row[figure] is None else f"{row[figure]:,.1f}" for figure in figures]
            for row in map(as_dict, result.channels)
        ],
    )
    unmeasured = result.verdict == "pass" and not any(row.measured for row in result.channels)
    lines = [
        f"recording {result.recording}, seed {result.seed}" + ", in lockstep" * result.lockstep,
        *(f"seal {seal or 'none'}" for seal in result.seals),
        *(f"{_fault_text(item.fault)}; struck {item.samples} samples" for item in result.faults),
        f"triggers: {result.triggers}" * bool(result.triggers),
        f"stored in {result.file}" * bool(result.file),
        f"{result.verdict}: phase error {result.phase_error_us:,.1f} us, "
        f"tolerance {result.tolerance_us:,g} us"
        if result.verdict != "untimed"
        else "untimed: no sample had a due time",
        "  no subscriber measured it: this only says that it reached the bus in time" * unmeasured,
        *(f"  {failure}" for failure in result.failures),
    ]
    print("\n".join(map(printable, filter(None, lines))))


def rate_text(rate: float) -> str:
    return "unlimited" if rate == math.inf else f"{rate:g}x"


def _value(key: str, text: str) -> Any:
    """Protobuf reads a number from text. A list is 1,2,3, and a spectrum HZ:DENSITY,..."""
    field = Fault.DESCRIPTOR.fields_by_name.get(key)
    if not field or not field.is_repeated:
        return text
    items = [item.strip() for item in text.strip("[]").split(",")]
    if key != "spectrum":
        return items
    return [dict(zip(("hz", "density"), item.split(":", 1), strict=False)) for item in items]


def _fault_text(fault: Fault) -> str:
    fields = as_dict(fault)
    head = f"fault {fields.pop('id')}: {fields.pop('type')} on {fields.pop('channel')}"
    return " ".join([head, *(f"{key}={value}" for key, value in fields.items())])


def _print_status(status: ReplayStatus, as_json: bool) -> None:
    print_json(as_dict(status)) if as_json else _print_statuses([status])


def _print_statuses(statuses: Sequence[ReplayStatus]) -> None:
    print_table(
        ["replay", "recording", "state", ">rate", ">second", ">of", ">lap", "faults", "message"],
        [
            [
                status.name,
                status.recording,
                "paused" if status.paused else "playing",
                rate_text(status.rate),
                f"{status.position_s:.3f}",
                f"{status.end_s:.3f}",
                status.lap + 1,
                ", ".join(f"{f.id}: {f.type} on {f.channel}" for f in status.faults),
                status.message,
            ]
            for status in statuses
        ],
    )
