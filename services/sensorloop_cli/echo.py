"""`echo`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import sensorloop
from sensorloop.layouts import holds_frames
from sensorloop.messages.plain import plain
from sensorloop.sample import Flag, Sample
from sensorloop_cli.output import encoding_text, printable

PREVIEW_BYTES = 32
# On a line for people, a longer list is given by its size.
MAX_ITEMS, MAX_JSON_ITEMS = 9, 4096


def echo(address: str | None, patterns: Sequence[str], count: int | None, as_json: bool) -> None:
    with sensorloop.connect(address, name="sensorloop echo") as loop, suppress(KeyboardInterrupt):
        for sample in islice(loop.subscribe(list(patterns), latest=True), count):
            fields = {name: getattr(sample, name) for name in ("channel", "sequence", "time_ns")}
            fields |= {"bytes": len(sample.payload), "missed": sample.missed}
            fields["flags"] = [str(flag.name).lower() for flag in Flag if sample.flags & flag]
            fields["value"] = _preview(sample, MAX_JSON_ITEMS if as_json else MAX_ITEMS)
            if as_json:
                print(json.dumps(fields), flush=True)
                continue
            skipped = [f"({sample.missed} skipped)"] * bool(sample.missed)
            words = [
                f"{sample.channel} #{sample.sequence}",
                f"t={sample.time_ns} ns",
                f"{len(sample.payload)} B",
            ]
            print(
                printable("  ".join([*words, *fields["flags"], _text(fields["value"]), *skipped])),
                flush=True,
            )


def _preview(sample: Sample, most: int) -> object:
    channel = sample.info
    try:
        if channel.metadata.get("packets") and channel.encoding == "raw":
            return f"{len(sample.array())} points"
        if channel.dtype is not None and len(sample.array()) != 1 and not holds_frames(channel):
            return f"{len(sample.array())} records"
        if values := sample.values():
            if holds_frames(channel) and values["data"].ndim == 1:
                values["data"] = values["data"][: values["length"]].tobytes().hex(" ")
            return plain(values, most)
    except sensorloop.Error as error:
        if channel.encoding != "json":
            return f"{sample.payload[:PREVIEW_BYTES].hex(' ')} ({error})"
    if channel.encoding == "json":
        return str(sample.payload[: 8 * PREVIEW_BYTES], "utf-8", "replace")
    if channel.encoding == "raw":
        return sample.payload[:PREVIEW_BYTES].hex(" ")
    return encoding_text(channel)


def _text(value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return " ".join(
        f"{name}={json.dumps(item, ensure_ascii=False)}" for name, item in value.items()
    )
