"""A recording's description, for people and as JSON."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from sensorloop.channel import Channel
from sensorloop.protobuf import as_dict
from sensorloop.rec.parts import Part, is_own_tag
from sensorloop.v1.recorder_pb2 import ChannelClock, HostClock, RecordingInfo
from sensorloop_cli.output import (
    describe,
    encoding_text,
    print_json,
    print_table,
    printable,
    size_text,
)

MAX_MARKS_SHOWN = 50
_DETAILS = ("seals", "channels", "marks", "attachments", "clock_health")


def show(info: RecordingInfo, path: Path | None, as_json: bool, parts: Sequence[Part] = ()) -> None:
    if as_json:
        listed = {"parts": [part._asdict() for part in parts]} if parts else {}
        print_json(({"path": str(path)} if path else {}) | _detailed(info) | listed)
        return
    files = f" in {info.segments} segments" if info.segments > 1 else ""
    packing = ["compressed"] * info.compressed + ["encrypted"] * info.encrypted
    facts = [f"{info.samples} samples", f"{info.seconds:.2f} s", size_text(info.size) + files]
    facts += [*packing, state_text(info), f"started {date_text(info.start_time_ns)}"]
    print(printable(f"{path or info.name}: {', '.join(facts)}"))
    if info.problem:
        what = "incomplete" if info.problem.endswith(" is missing") else "ended early"
        print(printable(f"{what}: {info.problem}"))
    for part in (part for part in parts if part.present):
        moved = f", its internal clock moved by {part.shift_ns / 1e9:+.6f} s" * bool(part.shift_ns)
        print(printable(f"recorded on {part.host}{moved}"))
    if info.interruptions:
        print(
            f"interruptions: {info.interruptions}; what was lost in them is not counted as missed"
        )
    if tags_text(info.tags):
        print(printable(f"tags: {tags_text(info.tags)}"))
    for file in info.attachments:
        print(printable(f"attached: {file.name}, {file.media_type}, {size_text(file.size)}"))
    _print_channels(info.channels)
    _print_marks(info)
    if info.HasField("clock_health"):
        print()
        print_host_clock(info.clock_health.host)
        print_clocks(info.clock_health.channels)


def brief(info: RecordingInfo) -> dict[str, Any]:
    fields = {name: value for name, value in as_dict(info).items() if name not in _DETAILS}
    fields["bytes"] = fields.pop("size")
    return fields | {"started": date_text(info.start_time_ns) if info.start_time_ns else None}


def state_text(info: RecordingInfo) -> str:
    if info.active:
        return "recording"
    if info.sealed:
        return "sealed after a crash" if info.crashed else "sealed"
    return "closed" if info.closed else "not closed"


def date_text(host_ns: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=host_ns // 1000)
    return moment.isoformat(timespec="seconds")


def tags_text(tags: Mapping[str, str]) -> str:
    shown = sorted((name, value) for name, value in tags.items() if not is_own_tag(name))
    return ", ".join(f"{name}={value}" if value else name for name, value in shown)


def print_host_clock(host: HostClock) -> None:
    following = "no verified source" if host.sync_source == "internal" else host.sync_source
    kernel = "synchronised" if host.kernel_synchronized else "not synchronised"
    print(printable(f"host clock: follows {following}; the kernel counts it as {kernel}"))
    for source in host.sources:
        figures = f"offset {source.offset_ns} ns, spread {source.spread_ns} ns"
        print(printable(f"  {source.device}: {source.problem or figures}"))


def print_clocks(clocks: Sequence[ChannelClock]) -> None:
    if clocks:
        print_table(
            ["clock of", ">offset s", ">drift ppm", ">jitter ms", ">gaps", ">longest ms", ""],
            [
                (
                    *(c.channel, f"{c.offset_ns / 1e9:.6f}"),
                    f"{c.drift_ppm:+.1f}" if c.HasField("drift_ppm") else "",
                    *(f"{c.jitter_ns / 1e6:.3f}", c.gaps, f"{c.longest_interval_ns / 1e6:.1f}"),
                    "DRIFTS" * c.drifting,
                )
                for c in clocks
            ],
        )


def _detailed(info: RecordingInfo) -> dict[str, Any]:
    channels = []
    for c in info.channels:
        counts = {name: getattr(c, name) for name in ("count", "payload_bytes", "missed")}
        span = {name: getattr(c, name) if c.count else None for name in ("start_ns", "end_ns")}
        channels.append(describe(Channel.from_proto(c.channel)) | counts | span)
    marks = [as_dict(mark) for mark in info.marks]
    for mark in marks:
        mark["details"] = json.loads(mark.pop("details_json") or "{}")
    return brief(info) | {
        "seals": list(info.seals) or None,
        "channels": channels,
        "marks": marks,
        "attachments": [
            {"name": a.name, "media_type": a.media_type, "bytes": a.size} for a in info.attachments
        ],
        "clock_health": as_dict(info.clock_health) if info.HasField("clock_health") else None,
    }


def _print_channels(channels: Sequence[RecordingInfo.ChannelInfo]) -> None:
    rows = []
    for c in sorted(channels, key=lambda c: c.channel.name):
        channel, seconds = Channel.from_proto(c.channel), (c.end_ns - c.start_ns) / 1e9
        rate = f"{(c.count - 1) / seconds:.1f}" if seconds else ""
        names = channel.name, encoding_text(channel), channel.clock
        rows.append((*names, c.count, c.missed, f"{seconds:.2f}", rate, size_text(c.payload_bytes)))
    print()
    print_table(
        ["channel", "encoding", "clock", ">samples", ">missed", ">seconds", ">Hz", ">payload"], rows
    )


def _print_marks(info: RecordingInfo) -> None:
    if shown := info.marks[:MAX_MARKS_SHOWN]:
        print()
        print_table(
            ["mark", ">at second", "host time", "details"],
            [
                (
                    *(
                        m.name,
                        f"{(m.time_ns - info.first_ns) / 1e9:.3f}",
                        date_text(m.host_time_ns),
                    ),
                    "" if m.details_json == "{}" else m.details_json,
                )
                for m in shown
            ],
        )
    if more := info.mark_count - len(shown):
        print(
            f"and {more} more marks; --json has them" if shown else f"{more} marks, behind the key"
        )
