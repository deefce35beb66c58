"""`osi validate` and `osi dump`, which take any type of OSI message."""

import json
import signal
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from sensorloop.errors import Error, InvalidError
from sensorloop.formats.osi_messages import TYPES, type_named
from sensorloop.formats.osi_trace import Trace, on_channel, open_traces, traces_in
from sensorloop_cli.output import print_json, print_table, printable, progress
from sensorloop_osi.validation import ERROR, WARNING, Validator


def examine(path: Path, stated: str, channel: str) -> dict[str, Any]:
    reports = [_validated(trace) for trace in _traces(path, stated, channel)]
    findings = [{"channel": r["channel"]} | f for r in reports for f in r.pop("findings")]
    errors, warnings = (sum(f["severity"] == kind for f in findings) for kind in (ERROR, WARNING))
    return {"errors": errors, "warnings": warnings, "traces": reports, "findings": findings}


def objection(path: Path, result: dict[str, Any], strict: bool) -> str:
    """Why the trace does not pass, if it does not."""
    if not (result["errors"] or (strict and result["warnings"])):
        return ""
    counted = "{} is not valid: errors {errors}, warnings {warnings}".format(path, **result)
    return next((f["message"] for f in result["findings"] if f["rule"] == "file"), counted)


def validate(path: Path, stated: str, channel: str, strict: bool, as_json: bool) -> None:
    result = examine(path, stated, channel)
    if as_json:
        print_json(result)
    for report in () if as_json else result["traces"]:
        title = "{type}, OSI {version}, {frames} frames".format(**report)
        print(printable(f"{report['channel'] or path}: {title}"))
        rows = [
            (f["severity"], f["field"], f["message"], f["count"], _frames(f))
            for f in result["findings"]
            if f["channel"] == report["channel"]
        ]
        if rows:
            print_table(["", "field", "first case", ">cases", "frames"], rows)
        else:
            print("no findings")
    if cause := objection(path, result, strict):
        raise Error(cause)


def dump(
    path: Path, stated: str, channel: str, start: int, count: int | None, as_json: bool
) -> None:
    """JSON is one list, with a message on each line."""
    # `| head` is how this is used.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    opening = "["
    for trace in _traces(path, stated, channel):
        frames = islice(enumerate(trace.messages(), 1), start - 1, count and start - 1 + count)
        for frame, message in frames:
            if as_json:
                fields = MessageToDict(message, preserving_proto_field_name=True)
                print(opening + json.dumps(fields))
            else:
                where = f"{printable(trace.channel)}, " if trace.channel else ""
                print(f"# {where}frame {frame}: {trace.type.DESCRIPTOR.full_name}\n{message}")
            opening = ","
    if opening == "[":
        raise InvalidError(f"{path} has no frame {start}")
    if as_json:
        print("]")


def _traces(path: Path, stated: str, channel: str) -> list[Trace]:
    kind = type_named(stated)
    if stated and not kind:
        known = ", ".join(each.__name__ for each in TYPES.values())
        raise InvalidError(f"unknown type {stated!r}; choose from {known}")
    return open_traces(path, [kind], channel) if kind else on_channel(traces_in(path), channel)


def _validated(trace: Trace) -> dict[str, Any]:
    validator = Validator(trace.type)
    with progress("frames", None) as advance:
        try:
            for data in trace.read():
                validator.check(data)
                advance(1)
        except InvalidError as error:
            validator.end_early(str(error))
    return {
        "channel": trace.channel,
        "type": trace.type.__name__,
        "version": validator.version or "unknown",
        "frames": validator.frames,
        "findings": list(map(asdict, validator.findings())),
    }


def _frames(finding: dict[str, Any]) -> str:
    first, last = finding["first_frame"], finding["last_frame"]
    return str(first) if first == last else f"{first} to {last}"
